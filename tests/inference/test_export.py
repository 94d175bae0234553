import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image, ImageOps

import mnorm as library
from mnorm.inference.exporting import check_export_path
from tests.algorithms.tasks import is_episodic, pairings
from tests.command import DOMAINS, FEW_SHOT
from tests.data_modules import trees

BEST = "run/checkpoints/best.ckpt"
# Every norm in both kinds of call, and every algorithm with the norms that hand it the most state.
EXPORTED = [
    (algorithm, norm)
    for algorithm, norm in pairings()
    if (algorithm in ("protonet", "domain_generalization") or norm in ("metanorm", "tasknorm_i")) and norm != "tbn"
]
WITHOUT_MNORM = """
import sys
sys.modules["mnorm"] = sys.modules["data_modules"] = None  # importing either is now an error
import torch
print(torch.export.load("model.pt2").module()(torch.load("images.pt")).max().item())
"""


def resized(files, size, channels, resample):
    images = [Image.open(file).convert("RGB" if channels == 3 else "L") for file in files]
    pixels = np.stack([image.resize((size, size), Image.Resampling[resample.upper()]) for image in images])
    return pixels.reshape(-1, size, size, channels).transpose(0, 3, 1, 2)


def assert_has_no_path(content):
    for folder in (sys.prefix, Path(library.__file__).parents[1], Path.cwd()):
        assert f"{folder}/".encode() not in content


def assert_onnx_matches(classifier, folder):
    classifier.export("model.onnx")
    assert_has_no_path(Path("model.onnx").read_bytes())
    session, rows = onnxruntime.InferenceSession("model.onnx"), classifier.predict(folder)
    about = json.loads(session.get_modelmeta().custom_metadata_map["mnorm"])
    assert about["classes"] == classifier.classes
    images = resized([row.path for row in rows], **about["preprocessing"])
    for count in (1, len(rows)):
        (probabilities,) = session.run(["probabilities"], {"images": images[:count]})
        assert probabilities.max(1) == pytest.approx([row.probability for row in rows[:count]], abs=2e-4)
    return images, rows


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "norm"), EXPORTED)
def test_onnxruntime_gives_the_predictions(mnorm, resnet_weights, algorithm, norm):
    flags = [FEW_SHOT if is_episodic(algorithm) else DOMAINS, f"--algorithm {algorithm} --model.norm {norm}"]
    if algorithm == "cnaps" or norm.startswith("ibn"):
        flags += ["--data.image_size 32 --model.lr 1e-5 --model.backbone resnet18 --model.pretrained", resnet_weights]
    has_site = algorithm == "site_adaptation"
    mnorm("fit", *flags, "--dataset generated_sites --data.site_images 4" * has_site, "--run_dir run")
    folder = trees.tree(Path("support"), classes=3, images=2)
    support, site = folder if is_episodic(algorithm) else None, folder if has_site else None
    assert_onnx_matches(library.Classifier(BEST, support, site=site), folder)


@pytest.mark.slow
def test_omniglots_inversion_is_inside_and_the_program_runs_without_mnorm(mnorm, real_data):
    small = "--trainer.max_steps 1 --data.train_ways 5 --data.val_episodes 1 --data.test_episodes 1 --model.norm metabn"
    mnorm("fit --config omniglot_protonet.yaml --run_dir run --data.root", real_data, small)
    folder = trees.tree(Path("support"), classes=3, images=2)
    classifier = library.Classifier(BEST, folder)
    images, rows = assert_onnx_matches(classifier, folder)

    model = library.algorithms.ProtoNet.load_from_checkpoint(BEST).eval()
    inverted = [ImageOps.invert(Image.fromarray(image[0])) for image in images]
    inverted = torch.from_numpy(np.stack(inverted))[:, None]
    logits = model.classify(inverted, model.adapt(inverted, torch.arange(6) // 2, 3)).logits
    assert logits.softmax(1).amax(1).tolist() == pytest.approx([row.probability for row in rows], abs=1e-4)

    for _ in range(2):  # its own file may be replaced
        mnorm(f"export --ckpt_path {BEST} --support support --output model.pt2")
    check_export_path(Path("model.onnx"))
    torch.save(torch.from_numpy(images[:1].copy()), "images.pt")
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_MNORM], text=True)
    assert float(printed) == pytest.approx(rows[0].probability, abs=1e-4)


@pytest.mark.slow
def test_a_program_names_no_path_of_this_machine_and_the_copy_for_the_cpu_is_the_same_model(mnorm):
    mnorm.trained(FEW_SHOT)
    classifier = library.Classifier(BEST, trees.tree(Path("support"), classes=3, images=2))
    classifier.export("model.pt2")
    with zipfile.ZipFile("model.pt2") as archive:
        assert_has_no_path(b"".join(map(archive.read, archive.namelist())))
    images = torch.randint(256, (2, 3, 16, 16), dtype=torch.uint8)
    exported = torch.export.load("model.pt2").module()(images)
    torch.testing.assert_close(classifier._module.copy_on_cpu()(images), exported)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_program_that_was_made_on_a_gpu_runs_on_the_cpu(mnorm):
    mnorm.trained(FEW_SHOT)
    classifier = library.Classifier(BEST, trees.tree(Path("support"), classes=3, images=2), "cuda")
    classifier.export("model.pt2")
    rows = classifier.predict("support")
    images = torch.from_numpy(resized([row.path for row in rows], 16, 3, "bicubic").copy())
    best = torch.export.load("model.pt2").module()(images).amax(1)
    assert best.tolist() == pytest.approx([row.probability for row in rows], abs=1e-2)


def test_a_wrong_suffix_and_another_file_are_refused_first(mnorm):
    Path("mine.pt2").write_text("mine")
    assert "mine.pt2" in mnorm.refused("export --ckpt_path absent.ckpt --output mine.pt2")
    assert ".onnx" in mnorm.refused("export --ckpt_path absent.ckpt --output model.pth")


@pytest.mark.parametrize("package", ["onnx", "onnxruntime", "onnxscript"])
def test_a_missing_onnx_package_is_named_before_the_checkpoint_is_read(mnorm, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    message = mnorm.refused("export --ckpt_path absent.ckpt --output model.onnx")
    assert "pip install onnx onnxruntime onnxscript" in message
    check_export_path(Path("model.pt2"))
