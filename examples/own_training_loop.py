"""MetaNorm in a plain PyTorch loop: train on two synthetic domains, test on a third, then save and load the weights.

python own_training_loop.py
"""

import tempfile

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import mnorm

CLASSES, SOURCES, KL_WEIGHT = 4, 2, 0.1
BRIGHTNESS = torch.tensor([1.0, 0.6, 0.3])  # of each domain. The last is never trained on.


def draw(labels: Tensor, domains: Tensor) -> Tensor:
    """(B, 3, 16, 16): noisy stripes whose frequency is the class, as bright as their domain."""
    phase = 2 * torch.pi * torch.rand(len(labels), 1)
    stripes = torch.sin((labels[:, None] + 1) * 0.6 * torch.arange(16) + phase)[:, None, None, :]
    return (1 + stripes + torch.randn(len(labels), 3, 16, 16)) * BRIGHTNESS[domains].view(-1, 1, 1, 1)


def new_network() -> mnorm.NormalizedNetwork:
    first = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
    second = nn.Sequential(nn.Conv2d(8, 16, 3, stride=2), nn.BatchNorm2d(16), nn.ReLU())
    original = nn.Sequential(first, second, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, CLASSES))
    return mnorm.convert(original, "metanorm_gated", layers=1, hidden=16, kl_target="computed")


if __name__ == "__main__":
    torch.manual_seed(0)
    net = new_network()
    optimizer = torch.optim.Adam(net.parameters(), lr=5e-3)
    for step in range(200):
        labels, domains = torch.randint(CLASSES, (32,)), torch.arange(32) % SOURCES
        output = net.domains(draw(labels, domains), domains, meta_target=step % SOURCES)
        loss = cross_entropy(output.features, labels) + KL_WEIGHT * output.kl
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    with tempfile.TemporaryFile() as file:
        torch.save(net.state_dict(), file)
        file.seek(0)
        loaded = new_network().eval()  # converted with the same norm and options
        loaded.load_state_dict(torch.load(file))

    labels = torch.arange(400) % CLASSES
    for domain, brightness in enumerate(BRIGHTNESS):
        with torch.no_grad():
            predicted = loaded(draw(labels, torch.full_like(labels, domain))).argmax(1)
        kind = "source" if domain < SOURCES else "unseen"
        print(f"Brightness {brightness:.1f} ({kind}): {(predicted == labels).float().mean():.1%}")
