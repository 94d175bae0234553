# MOVED
from mnorm.text import FORMULA_STARTS as FORMULA_STARTS
from mnorm.text import as_csv as as_csv
from mnorm.text import path_text as path_text
