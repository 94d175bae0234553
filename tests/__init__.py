import pytest

pytest.register_assert_rewrite("tests.command", "tests.gradients", "tests.runs.processes")
