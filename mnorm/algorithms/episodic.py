"""The base class of few-shot algorithms: adapt to a support set, then classify queries."""

from collections import defaultdict
from itertools import pairwise
from typing import Any, ClassVar, Generic, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from data_modules.batches import DataSpec, Episode
from mnorm.algorithms.base import Algorithm, Losses, seeded
from mnorm.algorithms.measurements import dependence_on_others
from mnorm.analysis.accuracy import Scores, Unit
from mnorm.errors import ConfigError, check_choice
from mnorm.norms import Norm, NormalizedNetwork, NormFactory, Output, norm_layers
from mnorm.norms.moments import at_least_float32

Task = TypeVar("Task")
QUERIES_AT_ONCE = 100  # evaluation with an inductive norm classifies queries in groups of this size, to save memory
STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class Prediction(NamedTuple):
    """Logits of shape (queries, ways), and the KL terms of the support and query passes behind them."""

    logits: Tensor
    layer_kl: dict[str, Tensor]

    @classmethod
    def of(cls, logits: Tensor, *passes: Output) -> "Prediction":
        """Takes the KL terms from the network's outputs, and sums each layer's over those passes."""
        layer_kl: dict[str, Tensor] = {}
        for output in passes:
            layer_kl |= {name: layer_kl[name] + kl if name in layer_kl else kl for name, kl in output.layer_kl.items()}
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

    def training_predictions(self, batch: list[Episode]) -> list[Prediction]:
        """Runs the episodes one by one, so that their moments never mix.

        Running statistics that span the ranks start each episode from the same values, and end as the mean of where
        the episodes left them. So it does not matter in which order, or on which rank, the episodes run.
        """
        layers = [
            layer for layer in norm_layers(self.network).values() if layer.tracks_statistics and layer.spans_ranks
        ]
        ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
        if not layers or len(batch) * ranks == 1:
            return [self(episode) for episode in batch]
        start, ends, predictions = _statistics(layers), [], []
        for episode in batch:
            _set_statistics(layers, start)
            predictions.append(self(episode))
            ends.append(_statistics(layers))
        total = torch.stack(ends).sum(0)
        if ranks > 1:
            torch.distributed.all_reduce(total)
        _set_statistics(layers, total / (len(batch) * ranks))
        return predictions

    def losses(self, batch: list[Episode]) -> Losses:
        predictions = self.training_predictions(batch)
        scores = _scores(batch, predictions)
        terms = defaultdict(list)  # a norm may add a term in only some of the episodes
        for prediction in predictions:
            for layer, kl in prediction.layer_kl.items():
                terms[layer].append(kl)
        layer_kl = {layer: torch.stack(own).sum() / len(predictions) for layer, own in terms.items()}
        return Losses(scores.cross_entropy.mean(), (scores.correct / scores.total).mean(), layer_kl)

    def scores(self, batch: list[Episode]) -> Scores:
        return _scores(batch, [self(episode) for episode in batch])

    def predict_step(self, batch: list[Episode], batch_index: int) -> list[Tensor]:
        """Each episode's class probabilities, (queries, ways)."""
        return [self(episode).logits.softmax(1) for episode in batch]


def _statistics(layers: list[Norm]) -> Tensor:
    """The layers' running statistics and counts, as one vector."""
    return torch.cat([at_least_float32(getattr(layer, name)).flatten() for layer in layers for name in STATISTICS])


def _set_statistics(layers: list[Norm], values: Tensor) -> None:
    places = [(layer, name, getattr(layer, name)) for layer in layers for name in STATISTICS]
    for (layer, name, buffer), own in zip(places, values.split([b.numel() for *_, b in places]), strict=True):
        setattr(layer, name, (own if buffer.is_floating_point() else own.round()).view_as(buffer).to(buffer, copy=True))


def _scores(episodes: list[Episode], predictions: list[Prediction]) -> Scores:
    rows = []
    for episode, (logits, _) in zip(episodes, predictions, strict=True):
        labels = episode.query_labels
        correct = (logits.argmax(1) == labels).sum()
        number, total = torch.full_like(correct, episode.number), torch.full_like(correct, len(labels))
        rows.append((number, correct, total, cross_entropy(at_least_float32(logits), labels)))
    return Scores(*(torch.stack(column) for column in zip(*rows, strict=True)))
