# MOVED
from data_modules.datasets.named_domains import PACSDataSet as PACSDataSet
