"""Office-Home (Venkateswara et al., CVPR 2017): 65 classes as art, clip art, product and real-world photos."""

from data_modules.datasets.named_domains import NamedDomainsDataSet
from data_modules.storage.downloading import google_drive


class OfficeHomeDataSet(NamedDomainsDataSet):
    title = "Office-Home"
    domain_names = ("art", "clipart", "product", "real_world")
    on_hub = "hf://datasets/flwrlabs/office-home"
    archive = google_drive("1uY0pj7oFsjMxRwaD3Sxy0jgel0fsYXLC", "OfficeHome.zip", "b1c14819770c4448fd5b6d931031c91c")
