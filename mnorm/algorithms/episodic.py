"""The base class of few-shot algorithms: adapt to a support set, then classify queries."""

from collections import defaultdict
from itertools import chain, pairwise
from typing import Any, ClassVar, Generic, Literal, NamedTuple, TypeVar

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from data_modules.batches import DataSpec, Episode
from mnorm.algorithms.base import Algorithm, Losses, is_float16, seeded
from mnorm.algorithms.episode_groups import AverageStatisticsOverRanks, DifferentiatedSum, in_turn
from mnorm.algorithms.measurements import dependence_on_others
from mnorm.analysis.accuracy import Scores, Unit
from mnorm.errors import ConfigError, check_choice
from mnorm.norms import NormalizedNetwork, NormFactory, Output, norm_layers
from mnorm.norms.moments import at_least_float32

Task = TypeVar("Task")
QUERIES_AT_ONCE = 100  # evaluation with an inductive norm classifies queries in groups of this size, to save memory


class Prediction(NamedTuple):
    """Logits of shape (queries, ways), and the KL terms of the support and query passes behind them."""

    logits: Tensor
    layer_kl: dict[str, Tensor]

    @classmethod
    def of(cls, logits: Tensor, *passes: Output) -> "Prediction":
        """Takes the KL terms from the network's outputs, and sums each layer's over those passes."""
        layer_kl: dict[str, Tensor] = {}
        for output in passes:
            for name, kl in output.layer_kl.items():
                layer_kl[name] = layer_kl[name] + kl if name in layer_kl else kl
        return cls(logits, layer_kl)


def class_means(features: Tensor, labels: Tensor, ways: int) -> Tensor:
    """(S, D) -> (ways, D), for any number of shots in each class."""
    features = at_least_float32(features)
    sums = features.new_zeros(ways, features.shape[1]).index_add(0, labels, features)
    return sums / (labels == torch.arange(ways, device=labels.device)[:, None]).sum(1, keepdim=True)


def mlp(*widths: int) -> nn.Sequential:
    """Linear layers of these widths, input first, with ELU between them."""
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ELU())]
    return nn.Sequential(*layers[:-1])


