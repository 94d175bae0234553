"""From a table of patches to a report over patients, and a trained model at a site whose files differ."""

import csv
import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import mnorm as library
from tests.command import SITES, results
from tests.data_modules import trees
from tests.data_modules.test_copies import photo

TINY = "--model.pretrained null --model.backbone conv4 --model.filters 4 --model.norm cbn --trainer.max_steps 2"
CLASSES = f"--config folder_classes.yaml {TINY} --model.probe_images null --data.batch_size 4"
BEST = "--ckpt_path run/checkpoints/best.ckpt"


def write_table(name, header, rows):
    for row in rows:
        trees.save(Path(row.split(",")[0]), row.split(",")[0])
    Path(name).write_text("\n".join([header, *rows]))


def rows_of(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_hospitals_and_patients_reach_the_report_without_a_flag(mnorm):
    cells = product("ab", range(1, 6), "xy", range(2))
    write_table("t.csv", "path,hospital,patient,label", [f"{h}{p}{c}{n}.png,{h},{p},{c}" for h, p, c, n in cells])
    for norm in ("frozen", "metanorm_site"):
        printed = mnorm("fit", SITES, f"--data.root t.csv --data.target all --model.norm {norm} --run_dir out/{norm}")
    assert "interval over the target's patients" in printed
    result = results("out/frozen/target=b")
    assert result["protocol"]["images"]["train"] + result["protocol"]["images"]["val"] == 20
    assert (result["by_group"]["unit"], result["by_group"]["n"]) == ("patient", 5)

    report = mnorm("report out --baseline frozen --output table.csv --output page.html")
    table = report.split("\n\n")[1].splitlines()
    assert table[0].split() == ["Method", "Site", "images", "a", "b", "Mean", "Worst"]
    assert [line.split()[:2] for line in table[2:]] == [*map(list, product(["frozen", "metanorm_site"], "04"))]
    assert "interval over the 5 patients" in report

    def by_patient(norm):
        scores = rows_of(f"out/{norm}/target=b/scores.csv")
        return np.array([np.mean([int(r["correct"]) for r in scores if r["group"] == f"b/{p}"]) for p in range(1, 6)])

    (row,) = [
        r for r in rows_of("table.csv") if (r["norm"], r["column"], r["site_images"]) == ("metanorm_site", "b", "4")
    ]
    differences = by_patient("metanorm_site") - by_patient("frozen")
    assert float(row["score_difference"]) == pytest.approx(differences.mean(), abs=1e-6)
    assert float(row["difference_ci95"]) == pytest.approx(stats.t.ppf(0.975, 4) * stats.sem(differences), abs=1e-6)
    assert float(row["ci95"]) >= 0.5 * min(stats.t.ppf(0.975, 4) * stats.sem(by_patient("metanorm_site")), 1)


def test_a_site_that_is_too_small_is_refused_before_any_other_is_trained(mnorm):
    trees.tree(Path("labs"), "ab", classes=2, images=5)
    trees.tree(Path("labs"), "c", classes=2, images=2)
    assert "data.site_images" in mnorm.refused("fit", SITES, "--data.root labs --data.target all --run_dir out")
    assert not Path("out").exists()


def test_a_new_sites_files_are_read_on_their_own_terms(mnorm):
    def rows(site, labels):
        return [f"{site}/{label}/{n}.png,{label},{site},{site}{n}" for label in labels for n in range(4)]

    write_table("old.csv", "path,finding,site,who", rows("a", "xy"))
    mnorm("fit", CLASSES, "--data.image_size 16 --data.root old.csv --run_dir run", "--data.columns.label finding")
    write_table("same.csv", "path,finding,site,who", rows("new", "xy"))
    write_table("plain.csv", "path,label,site,who", rows("new", "xy"))
    write_table("other.csv", "path,result,site,who", rows("new", "xy"))
    write_table("more.csv", "path,label,site,who", rows("new", "z"))
    for data in ("same.csv", "plain.csv", "other.csv --data.columns.label result", "new --data.ignore [z]"):
        printed = mnorm("test", BEST, "--data.target new --data.root", data)
        assert "n = 8 images" in printed
        assert "trained on ," not in printed
    assert "over 4 groups" in mnorm("test", BEST, "--data.target new --data.root same.csv --data.columns.group who")


def save_photos(folder, numbers, suffix, **options):
    for number in numbers:
        (path := Path(folder, "xy"[number % 2], f"{number}.{suffix}")).parent.mkdir(parents=True, exist_ok=True)
        photo(number).save(path, **options)


def test_resaved_training_images_are_known_to_every_command_and_descendant(mnorm):
    save_photos("home", range(12), "png")
    save_photos("again/lab", range(12), "jpg", quality=80)
    save_photos("fresh/lab", range(20, 32), "jpg", quality=80)
    fit = f"fit {CLASSES} --data.image_size 32"
    mnorm(fit, "--data.root home --run_dir run")
    shutil.rmtree("home")
    assert "trained on" in mnorm.refused("test", BEST, "--data.root again --data.target lab")
    assert "n = 12 images" in mnorm("test", BEST, "--data.root fresh --data.target lab")
    with pytest.raises(library.ConfigError, match="learned from 10 of"):  # the other two were its test
        library.adapt("run/checkpoints/best.ckpt", "fresh/lab", labelled="again/lab")

    warm = "--model.pretrained run/checkpoints/best.ckpt"
    assert "may have seen" in mnorm.refused(fit, warm, "--data.root again")
    assert "head (2 classes) is kept" in mnorm(fit, warm, "--data.root fresh --run_dir child")
    assert "trained on" in mnorm.refused(
        "test --ckpt_path child/checkpoints/best.ckpt --data.root again --data.target lab"
    )
