"""Model-agnostic meta-learning (Finn et al., ICML 2017)."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import cross_entropy

from data_modules.batches import DataSpec, Episode
from mnorm.algorithms.episodic import EpisodicAlgorithm, Prediction
from mnorm.algorithms.side_by_side import channel_values, fit_side_by_side, images_side_by_side, repeated
from mnorm.errors import ConfigError, check_count, check_number
from mnorm.norms import Norm, NormalizedNetwork, Output
from mnorm.norms.core.moments import at_least_float32

Weights = dict[str, Tensor]  # by their names in `Learner`


class Adapted(NamedTuple):
    weights: Weights
    support: Output  # computed with those weights


class Learner(nn.Module):
    """The network and its head behind one forward(), which is all that `functional_call` can call."""

    def __init__(self, network: NormalizedNetwork, head: nn.Linear) -> None:
        super().__init__()
        self.network = network
        self.head = head

    def forward(self, call: str, *args: Any, **options: Any) -> tuple[Tensor, Output]:
        """Logits (B, ways, T) for T tasks side by side, and the network's output."""
        output, head = getattr(self.network, call)(*args, **options), self.head
        features = output.features.unflatten(1, (-1, head.in_features))
        weight, bias = (values.unflatten(0, (-1, head.out_features)) for values in (head.weight, head.bias))
        return at_least_float32(torch.einsum("btd,twd->bwt", features, weight) + bias.T), output

    def adaptable(self) -> Weights:
        """All weights but the norms': γ, β and the hypernetworks learn in the outer loop only."""
        in_norms = {p for module in self.modules() if isinstance(module, Norm) for p in module.parameters()}
        return {name: p for name, p in self.named_parameters() if p not in in_norms}


class MAML(EpisodicAlgorithm[Adapted]):
    """MAML: a few gradient steps on the support set, from learned initial weights.

    The last inner step is the one that counts. Transductive only if its norm is.

    Args:
        inner_lr: The rate of the inner steps, on the mean cross-entropy. Finn's code sums over the classes, so
            its rates are this divided by the ways.
        inner_steps: Inner steps in training.
        test_inner_steps: Inner steps in validation and test.
        first_order: Whether the outer gradient leaves out second derivatives.
    """

    hypernet_lr_share = 0.1  # at the full rate they keep MAML from learning
    test_options = ("query_mode", "test_inner_steps", "inner_lr")

    def __init__(
        self,
        spec: DataSpec,
        inner_lr: float = 0.4,
        inner_steps: int = 1,
        test_inner_steps: int = 10,
        first_order: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(spec, **kwargs)
        check_number("model.inner_lr", inner_lr)
        check_count("model.inner_steps", inner_steps)
        check_count("model.test_inner_steps", test_inner_steps, minimum=0)
        if kwargs.get("compile") and not first_order:
            raise ConfigError("torch.compile has no second derivatives. Set --model.compile false for this MAML.")
        if len(spec["ways"]) > 1:
            raise ConfigError(
                f"MAML's head has a fixed number of ways, but these episodes have from {min(spec['ways'])} to "
                f"{max(spec['ways'])}. Train and test with the same data.ways, or use another algorithm."
            )
        self.inner_lr = inner_lr
        self.inner_steps = inner_steps
        self.test_inner_steps = test_inner_steps
        self.first_order = first_order
        self.head = nn.Linear(self.num_features, spec["ways"][0])
        if self.architecture == "conv4_finn":
            nn.init.normal_(self.head.weight)
            nn.init.zeros_(self.head.bias)

    def adapt(self, images: Tensor, labels: Tensor, ways: int, domains: Tensor | None = None) -> Adapted:
        self._check_ways(ways)
        learner = Learner(self.network, self.head)
        return self._descend(learner, learner.adaptable(), {}, self.standardize(images), labels[:, None], domains)

    def classify(self, images: Tensor, task: Adapted) -> Prediction:
        logits, layer_kl = self._query(self.standardize(images), task)
        return Prediction(logits[..., 0], layer_kl)

    def training_predictions(self, batch: list[Episode]) -> list[Prediction]:
        if not fit_side_by_side(self.network, batch):
            return super().training_predictions(batch)
        self._check_ways(batch[0].ways)
        learner, tasks = Learner(self.network, self.head), len(batch)
        weights, fixed = repeated(learner.adaptable(), tasks), repeated(channel_values(learner, self.network), tasks)
        support = images_side_by_side([self.standardize(episode.support_images) for episode in batch])
        queries = images_side_by_side([self.standardize(episode.query_images) for episode in batch])
        labels = torch.stack([episode.support_labels for episode in batch], dim=1)
        logits, mean_kl = self._query(queries, self._descend(learner, weights, fixed, support, labels, None))
        return [Prediction(of_task, mean_kl) for of_task in logits.unbind(2)]

    def _check_ways(self, ways: int) -> None:
        if ways != self.head.out_features:
            raise ConfigError(
                f"This MAML model's head has {self.head.out_features} ways and cannot take {ways}. "
                "Train one with that many, or use another algorithm."
            )

    def _descend(
        self, learner: Learner, weights: Weights, fixed: Weights, images: Tensor, labels: Tensor, domains: Tensor | None
    ) -> Adapted:
        """The inner loop, for T tasks side by side: standardized images (B, T·C, H, W), and labels (B, T)."""
        meta_learning, output = torch.is_grad_enabled(), None
        second_order = meta_learning and not self.first_order

        # Evaluation switches gradients off, even by inference mode, whose tensors need copying to get any.
        with torch.inference_mode(False), torch.enable_grad():
            support, labels = ("support", images.clone(), domains), labels.clone()
            options = {"with_kl": False, "domain_count": self.domain_count}
            if not meta_learning:
                weights = {name: weight.detach().requires_grad_() for name, weight in weights.items()}
            for _ in range(self.inner_steps if self.training else self.test_inner_steps):
                # On copies of the running statistics, which should move once an episode, however many steps.
                copies = {name: buffer.clone() for name, buffer in learner.named_buffers() if self.training}
                logits, output = functional_call(learner, copies | fixed | weights, support, options)
                loss = cross_entropy(logits, labels, reduction="sum") / len(labels)  # each task's mean, summed
                gradients = torch.autograd.grad(loss, list(weights.values()), create_graph=second_order)
                steps = zip(weights.items(), gradients, strict=True)
                weights = {name: weight.add(gradient, alpha=-self.inner_lr) for (name, weight), gradient in steps}

        if not meta_learning:
            weights = {name: weight.detach() for name, weight in weights.items()}
        # The steps have moved the activations, so the support's moments are computed again, if anything uses them.
        if output is None or output.moments or not all(n.is_channelwise() for n in self.network.layers().values()):
            _, output = functional_call(learner, fixed | weights, support, options | {"with_kl": self.kl_weight > 0})
        return Adapted(fixed | weights, output)

    def _query(self, images: Tensor, task: Adapted) -> Prediction:
        learner, query = Learner(self.network, self.head), ("query", images, task.support)
        logits, output = functional_call(learner, task.weights, query, {"with_kl": self.kl_weight > 0})
        return Prediction.of(logits, task.support, output)