class EpisodicAlgorithm(Algorithm, Generic[Task]):
    """A subclass supplies `adapt` and `classify`. Training and evaluation both go through those two.

    Args:
        query_mode: How evaluation feeds the queries: all together, one example at a time or one class at a time.
            Only a transductive norm can tell the difference.
    """

    settings: ClassVar[tuple[str, ...]] = ("few_shot", "few_shot_domains")
    unit: ClassVar[Unit] = "episode"

    def __init__(self, spec: DataSpec, query_mode: Literal["all", "example", "class"] = "all", **kwargs: Any) -> None:
        super().__init__(spec, **kwargs)
        check_choice("model.query_mode", query_mode, ("all", "example", "class"))
        self.query_mode = query_mode
        self.domain_count = len(spec["sources"]) or None

    @classmethod
    def check_pairing(cls, norm: NormFactory, setting: str) -> None:
        super().check_pairing(norm, setting)
        if norm.kind.needs_domains:
            raise ConfigError(
                f"The norm {norm.name} has a branch for each source domain and does not work on few-shot tasks. "
                "Use it for domain generalization, or set --model.norm to a few-shot norm."
            )

    def adapt(self, images: Tensor, labels: Tensor, ways: int, domains: Tensor | None = None) -> Task:
        """Returns what `classify` needs from a support set: (S, C, H, W), uint8 or floats from 0 to 1, and (S,)."""
        raise NotImplementedError

    def classify(self, images: Tensor, task: Task) -> Prediction:
        """Classifies queries, (Q, C, H, W), given what `adapt` returned."""
        raise NotImplementedError

    def embed_support(self, images: Tensor, domains: Tensor | None, **inputs: Any) -> Output:
        """Runs the support set through the network. The output's `features` are (S, D)."""
        options: dict[str, Any] = {"with_kl": self.kl_weight > 0, "domain_count": self.domain_count}
        # Through the class, since a user's backbone may have a `support` or `query` of its own.
        return NormalizedNetwork.support(self.network, self.standardize(images), domains, **options | inputs)

    def embed_queries(self, images: Tensor, support: Output, **inputs: Any) -> Output:
        """Runs queries through the network, given the output of `embed_support`. The `features` are (Q, D)."""
        with_kl = self.kl_weight > 0
        return NormalizedNetwork.query(self.network, self.standardize(images), support, with_kl=with_kl, **inputs)

    def forward(self, episode: Episode) -> Prediction:
        with seeded(episode.seed, self.device):
            return self._classify_in_groups(episode.query_images, episode.query_labels, self._adapt_to(episode))

    def _adapt_to(self, episode: Episode) -> Task:
        return self.adapt(episode.support_images, episode.support_labels, episode.ways, episode.support_domains)

    def _classify_in_groups(self, images: Tensor, labels: Tensor, task: Task) -> Prediction:
        """Classifies queries in the groups that `query_mode` makes. Only `class` looks at the labels."""
        if self.training or (self.query_mode == "all" and self.network.transductive):
            return self.classify(images, task)
        if self.query_mode == "all":
            parts = images.split(QUERIES_AT_ONCE)
            return Prediction(torch.cat([self.classify(part, task).logits for part in parts]), {})
        groups = labels if self.query_mode == "class" else torch.arange(len(labels), device=labels.device)
        members = [(groups == group).nonzero().flatten() for group in groups.unique()]
        logits = torch.cat([self.classify(images[group], task).logits for group in members])
        return Prediction(logits[torch.cat(members).argsort()], {})

    def query_dependence(self, batch: list[Episode]) -> float:
        episode = batch[0]
        with seeded(episode.seed, self.device):
            task = self._adapt_to(episode)
            return dependence_on_others(
                lambda images: self._classify_in_groups(images, episode.query_labels, task).logits, episode.query_images
            )

    def norm_logs(self, batch: list[Episode]) -> dict[str, Tensor]:
        size, layers = len(batch[0].support_labels), norm_layers(self.network)
        return {f"{key}/{name}": value for name, layer in layers.items() for key, value in layer.logs(size).items()}

    def _callback_kinds(self) -> list[type[pl.Callback]]:
        return [*super()._callback_kinds(), AverageStatisticsOverRanks]

    def groups(self, batch: list[Episode]) -> list[list[Episode]]:
        """The episodes of a training batch that run at once. By default each runs alone."""
        return [[episode] for episode in batch]

    def training_predictions(self, group: list[Episode]) -> list[Prediction]:
        """Runs one of the `groups`. The moments of its episodes must never mix."""
        return [self(episode) for episode in group]

    def training_step(self, batch: list[Episode], batch_index: int) -> Tensor:
        """Differentiates each group before the next one runs, so that only one's activations are in memory."""
        step, groups = super().training_step, self.groups(batch)
        if len(groups) == 1 or not torch.is_grad_enabled() or is_float16(self.device):  # which needs loss scaling
            return step(batch, batch_index)
        loss = DifferentiatedSum(self.parameters())
        terms: dict[str, Tensor] = {}

        def run(group: list[Episode]) -> None:
            share = len(group) / len(batch)
            loss.add(share * step(group, batch_index))
            terms.update({tag: terms.get(tag, 0) + share * value for tag, value in self.loss_terms.items()})

        in_turn(self.network, run, groups)
        self.loss_terms = terms
        return loss.total()

    def losses(self, batch: list[Episode]) -> Losses:
        predictions = list(chain(*in_turn(self.network, self.training_predictions, self.groups(batch))))
        scores = _scores(batch, predictions)
        terms = defaultdict(list)  # a norm may add a term in only some of the episodes
        for prediction in predictions:
            for layer, kl in prediction.layer_kl.items():
                terms[layer].append(kl)
        layer_kl = {layer: torch.stack(of_layer).sum() / len(predictions) for layer, of_layer in terms.items()}
        return Losses(scores.cross_entropy.mean(), (scores.correct / scores.total).mean(), layer_kl)

    def scores(self, batch: list[Episode]) -> Scores:
        return _scores(batch, [self(episode) for episode in batch])

    def predict_step(self, batch: list[Episode], batch_index: int) -> list[Tensor]:
        """Each episode's class probabilities, (queries, ways)."""
        return [self(episode).logits.softmax(1) for episode in batch]


def _scores(episodes: list[Episode], predictions: list[Prediction]) -> Scores:
    rows = []
    for episode, prediction in zip(episodes, predictions, strict=True):
        logits, labels = at_least_float32(prediction.logits), episode.query_labels
        correct = (logits.argmax(1) == labels).sum()
        number = torch.full_like(correct, episode.number)
        total = torch.full_like(correct, len(labels))
        ways = torch.full_like(correct, episode.ways)
        rows.append((number, correct, total, cross_entropy(logits, labels), ways))
    return Scores(*(torch.stack(column) for column in zip(*rows, strict=True)))
