"""MetaNorm (Du, Zhen, Shao and Snoek, ICLR 2021). Equations and tables are numbered as in that paper.

`MetaNorm` says which images the moments are inferred from, and what the KL term compares them with. Its forms
differ in how they infer: `metanorm_direct` is the paper's, and the other three are this project's.
"""

import math
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn
from torch.nn import functional

from mnorm.errors import ConfigError, check_choice, check_count, check_limit
from mnorm.norms.batch import FrozenOrMetaBN, Scope
from mnorm.norms.context import Context, Role
from mnorm.norms.domains import Domains
from mnorm.norms.moments import Moments, batch_moments, gaussian_kl, instance_moments, per_channel, side_by_side
from mnorm.norms.operations import GRID, cell_means, elu

KLTarget = Literal["inferred", "computed", "meta_target"]

SIGMA_FLOOR = 0.1  # direct form: the least σ
LOG_FLOOR = 0.1  # anchored form: keeps the logarithm of a flat cell finite
VARIANCE_FLOOR = 0.01  # gated form: the same for a flat map, as a share of the stored variance
GATE_GAIN = 10  # under Adam the gates then learn ten times as fast as the weights beside them
CORRECTION_LIMIT = 10  # on the gated δ and s. Trained layers stay far inside it, and exp(2s) cannot overflow.
SOURCE_MOMENTUM = 0.1  # site form: of the running moments of the training sites


class MetaNorm(FrozenOrMetaBN):
    """Moments inferred by hypernetworks, and a KL term that trains them. A form supplies the two `infer` methods.

    Args:
        scope: In a few-shot task, whether moments are inferred from the `support` set or from each `example`.
            Outside tasks they are always inferred per example.
        hidden: Units in each hidden layer of the hypernetworks.
        kl_target: Where p in KL(q‖p) comes from. `inferred`: the same hypernetworks. `computed`: the sample moments
            of the queries, or of the rest of the domain. `meta_target`: the sample moments of that domain.
    """

    has_kl = True

    def __init__(
        self,
        batch_norm: nn.BatchNorm2d,
        scope: Scope = "support",
        hidden: int = 128,
        kl_target: KLTarget = "inferred",
        lagged: bool = False,
    ) -> None:
        super().__init__(batch_norm, scope, lagged, self.tracks_tasks)
        check_count("The norm option hidden", hidden)
        check_limit("The norm option hidden", hidden, "hidden units")
        check_choice("The norm option kl_target", kl_target, get_args(KLTarget))
        self.kl_target = kl_target
        self.build(hidden)

    def build(self, hidden: int) -> None:
        """Makes the hypernetworks."""
        raise NotImplementedError

    def infer_set(self, activations: Tensor) -> Moments:
        """Eq. 6 and 7: (B, C, H, W) -> one mean and variance for the whole set."""
        raise NotImplementedError

    def infer_support(self, activations: Tensor) -> Moments:
        return self.infer_set(activations)

    def infer_each(self, activations: Tensor, anchor: Moments) -> tuple[Moments, Moments | None]:
        """Eq. 6 and 7 for each example alone. Also its instance moments, if they were computed on the way.

        The anchor is the stored moments, or in training from scratch the batch's.
        """
        raise NotImplementedError

    def moments(self, activations: Tensor, context: Context) -> Moments:
        if self.uses_support(context):
            return self._from_support(activations, context)
        return self._from_each_example(activations, context)

    def _from_support(self, activations: Tensor, context: Context) -> Moments:
        """Eq. 8: the support set's moments normalize both sets. Eq. 5: the queries' moments feed only the KL."""
        if context.role is Role.SUPPORT:
            return context.keep(self.infer_support(activations))
        if context.with_kl:
            p = self.infer_set(activations) if self.kl_target == "inferred" else self._p_of_sample(activations)
            context.add_kl(gaussian_kl(context.support, p).mean())
        return context.support

    def _from_each_example(self, activations: Tensor, context: Context) -> Moments:
        """Eq. 9 to 11: each example is normalized with its own q, and pulled toward the p of its domain."""
        anchor = self.anchor(activations, context)
        q, instance = self.infer_each(activations, anchor)
        if self.anchors_on_batch and activations.shape[2:] == (1, 1):
            # One value has no moments of its own, and hypernetworks that read it only destabilize training. With a
            # gradient of zero they stay at zero, and DDP meets no unused weight.
            return context.keep(Moments(*(base + 0 * own for base, own in zip(anchor, q, strict=True))))
        context.keep(q)
        # In a task the queries are the meta-target, so a KL toward it has to wait for them.
        toward_queries = self.kl_target == "meta_target" and context.role is not Role.DOMAINS
        if context.with_kl and toward_queries and context.role is Role.QUERY:
            context.add_kl(gaussian_kl(context.support, self._p_of_sample(activations)).mean())
        elif context.with_kl and not toward_queries and context.role is not Role.QUERY:
            if instance is None and self.kl_target != "inferred":
                instance = instance_moments(activations.detach())
            if q.mean.shape[2:] == (1, 1):
                context.add_kl_jointly(_kl_toward_domains, (self, q, instance))
            else:  # each layer's q has the size of its own map
                context.add_kl(*_kl_toward_domains([(self, q, instance)], context.domains))
        return q

    def _p_of_sample(self, activations: Tensor) -> Moments:
        return self.as_p(batch_moments(activations.detach()))

    def as_p(self, sample: Moments) -> Moments:
        """Sample moments as the p of the KL term, whose variance must be positive."""
        return sample.widen(self.eps)


