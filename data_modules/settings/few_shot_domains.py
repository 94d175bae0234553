"""Few-shot domain generalization: unseen classes, with queries from an unseen domain."""

from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from data_modules.batches import DataSpec, Setting, Split
from data_modules.datasets.held_out import HeldOut
from data_modules.protocol import Protocol
from data_modules.sampling.episodes import Layout
from data_modules.settings.few_shot import FewShotDataModule


class FewShotDomainsDataModule(FewShotDataModule):
    """Episodes whose support set has `shots` images per class from each of its domains.

    In training and validation one source domain, drawn per episode, gives the queries and the others the
    support. At test every source gives support, and the target gives the queries.

    Args:
        target: The domain that is held out for the test queries.
        sources: The domains to train on. By default, all the others.
    """

    setting: ClassVar[Setting] = "few_shot_domains"

    def __init__(self, target: str | None = None, sources: list[str] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.named_domains = (target, sources)

    @cached_property
    def domains(self) -> HeldOut:
        return self._hold_out(*self.named_domains)

    def layouts(self, split: Split) -> list[Layout]:
        target, sources = self.domains
        if split == "test":
            return [Layout(tuple(sources), target)]
        # With a single source domain, that domain gives both the support set and the queries.
        return [Layout(tuple(other for other in sources if other != query) or (query,), query) for query in sources]

    def images_by_split(self) -> dict[Split, np.ndarray]:
        target, sources = self.domains
        return {
            split: images[np.isin(self.index.domains[images], [*sources, target] if split == "test" else sources)]
            for split, images in super().images_by_split().items()
        }

    def _copied_queries(self) -> int:
        """The test classes are never trained on, but a query can also be given away by a copy in its support set."""
        images = self.contents.splits["test"]
        is_query = self.index.domains[images] == self.domains.target
        return len(self.contents.among(images[is_query], self.contents.hashes[images[~is_query]]))

    @property
    def spec(self) -> DataSpec:
        spec = super().spec
        spec["sources"] = [self.scanned.domain_names[source] for source in self.domains.sources]
        return spec

    def describe(self) -> list[str]:
        target = self.scanned.domain_names[self.domains.target]
        notes = [*super().describe(), f"Sources: {', '.join(self.spec['sources'])}. Target: {target}"]
        if count := self._copied_queries():
            notes.append(
                f"WARNING: {count:,} test images of {target} are copies of images of the sources, which give the "
                "support sets, and can raise the accuracy. `mnorm data` lists the copies."
            )
        return notes

    def protocol(self) -> Protocol:
        target = self.scanned.domain_names[self.domains.target]
        copies = self._copied_queries() or None
        return replace(
            super().protocol(), target=target, sources=self.spec["sources"], queries_copied_from_sources=copies
        )
