"""Few-shot domain generalization: unseen classes, with queries from an unseen domain."""

from functools import cached_property
from typing import Any, ClassVar

from data_modules.batches import DataSpec, Setting, Split
from data_modules.sampling.episodes import Layout
from data_modules.settings.few_shot import FewShotDataModule
from data_modules.settings.held_out import HeldOut, choose_domains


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
        return choose_domains(self.title, self.scanned.domain_names, *self.named_domains)

    def layouts(self, split: Split) -> list[Layout]:
        target, sources = self.domains
        if split == "test":
            return [Layout(tuple(sources), target)]
        # A lone source has to give both sets.
        return [Layout(tuple(other for other in sources if other != query) or (query,), query) for query in sources]

    @property
    def spec(self) -> DataSpec:
        spec = super().spec
        spec["sources"] = [self.scanned.domain_names[source] for source in self.domains.sources]
        return spec

    def describe(self) -> list[str]:
        target = self.scanned.domain_names[self.domains.target]
        return [*super().describe(), f"Sources: {', '.join(self.spec['sources'])}. Target: {target}"]

    def protocol(self) -> dict[str, Any]:
        target = self.scanned.domain_names[self.domains.target]
        return {"target": target, "sources": self.spec["sources"], **super().protocol()}
