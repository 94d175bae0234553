"""Each norm's output for the queries, written from its paper with none of the product's code.

A formula takes the layer (for its weights), the support's activations s, the queries' activations a, both
(B, C, H, W) in float64, and whether it is training. A new norm adds its own to FORMULAS.
"""

import math

import torch
from torch.nn import functional

from mnorm.testing.networks import DOMAINS

BATCH, INSTANCE, LAYER = (0, 2, 3), (2, 3), (1, 2, 3)


def moments(a, axes):
    return a.mean(axes, keepdim=True), a.var(axes, keepdim=True, correction=0)


def column(values):
    return values.reshape(1, -1, 1, 1)


def running(layer):
    return column(layer.running_mean), column(layer.running_var)


def affine(layer, standardized):
    return column(layer.weight) * standardized + column(layer.bias)


def normalize(layer, a, mean, var):
    return affine(layer, (a - mean) / torch.sqrt(var + layer.eps))


def conventional(layer, a, training):
    return moments(a, BATCH) if training else running(layer)


def pooled(first, second, alpha):
    mean = alpha * first[0] + (1 - alpha) * second[0]
    var = alpha * (first[1] + (first[0] - mean) ** 2) + (1 - alpha) * (second[1] + (second[0] - mean) ** 2)
    return mean, var


def tasknorm(layer, s, a, second):
    alpha = 1 / (1 + torch.exp(-(layer.scale * len(s) + layer.offset)))
    return normalize(layer, a, *pooled(moments(s, BATCH), second, alpha))


def reptile(layer, s, a, training):
    if training:
        return normalize(layer, a, *moments(a, BATCH))
    return torch.cat([normalize(layer, one, *moments(torch.cat([s, one]), BATCH)) for one in a.split(1)])


def group(layer, s, a, training):
    parts = [(part - moments(part, LAYER)[0]) / (moments(part, LAYER)[1] + layer.eps).sqrt() for part in a.chunk(8, 1)]
    return affine(layer, torch.cat(parts, 1))


def renorm(layer, s, a, training):
    if not training:
        return normalize(layer, a, *running(layer))
    seen = int(layer.num_batches_tracked)
    r_max = 1 + 2 * min(max(seen - 5000, 0) / 35000, 1)
    d_max = 5 * min(max(seen - 5000, 0) / 20000, 1)
    (mean, var), (running_mean, running_var) = moments(a, BATCH), running(layer)
    sigma, running_sigma = (var + layer.eps).sqrt(), (running_var + layer.eps).sqrt()
    r = (sigma / running_sigma).clamp(1 / r_max, r_max).detach()
    d = ((mean - running_mean) / running_sigma).clamp(-d_max, d_max).detach()
    return affine(layer, r * (a - mean) / sigma + d)


def mixed(sources, mean_logits, var_logits):
    mean = sum(weight * source[0] for weight, source in zip(mean_logits.softmax(0), sources, strict=True))
    return mean, sum(weight * source[1] for weight, source in zip(var_logits.softmax(0), sources, strict=True))


def switchable(layer, s, a, training):
    sources = [moments(a, INSTANCE), moments(a, LAYER), conventional(layer, a, training)]
    return normalize(layer, a, *mixed(sources, layer.mean_logits, layer.var_logits))


def ibn(layer, s, a, training):
    split = layer.instance_channels  # test_structure.py checks which layers have how many
    own, shared = normalize(layer, a, *moments(a, INSTANCE)), normalize(layer, a, *conventional(layer, a, training))
    return torch.cat([own[:, :split], shared[:, split:]], 1)


