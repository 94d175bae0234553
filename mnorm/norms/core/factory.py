# MOVED
from mnorm.norms import CHOICES as CHOICES
from mnorm.norms import option_names as option_names
