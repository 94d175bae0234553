from functools import partial

import pytest

from mnorm.cli.main import main
from tests.command import DOMAINS, FEW_SHOT, results, words
from tests.reports.runs import write_run


def _writer(flags, folder, **defaults):
    assert main(words(["fit", flags, "--run_dir", folder])) == 0
    return partial(write_run, results(folder), config__model__norm_options=None, **defaults)


@pytest.fixture(scope="session")
def few_shot_run(tmp_path_factory):
    return _writer(FEW_SHOT, tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="session")
def domain_run(tmp_path_factory):
    return _writer(DOMAINS, tmp_path_factory.mktemp("run"), total=1)
