"""Every pairing of norm and algorithm learns generated glyphs through the real command, or is refused."""

from statistics import fmean

import pytest
import torch

from mnorm.norms import NORMS
from tests.algorithms.tasks import ALGORITHMS, is_refused
from tests.command import checkpoint, curve

CHANCE = 1 / 3
# With one source, validation has unseen classes in the training domain.
EPISODES = (
    "--config generated_fewshot_domains.yaml --data.target chalk --data.sources [neon] --data.classes 60 "
    "--data.ways 3 --data.shots 2 --data.queries 4 --data.train_queries 3 --data.val_episodes 50"
)
SMALL = "--model.backbone conv4 --model.filters 16 --data.image_size 16"
RECIPES = {
    "protonet": f"{EPISODES} {SMALL} --trainer.max_steps 150",
    "maml": f"{EPISODES} {SMALL} --trainer.max_steps 300 --model.first_order false --model.inner_lr 0.1 "
    "--model.inner_steps 2 --model.test_inner_steps 2",
    "versa": f"{EPISODES} {SMALL} --trainer.max_steps 400 --model.lr 2e-3",
    "cnaps": f"{EPISODES} --data.image_size 64 --trainer.max_steps 60 --model.lr 5e-4",
    "domain_generalization": f"--config generated_domains.yaml {SMALL} --data.classes 3 --data.batch_size 12 "
    "--trainer.max_steps 150",
    "site_adaptation": f"--config generated_domains.yaml --dataset generated_sites {SMALL} --data.classes 3 "
    "--data.batch_size 24 --data.made_sites 0 --data.site_images 16 --trainer.max_steps 150",
}
WITH_RUNNING_MOMENTS = ("cbn", "adabn", "brn", "sn", "ibn_a", "ibn_b", "mixstyle", "dsu", "instcal", "iabn")


@pytest.fixture(autouse=True)
def _one_thread():
    """Rounding depends on the number of threads, and runs this short amplify it."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.mark.slow
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_pairing(mnorm, algorithm, norm):
    command = f"fit {RECIPES[algorithm]} --algorithm {algorithm} --model.norm {norm} --run_dir run"
    if is_refused(algorithm, norm):
        assert f"The norm {norm}" in mnorm.refused(command)
        return
    if algorithm == "versa" and norm != "metanorm_direct":  # the paper's form needs no rate of its own
        command += " --model.hypernet_lr 1e-4"
    if norm.startswith("metanorm"):
        command += " --model.norm_options.hidden 16"
    if (algorithm, norm) == ("maml", "metanorm_direct"):
        # It starts unnormalized, so from a random head the loss can stay at chance.
        command += " --model.equal_head true"
    if norm.startswith("ibn") and algorithm != "cnaps":
        command += " --model.backbone test_resnet --data.image_size 32"
    if algorithm == "maml" and norm in WITH_RUNNING_MOMENTS:
        # These learn their training tasks, and then fail at test with the running moments, as published.
        assert_learns(mnorm, command, margin=None)
    elif algorithm == "cnaps":
        if norm in ("ln", "gn"):
            pytest.xfail("It does not learn in 60 tasks: the frozen weights were trained with batch norm.")
        assert_learns(mnorm, command, margin=0)  # the whole interval is above chance
    else:
        assert_learns(mnorm, command)


def test_gated_metanorm_learns_and_trains_its_gates(mnorm):
    command = f"fit {RECIPES['domain_generalization']} --model.norm metanorm_gated --run_dir run"
    assert_learns(mnorm, f"{command} --model.norm_options.hidden 8 --trainer.max_steps 80")
    gates = [value for key, value in checkpoint("run")["state_dict"].items() if key.endswith("gate")]
    assert [float(gate.abs().mean()) > 1e-3 for gate in gates] == [True] * 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "scope"), [("protonet", "support"), ("protonet", "example"), ("maml", "support")]
)
def test_few_shot_learning_from_several_domains(mnorm, algorithm, scope):
    command = f"fit {RECIPES[algorithm]} --algorithm {algorithm} --run_dir run"
    command += " --data.sources [neon,chalk] --data.target ink"
    assert_learns(mnorm, f"{command} --model.norm_options.scope {scope} --model.norm_options.hidden 16")


@pytest.mark.slow
def test_maml_in_the_example_scope_learns_with_the_recipe_that_the_docs_give(mnorm):
    """From scratch it is fragile: with the recipe of the other pairings, most seeds barely learn."""
    command = f"fit {RECIPES['maml']} --algorithm maml --run_dir run --data.sources [neon,chalk] --data.target ink"
    command += " --model.norm_options.scope example --model.norm_options.hidden 16"
    command += " --model.equal_head true --model.lr 1e-2 --model.inner_steps 1 --model.test_inner_steps 1"
    assert_learns(mnorm, command)


def assert_learns(mnorm, command, margin=0.05):
    logging = "--trainer.val_check_interval 1000 --trainer.log_every_n_steps 1 --trainer.limit_test_batches 1"
    mnorm(command, logging, "--trainer.gradient_clip_val 5")
    # Random features beat chance too, so the loss has to fall as well.
    losses = [loss for _, loss in curve("run", "train/cross_entropy")]
    assert fmean(losses[-len(losses) // 4 :]) < 0.9 * fmean(losses[:10])
    if margin is not None:
        assert curve("run", "val/accuracy_low")[-1][1] > CHANCE + margin
