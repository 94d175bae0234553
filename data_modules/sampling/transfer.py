# MOVED
from data_modules.sampling.loading import copy_beside_compute as copy_beside_compute
