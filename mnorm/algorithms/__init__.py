"""The algorithms: one LightningModule a file, each given its norm."""

from mnorm.algorithms.base import Algorithm
from mnorm.algorithms.domain_generalization import DomainGeneralization
from mnorm.algorithms.episodic import EpisodicAlgorithm
from mnorm.algorithms.protonet import ProtoNet

ALGORITHMS: dict[str, type[Algorithm]] = {
    "protonet": ProtoNet,
    "domain_generalization": DomainGeneralization,
}

__all__ = ["ALGORITHMS", "Algorithm", "DomainGeneralization", "EpisodicAlgorithm", "ProtoNet"]
