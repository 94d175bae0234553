"""Few-shot domain generalization: unseen classes, with queries from an unseen domain."""

from functools import cached_property
from typing import Any, ClassVar

from data_modules.batches import DataSpec, Setting, Split
from data_modules.episodes import Layout
from data_modules.few_shot import FewShotDataModule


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
        self._named = (target, sources)

    @cached_property
    def domains(self) -> tuple[int, list[int]]:
        return self.choose_domains(*self._named)

    def layouts(self, split: Split) -> list[Layout]:
        target, sources = self.domains
        if split == "test":
            return [Layout(tuple(sources), target)]
        # A lone source has to give both sets.
        return [Layout(tuple(other for other in sources if other != query) or (query,), query) for query in sources]

    @property
    def spec(self) -> DataSpec:
        spec = super().spec
        spec["sources"] = [self.scanned.domain_names[source] for source in self.domains[1]]
        return spec

    def describe(self) -> list[str]:
        target = self.scanned.domain_names[self.domains[0]]
        return [*super().describe(), f"Sources: {', '.join(self.spec['sources'])}. Target: {target}"]

    def protocol(self) -> dict[str, Any]:
        target = self.scanned.domain_names[self.domains[0]]
        return {"target": target, "sources": self.spec["sources"], **super().protocol()}
