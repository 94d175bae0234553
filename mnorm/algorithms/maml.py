"""Model-agnostic meta-learning (Finn et al., ICML 2017)."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import cross_entropy

from data_modules.batches import DataSpec
from mnorm.algorithms.episodic import EpisodicAlgorithm, Prediction
from mnorm.errors import ConfigError, check_count, check_number
from mnorm.norms import Norm, NormalizedNetwork, Output
from mnorm.norms.moments import at_least_float32


class Adapted(NamedTuple):
    weights: dict[str, Tensor]  # by their names in `Learner`
    support: Output  # computed with those weights


class Learner(nn.Module):
    """The network and its head behind one forward(), which is all that `functional_call` can call."""

    def __init__(self, network: NormalizedNetwork, head: nn.Linear) -> None:
        super().__init__()
        self.network = network
        self.head = head

    def forward(self, call: str, *args: Any, with_kl: bool) -> tuple[Tensor, Output]:
        output = getattr(self.network, call)(*args, with_kl=with_kl)
        return at_least_float32(self.head(output.features)), output

    def adaptable(self) -> dict[str, Tensor]:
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
        if ways != self.head.out_features:
            raise ConfigError(
                f"This MAML model's head has {self.head.out_features} ways and cannot take {ways}. "
                "Train one with that many, or use another algorithm."
            )
        learner, meta_learning = Learner(self.network, self.head), torch.is_grad_enabled()
        second_order = meta_learning and not self.first_order

        # Evaluation switches gradients off, even by inference mode, whose tensors need copying to get any.
        with torch.inference_mode(False), torch.enable_grad():
            support, labels = ("support", self.standardize(images.clone()), domains), labels.clone()
            weights = learner.adaptable()
            if not meta_learning:
                weights = {name: weight.detach().requires_grad_() for name, weight in weights.items()}
            for _ in range(self.inner_steps if self.training else self.test_inner_steps):
                # On copies of the running statistics, which should move once an episode, however many steps.
                copies = {name: buffer.clone() for name, buffer in learner.named_buffers() if self.training}
                logits, _ = functional_call(learner, weights | copies, support, {"with_kl": False})
                loss = cross_entropy(logits, labels)
                gradients = torch.autograd.grad(loss, list(weights.values()), create_graph=second_order)
                steps = zip(weights.items(), gradients, strict=True)
                weights = {name: weight - self.inner_lr * gradient for (name, weight), gradient in steps}

        if not meta_learning:
            weights = {name: weight.detach() for name, weight in weights.items()}
        # The steps have moved the activations, so the support's moments are computed again.
        _, output = functional_call(learner, weights, support, {"with_kl": self.kl_weight > 0})
        return Adapted(weights, output)

    def classify(self, images: Tensor, task: Adapted) -> Prediction:
        query = ("query", self.standardize(images), task.support)
        learner = Learner(self.network, self.head)
        logits, output = functional_call(learner, task.weights, query, {"with_kl": self.kl_weight > 0})
        return Prediction.of(logits, task.support, output)
