"""A classifier with fixed classes that adapts to a site's unlabelled images: MetaNorm's Eq. 5 with a fixed head."""

from collections import defaultdict
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from data_modules.batches import ImageBatch
from mnorm.adaptation.outputs import private_copy
from mnorm.algorithms.base import Losses, seeded
from mnorm.algorithms.domain_generalization import DomainGeneralization
from mnorm.algorithms.measurements import dependence_on_others
from mnorm.algorithms.new_sites import adapt_algorithm
from mnorm.analysis.accuracy import Scores
from mnorm.errors import ConfigError
from mnorm.norms import Norm, NormalizedNetwork, Output, joint_calls, norm_layers
from mnorm.norms.moments import at_least_float32

UNADAPTED_SHARE = 1 / 3  # of each episode's images, for a norm that works both with and without site images


class SiteAdaptation(DomainGeneralization):
    """A linear classifier on a backbone whose norm takes a site's unlabelled images as its support set.

    A norm that takes no support set is trained on the same images, as one batch. In a test, every model is adapted
    as `mnorm.adapt` does it, which may leave the model as it is.

    Attributes:
        site: The moments that `at_site` has fixed, if any.
    """

    settings: ClassVar[tuple[str, ...]] = ("sites",)
    site: Output | None = None

    @property
    def adapts_itself(self) -> bool:
        return any(layer.adapts for layer in norm_layers(self.network).values())

    def _differs_by_rank(self, layer: nn.Module) -> bool:
        """From scratch, each rank's own episodes can move the running statistics."""
        return super()._differs_by_rank(layer) or (
            isinstance(layer, Norm) and layer.tracks_statistics and self.adapts_itself
        )

    def adapt(self, site_images: Tensor | None) -> Output | None:
        """(N, C, H, W), uint8 or floats from 0 to 1 -> the site's moments, for `forward`. None if there are none."""
        if site_images is not None and len(site_images) and self.adapts_itself:
            return NormalizedNetwork.support(self.network, self.standardize(site_images), with_kl=self.kl_weight > 0)
        if self.norm.kind.needs_support and self.site is None:
            raise ConfigError(
                f"The norm {self.norm.name} cannot work without site images. Give some: --data.site_images 32 in a "
                "run, and --site FOLDER to predict or export."
            )
        return None

    @torch.no_grad()
    def at_site(self, site_images: Tensor) -> Self:
        """A copy in evaluation mode, which normalizes all images with this site's moments."""
        copied: Any = private_copy(self)
        copied.site = copied.adapt(site_images.to(self.device))._replace(features=None)
        return copied

    def forward(self, images: Tensor, site: Output | None = None) -> Tensor:
        """(B, C, H, W), and what `adapt` returned -> logits (B, classes)."""
        return at_least_float32(self.head(self._embed(images, site)))

    def _embed(self, images: Tensor, site: Output | None) -> Tensor:
        site = site or self.site
        return self.network(self.standardize(images)) if site is None else self._query(images, site).features

    def _query(self, images: Tensor, site: Output) -> Output:
        return NormalizedNetwork.query(self.network, self.standardize(images), site, with_kl=self.kl_weight > 0)

    def features(self, batch: ImageBatch) -> Tensor:
        return self._embed(batch.images, self.adapt(batch.site_images))

    def logits(self, batch: ImageBatch) -> Tensor:
        return self(batch.images, self.adapt(batch.site_images))

    def validation_step(self, batch: ImageBatch, batch_index: int) -> dict[str, Scores]:
        """During training, the features tell the calibration what ordinary images look like.

        A model is later used both with and without a site's images, so every second feature is taken without them.
        The logits, and so the score, are always those of the adapted model.
        """
        scores = self.scores(batch)
        works_both_ways = self.adapts_itself and not self.norm.kind.needs_support
        has_adapted_features = batch.site_images is not None and scores.features is not None
        if works_both_ways and has_adapted_features and self.trainer.state.fn == "fit":
            features = scores.features.clone()
            features[::2] = self._embed(batch.images[::2], site=None)
            scores = scores._replace(features=features)
        return {"scores": scores}

    def test_step(self, batch: ImageBatch, batch_index: int) -> dict[str, Any]:
        """Scores the model that `predict --site` would make of the batch's site images."""
        if self.source is None or batch.site_images is None or not len(batch.site_images):
            return self.validation_step(batch, batch_index)
        adapted: Any = adapt_algorithm(self, batch.site_images.to(self.dtype) / 255).model
        return adapted.validation_step(batch._replace(site_images=None), batch_index)

    def query_dependence(self, batch: ImageBatch) -> float:
        site = self.adapt(batch.site_images)
        return dependence_on_others(lambda images: self(images, site), batch.images)

    def losses(self, batch: list[ImageBatch]) -> Losses:  # type: ignore[override]
        """The first images of each episode go without its site images, and the rest with them."""
        size = len(batch[0].labels)
        if self.norm.kind.needs_support:
            cut = 0
        elif self.adapts_itself:
            cut = round(UNADAPTED_SHARE * size)
        else:
            cut = size
        calls: list[tuple[list[Output], Tensor]] = []  # each with the labels of its last output
        if cut > 0:
            calls.append(([self._unadapted(batch, cut)], torch.cat([episode.labels[:cut] for episode in batch])))
        if cut < size:
            calls += zip(self._adapted(batch, cut), (episode.labels[cut:] for episode in batch), strict=True)

        labels = torch.cat([call_labels for _, call_labels in calls])
        features = torch.cat([outputs[-1].features for outputs, _ in calls])
        sources = torch.cat([episode.domains[part] for part in (slice(cut), slice(cut, None)) for episode in batch])
        with seeded(batch[0].seed, self.device):
            penalty = self._penalty(features, labels, sources)
        logits = at_least_float32(self.head(features))
        layer_kl: dict[str, Tensor] = defaultdict(lambda: logits.new_zeros(()))
        for outputs, call_labels in calls:
            share = len(call_labels) / len(labels)
            for output in outputs:
                for layer, kl in output.layer_kl.items():
                    layer_kl[layer] = layer_kl[layer] + share * kl
        accuracy = (logits.argmax(1) == labels).float().mean()
        return Losses(cross_entropy(logits, labels), accuracy, dict(layer_kl), penalty)

    @property
    def runs_episodes_jointly(self) -> bool:
        """Whether the terms of `joint_calls` are known to hold. A user's backbone has a dotted name."""
        tracks = any(layer.tracks_statistics for layer in norm_layers(self.network).values())
        return "." not in self.architecture and not tracks

    def _adapted(self, batch: list[ImageBatch], cut: int) -> list[list[Output]]:
        """Each episode's support call on its site images, and its query call on its images from `cut` on."""
        if not self.runs_episodes_jointly:
            return [self._adapted_alone(episode, cut) for episode in batch]
        site_images = [self.standardize(episode.site_images) for episode in batch]
        images = [self.standardize(episode.images[cut:]) for episode in batch]
        with seeded(batch[0].seed, self.device):
            sites = joint_calls.supports(self.network, site_images, with_kl=self.kl_weight > 0)
            queries = joint_calls.queries(self.network, images, sites, with_kl=self.kl_weight > 0)
        return [list(outputs) for outputs in zip(sites, queries, strict=True)]

    def _adapted_alone(self, episode: ImageBatch, cut: int) -> list[Output]:
        with seeded(episode.seed, self.device):
            site = self.adapt(episode.site_images)
            assert site is not None
            return [site, self._query(episode.images[cut:], site)]

    def _unadapted(self, batch: list[ImageBatch], count: int) -> Output:
        """Runs the first `count` images of all episodes as one batch, in which each episode is a domain."""
        is_shared_out = torch.distributed.is_initialized()
        rank, ranks = (torch.distributed.get_rank(), torch.distributed.get_world_size()) if is_shared_out else (0, 1)
        domain_count = ranks * len(batch)
        domains = torch.arange(rank * len(batch), (rank + 1) * len(batch), device=self.device).repeat_interleave(count)
        if self.norm.kind.needs_domains:  # it has a branch for each real site
            domain_count = len(self.spec["sources"])
            domains = torch.cat([episode.domains[:count] for episode in batch])
        with seeded(batch[0].seed, self.device):
            return NormalizedNetwork.domains(
                self.network,
                self.standardize(torch.cat([episode.images[:count] for episode in batch])),
                domains,
                (batch[0].meta_target or 0) % domain_count,
                with_kl=self.kl_weight > 0,
                domain_count=domain_count,
                across_ranks=is_shared_out,
            )
