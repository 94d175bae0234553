"""Few-shot domain generalization: unseen classes, with queries from an unseen domain."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from data_modules.batches import DataSpec, Split
from data_modules.datasets.splits import HeldOut
from data_modules.protocol import Protocol
from data_modules.sampling.episodes import Sides
from data_modules.settings.few_shot import FewShotDataModule


class FewShotDomainsDataModule(FewShotDataModule):
    """Episodes whose support set has `shots` images per class from each of its domains.

    In training and validation one source domain, drawn per episode, gives the queries and the others the
    support. At test every source gives support, and the target gives the queries.

    Args:
        target: The domain that is held out for the test queries.
        sources: The domains to train on. By default, all the others.
    """

    setting = "few_shot_domains"

    def __init__(self, target: str | None = None, sources: list[str] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.named_domains = (target, sources)

    @cached_property
    def domains(self) -> HeldOut:
        return self._hold_out(*self.named_domains)

    def sides(self, split: Split) -> list[Sides]:
        target, sources = self.domains
        if split == "test":
            return [Sides(tuple(sources), target)]
        # With a single source domain, that domain gives both the support set and the queries.
        return [Sides(tuple(other for other in sources if other != query) or (query,), query) for query in sources]

    @property
    def spec(self) -> DataSpec:
        sources = [self.scanned.domain_names[source] for source in self.domains.sources]
        return {**super().spec, "sources": sources}

    @property
    def target_name(self) -> str:
        return self.scanned.domain_names[self.domains.target]

    def describe(self) -> list[str]:
        return [*super().describe(), f"Sources: {', '.join(self.spec['sources'])}. Target: {self.target_name}"]

    def protocol(self) -> Protocol:
        return replace(super().protocol(), target=self.target_name, sources=self.spec["sources"])
