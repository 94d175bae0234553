"""The algorithms: one LightningModule per file, each of which works with any suitable norm."""

from mnorm.algorithms.base import Algorithm
from mnorm.algorithms.cnaps import CNAPs
from mnorm.algorithms.domain_generalization import DomainGeneralization
from mnorm.algorithms.episodic import EpisodicAlgorithm, Prediction
from mnorm.algorithms.maml import MAML
from mnorm.algorithms.pretraining import Pretraining
from mnorm.algorithms.protonet import ProtoNet
from mnorm.algorithms.site_adaptation import SiteAdaptation
from mnorm.algorithms.versa import VERSA

ALGORITHMS: dict[str, type[Algorithm]] = {
    "protonet": ProtoNet,
    "maml": MAML,
    "versa": VERSA,
    "cnaps": CNAPs,
    "pretraining": Pretraining,
    "domain_generalization": DomainGeneralization,
    "site_adaptation": SiteAdaptation,
}

__all__ = [
    "ALGORITHMS",
    "MAML",
    "VERSA",
    "Algorithm",
    "CNAPs",
    "DomainGeneralization",
    "EpisodicAlgorithm",
    "Prediction",
    "Pretraining",
    "ProtoNet",
    "SiteAdaptation",
]