def _kl_toward_domains(inputs: list[tuple[MetaNorm, Moments, Any]], domains: Domains) -> list[Tensor]:
    """The KL of layers, given their q and instance moments. p is of the rest of the domain, or as in Table 4."""
    layers, qs, instances = zip(*inputs, strict=True)
    q, widths, kl_target = side_by_side(qs), [layer.num_features for layer in layers], layers[0].kl_target
    if kl_target == "inferred":
        p = Moments(domains.mean_of_rest(q.mean), domains.mean_of_rest(q.var))
    else:
        origin = per_channel(torch.cat([layer.running_mean for layer in layers]))
        mean, var = domains.moments_of(side_by_side(instances), origin, meta_target=kl_target == "meta_target")
        samples = map(Moments, mean.split(widths, 1), var.split(widths, 1))
        p = side_by_side([layer.as_p(sample) for layer, sample in zip(layers, samples, strict=True)])
    return [own.mean() for own in domains.mean_kl(gaussian_kl(q, p)).split(widths)]


class Hypernetwork(nn.Module):
    """f_μ or f_σ (Tables 9 and 10): two hidden ELU layers, shared by a layer's channels. Its output starts at zero.

    Without `inputs` it has one output for each input, and the first call or a loaded state dict sets their number.
    """

    def __init__(self, hidden: int, inputs: int | None = None) -> None:
        super().__init__()
        self.first = nn.LazyLinear(hidden) if inputs is None else nn.Linear(inputs, hidden)
        self.second = nn.Linear(hidden, hidden)
        self.last = nn.LazyLinear(0) if inputs is None else _zeroed(nn.Linear(hidden, 1))

    def forward(self, maps: Tensor, per_example: bool) -> Tensor:
        """(B, C, inputs) -> (B, C, outputs), or its mean over the examples, (1, C, outputs)."""
        if isinstance(self.first.weight, nn.UninitializedParameter):
            self.last.out_features = maps.shape[-1]
            with torch.inference_mode(False), torch.no_grad():  # weights made in inference mode cannot be trained
                self.last(self.first(self.second.weight.new_zeros(1, maps.shape[-1])))
                _zeroed(self.last)
        if maps.shape[-1] != self.first.weight.shape[1]:
            raise ConfigError(
                "metanorm_direct is tied to the image size of its first input. Keep that size, or use metanorm."
            )
        hidden = elu(self.second(elu(self.first(maps.to(self.first.weight.dtype).contiguous()))))
        if not per_example:
            hidden = hidden.mean(0, keepdim=True)  # the last layer is linear, so the mean may come first
        return self.last(hidden).to(maps.dtype)