def domain_specific(layer, s, a, training):
    def branch(domain, x):
        stored = column(layer.running_mean[domain]), column(layer.running_var[domain])
        mean, var = moments(x, BATCH) if training else stored
        if hasattr(layer, "mean_logits"):
            mean, var = mixed([moments(x, INSTANCE), (mean, var)], layer.mean_logits[domain], layer.var_logits[domain])
        return column(layer.weight[domain]) * (x - mean) / (var + layer.eps).sqrt() + column(layer.bias[domain])

    if not training:
        return sum(branch(domain, a) for domain in range(DOMAINS)) / DOMAINS
    output = torch.empty_like(a)
    for domain in range(DOMAINS):
        output[domain::DOMAINS] = branch(domain, a[domain::DOMAINS])
    return output


def sample_moments(a, axes):
    """With the unbiased variance, which is 0 for a single value."""
    mean = a.mean(axes, keepdim=True)
    return mean, ((a - mean) ** 2).sum(axes, keepdim=True) / max(a.numel() // mean.numel() - 1, 1)


def over_base(layer, s, a, training):
    """The norm layers of MixStyle and DSU. test_baselines.py checks the changes of style between them."""
    return normalize(layer, a, *conventional(layer, a, training and layer.base == "cbn"))


def instcal(layer, s, a, training):
    base, own = conventional(layer, a, training and layer.base == "cbn"), sample_moments(a.detach(), INSTANCE)
    shares = [column(torch.arccos(torch.cos(math.pi * w)) / math.pi) for w in (layer.mean_share, layer.var_share)]
    return normalize(layer, a, *(b + w * (o - b) for b, o, w in zip(base, own, shares, strict=True)))


def iabn(layer, s, a, training):
    mean, var = sample_moments(a, BATCH) if training and layer.base == "cbn" else running(layer)
    if (n := a[0, 0].numel()) == 1:
        return normalize(layer, a, mean, var)
    errors = ((var + layer.eps) / n).sqrt(), (2 * (var + layer.eps) ** 2 / (n - 1)).sqrt()
    moved = [
        torch.where((own - base).abs() > layer.k * error, own - (own - base).sign() * layer.k * error, base)
        for own, base, error in zip(sample_moments(a, INSTANCE), (mean, var), errors, strict=True)
    ]
    return normalize(layer, a, *moved)


def hypernetwork(f, x):
    return f.last(functional.elu(f.second(functional.elu(f.first(x)))))


def cells(x):
    """(B, C, H, W) -> (B, C, 16): means of a 4×4 grid of cells, which overlap where 4 does not divide a side."""
    spans = [[slice(i * n // 4, math.ceil((i + 1) * n / 4)) for i in range(4)] for n in x.shape[2:]]
    return torch.stack([x[:, :, rows, cols].mean((2, 3)) for rows in spans[0] for cols in spans[1]], -1)


def anchored(layer, x, anchor):
    """(μ, σ) of the set x."""
    sigma = (anchor[1] + layer.eps).sqrt()
    z = (x - anchor[0]) / sigma
    delta = column(hypernetwork(layer.form.f_mu, cells(z)).mean(0).tanh())
    s = column(hypernetwork(layer.form.f_sigma, (cells((z - delta) ** 2) + 0.1).log()).mean(0).tanh())
    return anchor[0] + sigma * delta, sigma * s.exp()


def papers_network(f, flat_map):
    """f_μ or f_σ of Tables 9 and 10 on one channel of one example, with the two constants that set its speed."""
    return 0.1 * hypernetwork(f, flat_map * min(1, (16 / len(flat_map)) ** 0.5))[0]


def direct(layer, x, anchor=None):
    """(μ, σ) of the set x, by Eq. 6 and 7, one channel and one example at a time."""
    origin, unit = running(layer)[0], (running(layer)[1] + layer.eps).sqrt()
    means, sigmas = [], []
    for maps in ((x - origin) / unit).flatten(2).unbind(1):
        means.append(mu := sum(papers_network(layer.form.f_mu, a) for a in maps) / len(maps))
        raw = sum(papers_network(layer.form.f_sigma, (a - mu) ** 2) for a in maps) / len(maps)
        sigmas.append(0.1 + 0.9 * torch.log2(1 + raw.exp()))
    return origin + unit * column(torch.stack(means)), unit * column(torch.stack(sigmas))


def gated(layer, x, anchor):
    """(μ, σ) of the set x."""
    f, stored_var = layer.form, layer.running_var + layer.eps
    mean, var = (values.flatten().detach() for values in moments(x, BATCH))
    u = torch.cat([(mean - layer.running_mean) / stored_var.sqrt(), (var / stored_var + 0.01).sqrt().log()])
    hidden = f.first.weight @ u + f.first.bias
    output = 10 * f.gate * u + f.last.weight @ torch.where(hidden > 0, hidden, hidden.exp() - 1) + f.last.bias
    (delta, s), sigma = output.clamp(-10, 10).chunk(2), (anchor[1] + layer.eps).sqrt()
    return anchor[0] + sigma * column(delta), sigma * column(s).exp()


def site_moments(layer, x):
    """(μ̂, σ̂) of the set x, and the training sites' (μₛ, σₛ)."""
    mean, sigma = running(layer)[0], (running(layer)[1] + layer.eps).sqrt()
    mean_s, sigma_s = mean + sigma * column(layer.form.source_mean), sigma * column(layer.form.source_var).sqrt()
    own_mean, own_var = moments(x.detach(), BATCH)
    u = torch.cat(
        [(own_mean - mean_s) / sigma_s, ((own_var + layer.eps) / sigma_s**2 + 0.01).sqrt().log()], 1
    ).flatten()
    first, _, last = layer.form.hypernetwork
    hidden = first.weight @ u + first.bias
    f = last.weight @ torch.where(hidden > 0, hidden, hidden.exp() - 1) + last.bias
    delta, s = (len(x) / (len(x) + (-10 * layer.form.gate).exp()) * (u + f)).clamp(-10, 10).chunk(2)
    return mean_s + sigma_s * column(delta), sigma_s * column(s).exp(), mean_s, sigma_s


def site(layer, s, a, training):
    mean, sigma, mean_s, sigma_s = site_moments(layer, s)
    return normalize(layer, (a - mean) / sigma * sigma_s + mean_s, *running(layer))


def inferred(form):
    def formula(layer, s, a, training):
        mean, sigma = form(layer, s, moments(s, BATCH))
        return affine(layer, (a - mean) / sigma)

    return formula


FORMULAS = {
    "none": lambda layer, s, a, training: affine(layer, a),
    "cbn": lambda layer, s, a, training: normalize(layer, a, *conventional(layer, a, training)),
    "frozen": lambda layer, s, a, training: normalize(layer, a, *running(layer)),
    "adabn": lambda layer, s, a, training: normalize(layer, a, *moments(a if training else s, BATCH)),
    "tbn": lambda layer, s, a, training: normalize(layer, a, *moments(a, BATCH)),
    "brn": renorm,
    "ln": lambda layer, s, a, training: normalize(layer, a, *moments(a, LAYER)),
    "in": lambda layer, s, a, training: normalize(layer, a, *moments(a, INSTANCE)),
    "gn": group,
    "rn": reptile,
    "metabn": lambda layer, s, a, training: normalize(layer, a, *moments(s, BATCH)),
    "tasknorm_i": lambda layer, s, a, training: tasknorm(layer, s, a, moments(a, INSTANCE)),
    "tasknorm_l": lambda layer, s, a, training: tasknorm(layer, s, a, moments(a, LAYER)),
    "tasknorm_r": lambda layer, s, a, training: tasknorm(layer, s, a, running(layer)),
    "metanorm": inferred(anchored),
    "metanorm_direct": inferred(direct),
    "metanorm_gated": inferred(gated),
    "metanorm_site": site,
    "ibn_a": ibn,
    "ibn_b": ibn,
    "dsbn": domain_specific,
    "sn": switchable,
    "dson": domain_specific,
    "mixstyle": over_base,
    "dsu": over_base,
    "instcal": instcal,
    "iabn": iabn,
}
