# MOVED
from mnorm.runs.resuming import refuse_other_inputs as refuse_other_inputs