class DirectMetaNorm(MetaNorm):
    """MetaNorm in the paper's form: f_μ and f_σ yield a mean and a σ for each position. It keeps one image size."""

    hypernet_parts = ("f_mu", "f_sigma")

    @property
    def tracks_statistics(self) -> bool:  # type: ignore[override]
        return self._from_scratch and not self.lagged

    def build(self, hidden: int) -> None:
        self.f_mu, self.f_sigma = Hypernetwork(hidden), Hypernetwork(hidden)

    def infer_set(self, activations: Tensor) -> Moments:
        return self._infer(activations, self.stored_with_eps(), per_example=False)

    def infer_each(self, activations: Tensor, anchor: Moments) -> tuple[Moments, None]:
        return self._infer(activations, anchor, per_example=True), None

    def _infer(self, activations: Tensor, anchor: Moments, per_example: bool) -> Moments:
        # In units of the anchor, so that a pretrained network starts as itself. For tasks from scratch it is (0, 1).
        unit, size = anchor.var.sqrt(), activations.shape[2:]
        a = ((activations - anchor.mean) / unit).flatten(2)
        mean = self.f_mu(a, per_example)  # Eq. 6
        raw = self.f_sigma((a - mean).square(), per_example)  # Eq. 7
        sigma = SIGMA_FLOOR + (1 - SIGMA_FLOOR) * functional.softplus(raw) / math.log(2)  # 1 where raw is 0
        return Moments(anchor.mean + unit * mean.unflatten(2, size), torch.square(unit * sigma.unflatten(2, size)))


class AnchoredMetaNorm(MetaNorm):
    """MetaNorm whose f_μ and f_σ read a pooled map, and correct the moments of `metabn` or `frozen`."""

    hypernet_parts = ("f_mu", "f_sigma")
    _knows_only_tasks = False  # whether it was trained, but has never tracked running statistics

    def build(self, hidden: int) -> None:
        self.f_mu, self.f_sigma = Hypernetwork(hidden, GRID * GRID), Hypernetwork(hidden, GRID * GRID)

    def infer_set(self, activations: Tensor) -> Moments:
        self._knows_only_tasks |= self.training and self.tracks_statistics and not self.has_tracked
        # One pass gives both the cells and the anchor, which is the set's own moments. μ₀ − centre is zero up to
        # rounding, and is kept because it carries μ₀'s gradient.
        centre = activations.detach().mean((0, 2, 3), keepdim=True)
        cells = cell_means(activations, centre)
        offset = cells.whole_first.mean(0, keepdim=True)
        var = (cells.whole_second.mean(0, keepdim=True) - offset.square()).clamp(min=0)
        anchor = Moments(centre + offset[..., None], var[..., None]).widen(self.eps)
        return self._infer(anchor, *cells.shifted(offset), per_example=False)

    def infer_each(self, activations: Tensor, anchor: Moments) -> tuple[Moments, None]:
        if self._knows_only_tasks and not self.has_tracked:
            raise ConfigError(
                "This metanorm network was trained from scratch on tasks alone, so it has no running statistics with "
                "which to normalize single images. Call support = net.support(images), then "
                "net.query(images, support), or train it with the norm option scope='example'."
            )
        centre = anchor.mean.detach()
        cells = cell_means(activations, centre)
        pooled = cells.shifted((anchor.mean - centre)[..., 0]) if anchor.mean.requires_grad else cells[:2]
        return self._infer(anchor, *pooled, per_example=True), None

    def _infer(self, anchor: Moments, centred: Tensor, squared: Tensor, per_example: bool) -> Moments:
        """From a − μ₀ and its square, each averaged over the cells: (B, C, GRID²)."""
        var = anchor.var.squeeze(-1)
        z, z_squared = centred * var.rsqrt(), squared / var
        delta = self.f_mu(z, per_example).tanh()  # Eq. 6
        spread = (z_squared - delta * (2 * z - delta)).clamp(min=0)  # pooled (z − δ)²
        s = self.f_sigma((spread + LOG_FLOOR).log(), per_example).tanh()  # Eq. 7
        return _corrected(anchor, delta[..., None], s[..., None])

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args)
        if (last := state_dict.get(f"{prefix}f_mu.last.weight")) is not None:
            self._knows_only_tasks = self.tracks_statistics and bool(last.any())  # it starts at zero


