# MOVED
from mnorm.text import encodable as encodable
from mnorm.text import show as show
