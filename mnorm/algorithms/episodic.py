"""The frame of a few-shot algorithm: adapt to a support set, then classify queries."""

from typing import ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from data_modules.batches import Episode, Setting
from mnorm.algorithms.base import Algorithm, Losses
from mnorm.algorithms.noise import seeded
from mnorm.analysis.accuracy import Scores, Unit
from mnorm.norms import Output
from mnorm.norms.moments import at_least_float32

Task = TypeVar("Task")


class Prediction(NamedTuple):
    """Logits of shape (queries, ways), and the KL terms of the support and query passes behind them."""

    logits: Tensor
    layer_kl: dict[str, Tensor]

    @classmethod
    def of(cls, logits: Tensor, *passes: Output) -> "Prediction":
        # A layer reports its KL in one of an episode's passes, never in both.
        return cls(logits, {layer: kl for output in passes for layer, kl in output.layer_kl.items()})


def class_means(features: Tensor, labels: Tensor, ways: int) -> Tensor:
    """(S, D) -> (ways, D), for any number of shots in each class."""
    features = at_least_float32(features)
    sums = features.new_zeros(ways, features.shape[1]).index_add(0, labels, features)
    return sums / one_hot(labels, ways).sum(0).unsqueeze(1)


class EpisodicAlgorithm(Algorithm, Generic[Task]):
    """A subclass supplies `adapt` and `classify`. Training and evaluation both go through those two."""

    settings: ClassVar[tuple[Setting, ...]] = ("few_shot", "few_shot_domains")
    unit: ClassVar[Unit] = "episode"

    def adapt(self, images: Tensor, labels: Tensor, ways: int, domains: Tensor | None = None) -> Task:
        """All that the algorithm takes from a support set. Images are uint8, or floats from 0 to 1."""
        raise NotImplementedError

    def classify(self, images: Tensor, task: Task) -> Prediction:
        """Classifies queries, given what `adapt` returned."""
        raise NotImplementedError

    def embed_support(self, images: Tensor, domains: Tensor | None) -> Output:
        return self.network.support(self.standardize(images), domains, with_kl=self.kl_weight > 0)

    def embed_queries(self, images: Tensor, support: Output) -> Output:
        return self.network.query(self.standardize(images), support, with_kl=self.kl_weight > 0)

    def forward(self, episode: Episode) -> Prediction:
        with seeded(episode.seed, self.device):
            task = self.adapt(episode.support_images, episode.support_labels, episode.ways, episode.support_domains)
            return self.classify(episode.query_images, task)

    def losses(self, batch: list[Episode]) -> Losses:
        # Episodes run one by one, so that their moments never mix.
        predictions = [self(episode) for episode in batch]
        scores = _scores(batch, predictions)
        layer_kl = {
            layer: torch.stack([prediction.layer_kl[layer] for prediction in predictions]).mean()
            for layer in predictions[0].layer_kl
        }
        return Losses(scores.cross_entropy.mean(), (scores.correct / scores.total).mean(), layer_kl)

    def scores(self, batch: list[Episode]) -> Scores:
        return _scores(batch, [self(episode) for episode in batch])

    def predict_step(self, batch: list[Episode], batch_index: int) -> list[Tensor]:
        """Each episode's class probabilities, (queries, ways)."""
        return [self(episode).logits.softmax(1) for episode in batch]


def _scores(episodes: list[Episode], predictions: list[Prediction]) -> Scores:
    rows = []
    for episode, (logits, _) in zip(episodes, predictions, strict=True):
        labels = episode.query_labels
        correct = (logits.argmax(1) == labels).sum()
        number, total = torch.full_like(correct, episode.number), torch.full_like(correct, len(labels))
        rows.append((number, correct, total, cross_entropy(at_least_float32(logits), labels)))
    return Scores(*(torch.stack(column) for column in zip(*rows, strict=True)))