class GatedHypernetwork(nn.Module):
    """(δ, s) = gate·u + f(u), where u holds a sample's mean and log σ in all channels. Its output starts at zero.

    A gate of 1 normalizes its channel by the sample's own moments, as instance norm does, and a gate of 0 leaves
    it to f. So channels that carry style can be treated apart from those that carry content.
    """

    def __init__(self, channels: int, hidden: int) -> None:
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(2 * channels))
        self.first = nn.Linear(2 * channels, hidden)
        self.last = _zeroed(nn.Linear(hidden, 2 * channels))

    def forward(self, sample: Moments, unit: Moments) -> tuple[Tensor, ...]:
        """The moments of B samples, (B, C, 1, 1), and their unit, (1, C, 1, 1) -> δ and s, each (B, C, 1, 1).

        T tasks that are packed into T·C channels count as T samples.
        """
        u = _in_units(sample, unit, channels=len(self.gate) // 2)
        across = self.last(functional.elu(self.first(u.to(self.gate.dtype))))
        output = torch.addcmul(across.to(u.dtype), self.gate, u, value=GATE_GAIN)
        return tuple(part.reshape(sample.mean.shape) for part in _as_correction(output))


class GatedMetaNorm(MetaNorm):
    """MetaNorm with one hypernetwork for all of a layer's channels, which corrects `metabn` or `frozen`."""

    hypernet_parts = ("hypernetwork",)
    tracks_tasks = True  # the hypernetwork reads a support set's moments in units of the running ones

    def build(self, hidden: int) -> None:
        self.hypernetwork = GatedHypernetwork(self.num_features, hidden)

    def is_channelwise(self) -> bool:
        return False

    def infer_set(self, activations: Tensor) -> Moments:
        return self._infer(batch_moments(activations))

    def infer_support(self, activations: Tensor) -> Moments:
        inferred = self._infer(sample := batch_moments(activations))
        self.track_task(sample, activations)
        return inferred

    def _infer(self, sample: Moments) -> Moments:
        anchor, stored = sample.widen(self.eps), self.stored_with_eps()
        return _corrected(anchor, *self.hypernetwork(self.stop_gradient(sample), stored))

    def infer_each(self, activations: Tensor, anchor: Moments) -> tuple[Moments, Moments]:
        instance = self.stop_gradient(instance_moments(activations.detach()))
        return _corrected(anchor, *self.hypernetwork(instance, self.stop_gradient(anchor))), instance

    def as_p(self, sample: Moments) -> Moments:
        mean, var = super().as_p(sample)  # with the floor of u, so that a flat channel cannot rule the KL
        return Moments(mean, var.add(per_channel(self.running_var), alpha=VARIANCE_FLOOR))


class SiteMetaNorm(MetaNorm):
    """MetaNorm for a new site. It infers the site's moments, maps them onto the training sites', and is then `frozen`.

    With (μₛ, σₛ) the running moments of the training sites, and u a sample of n images in their units, it infers
    (δ, s) = sigmoid(g + log n)·(u + f(u)). So one model serves any n, and without a support set each image is its own.
    The site's moments are μ̂ = μₛ + σₛ·δ and σ̂ = σₛ·exp(s), and the frozen layer gets (a − μ̂)/σ̂·σₛ + μₛ.
    """

    hypernet_parts = ("gate", "hypernetwork")
    source_mean: Tensor  # both in units of the frozen moments
    source_var: Tensor
    source_batches: Tensor

    def __init__(
        self, batch_norm: nn.BatchNorm2d, scope: Scope = "support", hidden: int = 32, kl_target: KLTarget = "computed"
    ) -> None:
        super().__init__(batch_norm, scope, hidden, kl_target)

    def build(self, hidden: int) -> None:
        size = 2 * self.num_features
        self.gate = nn.Parameter(torch.full((size,), -1 / GATE_GAIN))
        self.hypernetwork = nn.Sequential(nn.Linear(size, hidden), nn.ELU(), _zeroed(nn.Linear(hidden, size)))
        self.register_buffer("source_mean", torch.zeros(self.num_features))
        self.register_buffer("source_var", torch.ones(self.num_features))
        self.register_buffer("source_batches", torch.tensor(0))

    def options_of_other_layers(self) -> dict[str, Any]:
        return {"scope": "example"}

    def is_channelwise(self) -> bool:
        return False

    def infer_set(self, activations: Tensor) -> Moments:
        # From scratch the stored moments lag behind the weights, and only a gradient through the sample keeps up.
        sample = batch_moments(activations if self.tracks_statistics else activations.detach())
        sample = sample if self.tracks_statistics else self.stop_gradient(sample)
        return self._infer(sample, activations.shape[0], self.stored_with_eps())

    def infer_each(self, activations: Tensor, anchor: Moments) -> tuple[Moments, Moments]:
        instance = self.stop_gradient(instance_moments(activations.detach()))
        return self._infer(instance, 1, anchor), instance

    def as_p(self, sample: Moments) -> Moments:
        """What the layer would use if it trusted the sample in full."""
        frozen = self.stored_with_eps()
        return self._mapping(self._u(self.stop_gradient(sample), frozen), frozen)

    def _infer(self, sample: Moments, count: int, frozen: Moments) -> Moments:
        u = self._u(sample, self.stop_gradient(frozen))
        trust = torch.sigmoid(GATE_GAIN * self.gate + math.log(count))
        return self._mapping(trust * (u + self.hypernetwork(u.to(self.gate.dtype))), frozen)

    def _u(self, sample: Moments, frozen: Moments) -> Tensor:
        mean, var = per_channel(self.source_mean), per_channel(self.source_var)
        sources = Moments(frozen.mean + frozen.var.sqrt() * mean, frozen.var * var)
        return _in_units(sample.widen(self.eps), sources, self.num_features)

    def _mapping(self, inferred: Tensor, frozen: Moments) -> Moments:
        """The map onto the training sites and the frozen layer, as one mean and one variance."""
        delta, s = _as_correction(inferred)
        mean, var = per_channel(self.source_mean).clone(), per_channel(self.source_var)
        return _corrected(frozen, var.sqrt() * delta - mean * s.expm1(), s)

    def anchor(self, activations: Tensor, context: Context) -> Moments:
        frozen = super().anchor(activations, context)
        # Episodes are spread over the ranks, so only a call that sees a whole update gives the same on any number.
        if self.training and context.role in (Role.PLAIN, Role.DOMAINS):
            self._track_sources(activations, frozen, context.domains if context.role is Role.DOMAINS else None)
        return frozen

    @torch.no_grad()
    def _track_sources(self, activations: Tensor, frozen: Moments, sites: Domains | None) -> None:
        """The variance is that within a site, which is what a site's own sample shows."""
        sites = sites or Domains.one(activations.shape[0], activations.device)
        instance = instance_moments(activations)
        z = (instance.mean - frozen.mean) * frozen.var.rsqrt()
        spread = instance.widen(self.eps).var / frozen.var + (z - sites.means(z)[sites.ids]).square()
        shares = (sites.sizes / sites.sizes.sum()).view(-1, 1, 1, 1)
        mean, var = self.stop_gradient(Moments(*((shares * sites.means(own)).sum(0).flatten() for own in (z, spread))))
        momentum = (1 / (self.source_batches + 1).to(mean.dtype)).clamp(min=SOURCE_MOMENTUM)
        self._update("source_mean", self.source_mean + momentum * (mean - self.source_mean))
        self._update("source_var", self.source_var + momentum * (var - self.source_var))
        self._update("source_batches", self.source_batches + 1)


def _in_units(sample: Moments, unit: Moments, channels: int) -> Tensor:
    """u: (μ − μ₀)/σ₀ of all channels, then log(σ/σ₀). (B, C, 1, 1) -> (B, 2C)."""
    mean = (sample.mean - unit.mean) * unit.var.rsqrt()
    log_std = 0.5 * (sample.var / unit.var + VARIANCE_FLOOR).log()
    return torch.cat([mean.reshape(-1, channels), log_std.reshape(-1, channels)], 1)


def _as_correction(values: Tensor) -> tuple[Tensor, ...]:
    """(B, 2C) -> δ and s, each (B, C, 1, 1)."""
    return functional.hardtanh(values, -CORRECTION_LIMIT, CORRECTION_LIMIT)[..., None, None].chunk(2, 1)


def _corrected(anchor: Moments, delta: Tensor, s: Tensor) -> Moments:
    """μ = μ₀ + σ₀·δ and σ = σ₀·exp(s)."""
    return Moments(anchor.mean.addcmul(anchor.var.sqrt(), delta), anchor.var * (2 * s).exp())


def _zeroed(layer: nn.Linear) -> nn.Linear:
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer
