# MOVED
from mnorm.norms.metanorm import MetaNorm as InferredNorm  # noqa: F401
