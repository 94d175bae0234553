"""Model-agnostic meta-learning (Finn et al., ICML 2017)."""

from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import grad
from torch.nn.attention import SDPBackend, sdpa_kernel

from data_modules.batches import DataSpec, Episode
from mnorm.algorithms.episodic import EpisodicAlgorithm, Prediction
from mnorm.algorithms.maml_learner import Learner, SupportSet, Weights, can_pack, pack, run_with_gradients
from mnorm.errors import ConfigError, check_count, check_limit, check_number
from mnorm.norms import Output, norm_layers

PACKED_ON_A_CPU = 8  # tasks. There, more take memory and save no time


class Adapted(NamedTuple):
    weights: Weights  # θ′
    support: Output  # the support set's moments under θ′


class MAML(EpisodicAlgorithm[Adapted]):
    """MAML: a few gradient steps on the support set, from learned initial weights.

    Queries are classified after the last inner step. Transductive only if its norm is.

    Args:
        inner_lr: The learning rate α of the inner steps, on the mean cross-entropy. Finn's code sums over the
            classes, so its learning rates are this divided by the number of ways.
        inner_steps: Inner steps in training.
        test_inner_steps: Inner steps in validation and test.
        first_order: Whether the outer gradient leaves out second derivatives.
        equal_head: Whether each task starts from a head whose rows are equal, so that the order of its classes
            does not matter.
        learn_inner_lr: Whether each weight tensor learns its own factor on `inner_lr`, which starts at 1.
    """

    hypernet_lr_share = 0.1  # at the full learning rate, the hypernetworks keep MAML from learning

    def __init__(
        self,
        spec: DataSpec,
        inner_lr: float = 0.4,
        inner_steps: int = 1,
        test_inner_steps: int = 10,
        first_order: bool = True,
        equal_head: bool = False,
        learn_inner_lr: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(spec, **kwargs)
        check_number("model.inner_lr", inner_lr)
        check_count("model.inner_steps", inner_steps)
        check_count("model.test_inner_steps", test_inner_steps, minimum=0)
        check_limit("model.inner_steps", inner_steps, "inner steps")
        check_limit("model.test_inner_steps", test_inner_steps, "inner steps")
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
        for layer in norm_layers(self.network).values():
            layer.prepare_for_inner_loop()
        self.head = nn.Linear(self.num_features, spec["ways"][0])
        if self.architecture == "conv4_finn":
            nn.init.normal_(self.head.weight)
            nn.init.zeros_(self.head.bias)
        # The inner loop leaves frozen weights alone. They are listed now, since prediction freezes all weights.
        self._frozen = {name for name, weight in self.named_parameters() if not weight.requires_grad}
        self.equal_head = equal_head
        # As logarithms, so that the learning rates stay positive.
        self.log_inner_lr = nn.Parameter(torch.zeros(len(self._initial_weights()))) if learn_inner_lr else None

    def adapt(self, images: Tensor, labels: Tensor, ways: int, domains: Tensor | None = None) -> Adapted:
        self._check_ways(ways)
        support = SupportSet(self.standardize(images), labels[:, None], domains)
        return self._adapt(self._learner(), self._initial_weights(), support)

    def classify(self, images: Tensor, task: Adapted) -> Prediction:
        logits, query = self._learner().query(task.weights, self.standardize(images), task.support)
        return Prediction.of(logits[..., 0], task.support, query)

    def _adapt(self, learner: Learner, initial: Weights, support: SupportSet) -> Adapted:
        """Repeats θ ← θ − α·∇L(θ) on the support set, from the learned initial weights."""
        steps = self.inner_steps if self.training else self.test_inner_steps
        second_order = torch.is_grad_enabled() and not self.first_order

        def inner_loop(theta: Weights, support: SupportSet) -> Weights:
            for _ in range(steps):
                loss = learner.support_loss(theta, support)
                gradients = grad(loss, list(theta.values()), create_graph=second_order, materialize_grads=True)
                if self.log_inner_lr is not None:
                    gradients = tuple(map(torch.mul, gradients, self.log_inner_lr.exp()))
                theta = {
                    name: weight.add(gradient, alpha=-self.inner_lr)
                    for (name, weight), gradient in zip(theta.items(), gradients, strict=True)
                }
            return theta

        # A transformer's fused attention has no second derivative.
        with sdpa_kernel(SDPBackend.MATH) if second_order else nullcontext():
            adapted = run_with_gradients(inner_loop, initial, support)
        # The steps have changed the activations, so the queries need the support's moments under the new weights.
        return Adapted(adapted, learner.support_output(adapted, support))

    def groups(self, batch: list[Episode]) -> list[list[Episode]]:
        """Episodes run at once where that gives the same result as one by one."""
        if not can_pack(self.network, batch):
            return super().groups(batch)
        size = PACKED_ON_A_CPU if self.device.type == "cpu" else len(batch)
        return [batch[start : start + size] for start in range(0, len(batch), size)]

    def training_predictions(self, group: list[Episode]) -> list[Prediction]:
        if len(group) == 1:
            return super().training_predictions(group)
        self._check_ways(group[0].ways)
        learner = self._learner()
        packed = pack(group, self.standardize, learner, self._initial_weights())
        learner.fixed = packed.fixed
        task = self._adapt(learner, packed.weights, packed.support)
        logits, query = learner.query(task.weights, packed.queries, task.support)
        learner.keep_mean_statistics()
        mean_kl = Prediction.of(logits, task.support, query).layer_kl
        return [Prediction(task_logits, mean_kl) for task_logits in logits.unbind(2)]

    def _learner(self) -> Learner:
        return Learner(self.network, self.head, self.domain_count, with_kl=self.kl_weight > 0)

    def _initial_weights(self) -> Weights:
        """θ: the weights outside the norms. γ, β and the hypernetworks learn in the outer loop only."""
        in_norms = {weight for layer in norm_layers(self.network).values() for weight in layer.parameters()}
        weights = self._learner().named_parameters()
        theta: Weights = {name: w for name, w in weights if w not in in_norms and name not in self._frozen}
        if self.equal_head:
            for name in ("head.weight", "head.bias"):
                theta[name] = theta[name].mean(0).expand_as(theta[name])
        return theta

    def _check_ways(self, ways: int) -> None:
        if ways != self.head.out_features:
            raise ConfigError(
                f"This MAML model's head has {self.head.out_features} ways and cannot take {ways}. "
                "Train one with that many, or use another algorithm."
            )
