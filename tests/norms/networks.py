"""Small networks in a general state: no weight, statistic or last layer at its starting value."""

import torch
from torch import nn
from torchvision.models.resnet import BasicBlock

import mnorm
from mnorm.norms import NORMS

DOMAINS = 3


def options_for(name):
    return {"domains": DOMAINS} if NORMS[name].needs_domains else {}


def used(network):
    """Gives the BatchNorm2d layers the look of trained ones."""
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            with torch.no_grad():
                layer.weight.uniform_(0.5, 1.5)
                layer.bias.normal_(0, 0.3)
                layer.running_mean.normal_(0, 0.3)
                layer.running_var.uniform_(0.5, 1.5)
    return network


def shake(module, amount=0.2):
    with torch.no_grad():
        for parameter in module.parameters():
            if not nn.parameter.is_lazy(parameter):
                parameter += amount * torch.randn_like(parameter)
    return module


class TinyResNet(nn.Module):
    """Has the structure that every norm accepts. Its activations are smooth, for finite differences."""

    def __init__(self, width=16):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, width, 1, bias=False), nn.BatchNorm2d(width)
        for number in (1, 2, 3, 4):
            block = BasicBlock(width, width)
            block.relu = nn.Softplus()
            self.add_module(f"layer{number}", nn.Sequential(block))

    def forward(self, images):
        return self.layer4(self.layer3(self.layer2(self.layer1(self.bn1(self.conv1(images)))))).flatten(1)


def converted(name, backbone=None, size=(3, 3), dtype=torch.float64, **options):
    backbone = used(TinyResNet() if backbone is None else backbone).to(dtype)
    network = mnorm.convert(backbone, name, **options_for(name) | options).eval()
    channels = backbone.num_features if isinstance(backbone, nn.BatchNorm2d) else 3
    images = torch.zeros(1, channels, *size, dtype=dtype)
    network(images) if NORMS[name].needs_domains else network.support(images)  # gives lazy weights their size
    return shake(network, 0.05)


def run(network, support, queries):
    """(features, KL) of the queries, through the calls with which this norm is trained or tested."""
    if not network.norm.kind.needs_domains:
        task = network.support(support)
        output = network.query(queries, task)
        return output.features, task.kl + output.kl
    if network.training:
        output = network.domains(queries, torch.arange(len(queries)) % DOMAINS, meta_target=0)
        return output.features, output.kl
    return network(queries), torch.zeros(())
