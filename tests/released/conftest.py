import shutil
from pathlib import Path

import pytest


@pytest.fixture
def released(mnorm):
    """Fills the working directory with what make_8e0a8b7.py made."""
    shutil.unpack_archive(Path(__file__).with_name("v1.zip"))
