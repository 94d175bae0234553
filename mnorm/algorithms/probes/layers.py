# MOVED
from mnorm.algorithms.measurements import describe_layers as describe_layers
