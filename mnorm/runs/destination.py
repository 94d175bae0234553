# MOVED
from mnorm.runs.resuming import ResumePoint as Destination


def read_run_config(folder):
    return folder.read_config()
