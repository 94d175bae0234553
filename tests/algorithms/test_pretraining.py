"""Pretraining as a classifier of all training classes, and the few-shot runs that start from it."""

import pytest
import torch
from torch.nn.functional import cosine_similarity, cross_entropy
from torch.testing import assert_close

from data_modules import GeneratedFewShot, MetaDataset, Omniglot
from data_modules.sampling.loading import BatchSlice
from mnorm.algorithms import Pretraining
from tests.algorithms.tasks import episode, spec_for
from tests.command import FEW_SHOT, FEW_SHOT_DOMAINS, checkpoint, results

STAGE = "--config pretraining.yaml --data.batch_size 2"
START = "--model.pretrained first/checkpoints/best.ckpt --model.backbone conv4"


def test_the_loss_is_that_of_a_cosine_classifier_of_every_image():
    model = Pretraining(spec_for("protonet") | {"classes": list("abcdefg")}, filters=4).double().eval()
    batch = [episode()._replace(classes=torch.tensor(own)) for own in ([6, 0, 3], [1, 6, 2])]
    terms = [
        cross_entropy(10 * cosine_similarity(model.network(image[None]), model.head.weight), own.classes[label])
        for own in batch
        for images, labels in (own[:2], own[2:4])
        for image, label in zip(images, labels, strict=True)
    ]
    assert_close(model.losses(batch).cross_entropy, torch.stack(terms).mean())


def assert_one_number_for_each_class(data, episodes):
    """An image that comes again has the same number, and the numbers fill the head."""
    data.setup("fit")
    numbers = {}
    for own in data.training_batches()(BatchSlice(0, range(episodes))):
        assert len(own.classes.unique()) == own.ways
        for image, number in zip(own.query_images, own.classes[own.query_labels].tolist(), strict=True):
            assert numbers.setdefault(image.numpy().tobytes(), number) == number
    outputs = Pretraining(data.spec, filters=2).head.out_features
    assert outputs // 2 < len(set(numbers.values())) <= max(numbers.values()) + 1 <= outputs
    return outputs


def test_a_class_keeps_its_number_from_episode_to_episode():
    data = GeneratedFewShot(classes=20, images_per_class=4, image_size=16, ways=3, queries=2)
    assert assert_one_number_for_each_class(data, episodes=40) == len(data.class_names("train"))


@pytest.mark.slow
def test_each_quarter_turn_of_a_character_is_a_class(real_data):
    data = Omniglot(root=str(real_data), train_ways=60, queries=1)
    assert assert_one_number_for_each_class(data, episodes=100) == 4 * len(data.class_names("train"))


@pytest.mark.slow
def test_meta_datasets_classes_are_numbered_over_its_sources(meta_dataset_root):
    data = MetaDataset(root=str(meta_dataset_root), image_size=16, train_sources=["aircraft", "dtd"])
    sampler, names = data.sampler("train"), data.spec["classes"]
    sources = [
        {names[number].partition("/")[0] for number in own.classes}
        for own in sampler.training_batch(BatchSlice(0, range(12)))
    ]
    assert {frozenset(own) for own in sources} == {frozenset(["aircraft"]), frozenset(["dtd"])}


@pytest.mark.parametrize("algorithm", ["protonet", "maml", "versa"])
def test_any_algorithm_starts_from_the_first_stage(mnorm, algorithm):
    flags = f"{FEW_SHOT} --algorithm {algorithm}" if algorithm != "protonet" else FEW_SHOT
    assert mnorm("fit", FEW_SHOT, STAGE, "--run_dir first").endswith(f"{START}\n")
    mnorm("fit", flags, START, "--model.norm metanorm_gated --model.lr 0 --trainer.max_steps 1 --run_dir second")
    first, second = (checkpoint(run, "best")["state_dict"] for run in ("first", "second"))
    shared = [key for key in first if key.startswith("network.")]
    assert_close({key: second[key] for key in shared[:2]}, {key: first[key] for key in shared[:2]}, rtol=0, atol=0)
    assert results("second")["initial_val_accuracy"] is not None


@pytest.mark.slow
def test_only_weights_from_the_same_training_classes_count_as_not_having_seen_imagenets(mnorm, monkeypatch):
    monkeypatch.setattr("data_modules.datasets.generated.GeneratedDataSet.tests_on_imagenet", True)
    mnorm("fit", FEW_SHOT, STAGE, "--run_dir first")
    torch.save(checkpoint("first", "best")["state_dict"], "unknown.pth")
    runs = {"second": START, "third": START.replace("first", "second")}
    runs |= {
        "unknown": "--model.pretrained unknown.pth --model.backbone conv4",
        "after": START.replace("first", "unknown"),
    }
    for run, start in runs.items():
        mnorm("fit", FEW_SHOT, start, "--trainer.max_steps 1 --run_dir", run)
    saw = [results(run)["protocol"]["pretraining_saw_test_classes"] for run in runs]
    assert saw == [False, False, True, True]
    assert "may have seen" not in mnorm("test --ckpt_path second/checkpoints/best.ckpt")


@pytest.mark.parametrize(
    ("flags", "change"),
    [
        (FEW_SHOT, "--data.split_seed 1"),
        (FEW_SHOT, "--data.split_seed 1 --data.images_per_class 5"),
        (FEW_SHOT_DOMAINS, "--data.target ink"),
    ],
    ids=["classes", "other_images", "target"],
)
def test_a_first_stage_on_another_split_is_refused(mnorm, flags, change):
    mnorm("fit", flags, STAGE, "--run_dir first")
    assert "under another split" in mnorm.refused("fit", flags, START, change)


def test_a_norm_that_needs_tasks_is_sent_to_the_second_stage(mnorm):
    assert "Pretrain with --model.norm cbn" in mnorm.refused("fit", FEW_SHOT, STAGE, "--model.norm metabn")
