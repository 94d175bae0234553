"""MetaNorm (Du, Zhen, Shao and Snoek, ICLR 2021). Equations, algorithms and tables are numbered as in that paper.

    Eq. 3, the KL between Gaussians              moments.py, `gaussian_kl`
    Eq. 4, the loss                              algorithms/base.py, `Algorithm.training_step`
    Eq. 5 and 8, Algorithms 1 and 3              below, `_from_support_set`
    Eq. 6 and 7, Tables 9 and 10                 forms/direct.py
    Eq. 8, γ·(a − μ)/√(σ² + ε) + β               operations.py, `normalize`
    Eq. 9 to 11, Algorithm 2                     below, `_from_each_example`

A layer holds a *form*, which infers moments, and an *anchor*, from which that inference starts. The form of
`metanorm_direct` is the paper's, and the other three are this project's.
"""

from typing import Any, ClassVar, Literal, NamedTuple, get_args

import torch
from torch import Tensor, nn

from mnorm.errors import check_choice, check_count, check_limit
from mnorm.norms.anchor import AnchoredNorm, Scope
from mnorm.norms.context import Context, Role
from mnorm.norms.domains import Domains
from mnorm.norms.forms.base import Form
from mnorm.norms.forms.direct import DirectForm
from mnorm.norms.forms.gated import GatedForm
from mnorm.norms.forms.pooled import PooledForm
from mnorm.norms.forms.site import SiteForm
from mnorm.norms.moments import Moments, batch_moments, gaussian_kl, instance_moments, per_channel, side_by_side

KLTarget = Literal["inferred", "computed", "meta_target"]


class MetaNorm(AnchoredNorm):
    """Moments q that hypernetworks infer, and a term KL(q‖p) that trains them.

    Args:
        scope: In a few-shot task, whether moments are inferred from the `support` set or from each `example`.
            Outside tasks they are always inferred per example.
        hidden: Units in each hidden layer of the hypernetworks.
        kl_target: Where p in KL(q‖p) comes from. `inferred`: the same hypernetworks. `computed`: the sample moments
            of the queries, or of the rest of the domain. `meta_target`: the sample moments of that domain.
    """

    has_kl = True
    hypernet_parts = ("form",)
    form_class: ClassVar[type[Form]] = PooledForm

    def __init__(
        self, batch_norm: nn.BatchNorm2d, scope: Scope = "support", hidden: int = 128, kl_target: KLTarget = "inferred"
    ) -> None:
        super().__init__(batch_norm, scope, self.form_class.needs_running_moments_in_tasks)
        check_count("The norm option hidden", hidden)
        check_limit("The norm option hidden", hidden, "hidden units")
        check_choice("The norm option kl_target", kl_target, get_args(KLTarget))
        self.kl_target = kl_target
        self.form = self.form_class(self.num_features, hidden)

    def moments(self, activations: Tensor, context: Context) -> Moments:
        if self.uses_support(context):
            return self._from_support_set(activations, context)
        return self._from_each_example(activations, context)

    def _from_support_set(self, activations: Tensor, context: Context) -> Moments:
        """Algorithms 1 and 3. The network runs once for the support set S, and then once for the queries Q."""
        if context.role is Role.SUPPORT:
            q, sample = self.form.infer_from_set(self, activations)  # Eq. 6 and 7: μ_S and σ_S
            self.anchor.track_support_set(self, activations, sample)
            return context.keep(q)

        q = context.support
        if context.with_kl:
            if self.kl_target == "inferred":
                p, _ = self.form.infer_from_set(self, activations)  # μ_Q and σ_Q, which feed only the KL
            else:
                p = self._computed_p(activations)
            context.add_kl(self._kl_term(gaussian_kl(q, p).mean(), examples=1))  # Eq. 5
        return q  # Eq. 8: the support set's moments normalize the queries too

    def _from_each_example(self, activations: Tensor, context: Context) -> Moments:
        """Algorithm 2. Each example is normalized with its own q, which is pulled toward the p of its domain."""
        anchor = self.anchor.of_examples(self, activations, context)
        self.form.observe(self, activations, anchor, context)
        q, instance = self.form.infer_from_each(self, activations, anchor)  # μ_i and σ_i
        if self.anchor.is_the_batch(self) and activations.shape[2:] == (1, 1):
            # One value has no moments of its own, and hypernetworks that read it only destabilize training. With a
            # gradient of zero they stay at zero, and DDP meets no unused weight.
            return context.keep(Moments(anchor.mean + 0 * q.mean, anchor.var + 0 * q.var))
        context.keep(q)
        if not context.with_kl:
            return q

        if self.kl_target == "meta_target" and context.role is not Role.DOMAINS:
            # In a task the queries are the meta-target, so the support set's KL has to wait for them.
            if context.role is Role.QUERY:
                kl = gaussian_kl(context.support, self._computed_p(activations))
                context.add_kl(self._kl_term(kl.mean(), examples=len(kl)))
        elif context.role is Role.QUERY:
            pass  # Eq. 11 sums over the support set alone
        elif self.kl_target == "inferred":
            domains = context.domains
            p = self.form.infer_from_domains(activations, anchor, q, domains)  # μ_S and σ_S of each one's domain
            kl = gaussian_kl(q, p)  # Eq. 9
            context.add_kl(self._kl_term(domains.mean_kl(kl).mean(), domains.examples_with_kl))  # Eq. 10
        else:
            terms = _LayerTerms(self, q, instance or instance_moments(activations.detach()))
            context.add_kl_jointly(_kl_toward_computed_moments, terms, group=q.mean.shape[2:])
        return q

    def _kl_term(self, mean_kl: Tensor, examples: Tensor | int) -> Tensor:
        """The paper sums the KL over channels and examples. This project's forms take the mean."""
        return mean_kl * (self.num_features * examples) if self.form.sums_kl else mean_kl

    def _computed_p(self, activations: Tensor) -> Moments:
        return self.form.as_p(self, batch_moments(activations.detach()))

    def is_channelwise(self) -> bool:
        return super().is_channelwise() and self.form.is_channelwise

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args)
        self.form.prepare_to_load(self, state_dict, f"{prefix}form.")


