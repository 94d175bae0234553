# MOVED
from data_modules.datasets.named_domains import OfficeHomeDataSet as OfficeHomeDataSet
