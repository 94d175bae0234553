"""No command replaces one of its inputs, or a file that it did not write."""

from pathlib import Path

import pytest

from mnorm import ConfigError
from mnorm.writing import atomic_write, check_output, write_output
from tests.command import DOMAINS, FEW_SHOT, results


def contents(folder="."):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()
    }


def table(path, content, inputs=()):
    """A command whose outputs begin with `table`."""
    check_output(Path(path), lambda found: found.startswith(b"table"), inputs)
    write_output(Path(path), content)


@pytest.mark.usefixtures("mnorm")
class TestOutputs:
    def test_a_command_replaces_its_own_output(self):
        table("out.csv", b"table 1")
        table("out.csv", b"table 2")
        assert contents() == {"out.csv": b"table 2"}

    def test_an_input_is_refused_under_any_name(self):
        table("out.csv", b"table 1")
        Path("link.csv").symlink_to("out.csv")
        with pytest.raises(ConfigError, match="out.csv is also an input"):
            table("out.csv", b"table 2", [None, "absent", Path("link.csv")])

    @pytest.mark.parametrize("is_edited", [False, True])
    def test_a_users_file_or_edit_is_refused(self, is_edited):
        if is_edited:
            table("out.csv", b"table 1")
        Path("out.csv").write_bytes(mine := b"table 1, corrected" if is_edited else b"my notes")
        with pytest.raises(ConfigError, match="out.csv"):
            table("out.csv", b"table 2")
        assert contents() == {"out.csv": mine}

    def test_an_output_that_may_have_been_edited_is_kept_under_a_free_name(self):
        Path("out.csv").write_bytes(b"table from elsewhere")
        Path("out_earlier.csv").write_bytes(b"mine")
        table("out.csv", b"table 2")
        assert contents() == {
            "out.csv": b"table 2",
            "out_earlier.csv": b"mine",
            "out_earlier_2.csv": b"table from elsewhere",
        }

    def test_the_temporary_file_is_no_users_file(self):
        for name in ("a.csv.tmp", ".a.csv.partial"):
            Path(name).write_bytes(b"mine")
        atomic_write(Path("a.csv"), b"new")
        assert contents() == {"a.csv.tmp": b"mine", ".a.csv.partial": b"mine", "a.csv": b"new"}


@pytest.mark.parametrize(
    "name", ["config.yaml", "results.json", "scores.csv", "predictions.csv", "mistakes.jpg", "checkpoints/best.ckpt"]
)
def test_a_folder_with_someone_elses_file_is_refused(mnorm, name):
    mnorm.trained(DOMAINS)
    Path("mine/checkpoints").mkdir(parents=True)
    Path("mine", name).write_bytes(mine := b"path,label,probability\n")
    assert str(Path("mine", name)) in mnorm.refused("fit", DOMAINS, "--run_dir mine")
    if not name.endswith(".ckpt"):  # a test writes none
        assert name in mnorm.refused("test --ckpt_path run/checkpoints/best.ckpt --run_dir mine")
    assert contents("mine") == {name: mine}


def test_a_run_does_not_take_a_tests_result_for_its_own(mnorm):
    mnorm.trained(FEW_SHOT)
    mnorm("test --ckpt_path run/checkpoints/best.ckpt --run_dir tested")
    assert "results.json" in mnorm.refused("fit", FEW_SHOT, "--model.norm cbn --run_dir tested")


def test_an_extension_loses_nothing_that_a_user_has_added(mnorm):
    mnorm.trained(FEW_SHOT)
    first = contents("run")
    mine = {"results_4.json": b"notes", "predictions.csv": b"labels", ".lock": b"key"}
    for name, content in (mine | {"config.yaml": first["config.yaml"] + b"# my comment\n"}).items():
        Path("run", name).write_bytes(content)
    mnorm("fit --run_dir run --trainer.max_steps 5")
    now = contents("run")
    assert mine.items() <= now.items()
    assert (now["results_4_2.json"], now["scores_4.csv"]) == (first["results.json"], first["scores.csv"])
    assert now["config_earlier.yaml"].endswith(b"# my comment\n")
    assert results("run")["steps_trained"] == 5


def test_a_config_in_the_run_folder_stays_as_its_user_wrote_it(mnorm):
    Path("run").mkdir()
    Path("run/config.yaml").write_text(mine := mnorm("fit", FEW_SHOT, "--print_config") + "# my comment\n")
    mnorm("fit --config run/config.yaml --run_dir run")
    assert Path("run/config.yaml").read_text() == mine
