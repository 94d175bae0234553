# MOVED
from mnorm.algorithms.base import seeded as seeded
