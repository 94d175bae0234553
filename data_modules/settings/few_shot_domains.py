"""Few-shot domain generalization: unseen classes, with queries from an unseen domain."""

from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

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

    @property
    def spec(self) -> DataSpec:
        spec = super().spec
        spec["sources"] = [self.scanned.domain_names[source] for source in self.domains.sources]
        return spec

    def describe(self) -> list[str]:
        target = self.scanned.domain_names[self.domains.target]
        return [*super().describe(), f"Sources: {', '.join(self.spec['sources'])}. Target: {target}"]

    def protocol(self) -> Protocol:
        target = self.scanned.domain_names[self.domains.target]
        return replace(super().protocol(), target=target, sources=self.spec["sources"])
