"""The program that `call_in_worker` starts. Under DDP, Lightning runs it again for each further rank."""

import os
import pickle
import sys
from pathlib import Path

from mnorm.errors import ConfigError, RunError, Stopped
from mnorm.runs.printing import show
from mnorm.runs.process import claim_process

STARTED_VARIABLE = "_MNORM_WORKER_JOB"  # the further ranks inherit it from the first


def work(job_file: Path, outcome_file: Path) -> None:
    from data_modules import DataError  # slow, so it comes where Ctrl-C is handled

    claim_process()
    is_first_rank = os.environ.get(STARTED_VARIABLE) != str(job_file)
    os.environ[STARTED_VARIABLE] = str(job_file)
    try:
        outcome = pickle.loads(job_file.read_bytes())()
    except (ConfigError, DataError, RunError, OSError, Stopped) as error:
        if not is_first_rank and not isinstance(error, Stopped):
            show(f"mnorm: error: {error}", file=sys.stderr)
            sys.exit(1)
        outcome = error
    if is_first_rank:
        outcome_file.write_bytes(pickle.dumps(outcome))


if __name__ == "__main__":
    try:
        work(*map(Path, sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