class DirectMetaNorm(MetaNorm):
    """MetaNorm in the paper's form, whose hypernetworks read a channel's whole map. It is tied to one image size.

    Args:
        per_position: Whether each position of a map gets its own μ and σ, as the output sizes in Tables 9 and 10
            suggest. That reading diverges easily, and its KL is a mean.
    """

    form_class = DirectForm

    def __init__(self, batch_norm: nn.BatchNorm2d, per_position: bool = False, **options: Any) -> None:
        super().__init__(batch_norm, **options)
        check_choice("The norm option per_position", str(per_position), ("True", "False"))
        if per_position:
            assert isinstance(self.form, DirectForm)
            self.form.infer_per_position()


class GatedMetaNorm(MetaNorm):
    """MetaNorm with one hypernetwork for all of a layer's channels, which corrects `metabn` or `frozen`."""

    form_class = GatedForm


class SiteMetaNorm(MetaNorm):
    """MetaNorm for a new site. It maps the site's inferred moments onto the training sites', and is then `frozen`."""

    form_class = SiteForm

    def __init__(
        self, batch_norm: nn.BatchNorm2d, scope: Scope = "support", hidden: int = 32, kl_target: KLTarget = "computed"
    ) -> None:
        super().__init__(batch_norm, scope, hidden, kl_target)

    def options_of_other_layers(self) -> dict[str, Any]:
        return {"scope": "example"}

    def takes_packed_tasks(self) -> bool:
        return False


class _LayerTerms(NamedTuple):
    layer: MetaNorm
    q: Moments
    instance: Moments


def _kl_toward_computed_moments(terms: list[_LayerTerms], domains: Domains) -> list[Tensor]:
    """Eq. 10 for several layers at once, where p is the sample moments of the rest of the domain, or as in Table 4."""
    layers = [term.layer for term in terms]
    widths = [layer.num_features for layer in layers]
    q = side_by_side([term.q for term in terms])
    instance = side_by_side([term.instance for term in terms])

    origin = per_channel(torch.cat([layer.running_mean for layer in layers]))
    sample = domains.moments_of(instance, origin, meta_target=layers[0].kl_target == "meta_target")
    samples = map(Moments, sample.mean.split(widths, dim=1), sample.var.split(widths, dim=1))
    p = side_by_side([layer.form.as_p(layer, of_layer) for layer, of_layer in zip(layers, samples, strict=True)])

    by_layer = domains.mean_kl(gaussian_kl(q, p)).split(widths)
    return [layer._kl_term(kl.mean(), domains.examples_with_kl) for layer, kl in zip(layers, by_layer, strict=True)]
