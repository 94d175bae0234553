# MOVED
from mnorm.runs.checkpoints import RECORD_KEY as RECORD_KEY
from mnorm.runs.checkpoints import load_weights as load_weights
from mnorm.runs.checkpoints import read_checkpoint as read_checkpoint
