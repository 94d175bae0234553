"""Several ranks, in real processes on gloo, against one. In float64, where Adam cannot amplify rounding."""

from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from pytorch_lightning.accelerators import MPSAccelerator
from pytorch_lightning.utilities import rank_zero_only

from tests.command import DOMAINS, FEW_SHOT, FEW_SHOT_DOMAINS, SITES, checkpoint, curve, first_gradients, results
from tests.runs.faults import fault
from tests.runs.processes import Process, free_port, run_process

EXACT = "--trainer.accelerator cpu --trainer.precision 64-true --model.kl_weight 1 --trainer.log_every_n_steps 1"
EPISODES = f"fit {FEW_SHOT} {EXACT} --data.batch_size 4"
slow = pytest.mark.slow
GLYPHS = "--dataset generated_sites --data.target ink --data.classes 3 --data.images_per_class 7"


def assert_close_runs(run, other):
    states = [checkpoint(folder)["state_dict"] for folder in (run, other)]
    torch.testing.assert_close(*states, rtol=1e-5, atol=1e-6)
    for key in ("accuracy", "ci95", "n", "checkpoint", "transductive"):
        assert results(run)[key] == results(other)[key]
    assert dict(curve(run, "train/loss")) == pytest.approx(dict(curve(other, "train/loss")), rel=1e-5)


@pytest.mark.parametrize(
    "command",
    [
        pytest.param(
            f"{EPISODES} --algorithm maml --model.first_order false --model.test_inner_steps 1", marks=slow, id="maml"
        ),
        pytest.param(
            f"{EPISODES} --model.norm tasknorm_i --trainer.accumulate_grad_batches 2", marks=slow, id="protonet"
        ),
        pytest.param(
            f"{EPISODES} --algorithm versa --model.backbone conv4_versa --model.norm tbn", marks=slow, id="versa"
        ),
        pytest.param(
            f"{EPISODES} --algorithm cnaps --model.pretrained null --data.image_size 32", marks=slow, id="cnaps"
        ),
        pytest.param(f"fit {FEW_SHOT_DOMAINS} {EXACT} --data.batch_size 2", marks=slow, id="few-shot domains"),
        pytest.param(f"fit {DOMAINS} {EXACT} --model.norm dson", marks=slow, id="dson"),
    ],
)
def test_two_ranks_give_the_weights_of_one(mnorm, command):
    mnorm(command, "--run_dir one")
    output = run_process(command, "--trainer.devices 2")
    (two,) = Path("lightning_logs").glob("*/*")
    assert output.count("Test accuracy") == 1
    assert (results(two)["hardware"]["devices"], results(two)["ranks"]) == (2, 1)
    assert_close_runs(two, "one")


@slow
def test_two_ranks_train_on_grey_images_without_a_warning(mnorm, real_data):
    command = f"fit --config omniglot_protonet.yaml --data.root {real_data} --data.val_episodes 2"
    command += " --data.test_episodes 2 --data.batch_size 2 --trainer.max_steps 2 --trainer.accelerator cpu"
    assert "Warning" not in run_process(command, "--trainer.devices 2")


@slow
def test_two_ranks_give_the_site_model_of_one(mnorm, resnet_weights):
    command = [f"fit {SITES} {EXACT} {GLYPHS} --model.backbone resnet18 --model.pretrained", resnet_weights]
    mnorm(*command, "--run_dir one")
    run_process(*command, "--run_dir two --trainer.devices 2")
    assert_close_runs("two", "one")
    assert results("two")["ranks"] == 1
    assert results("two")["confidence"]["temperature"] == pytest.approx(
        results("one")["confidence"]["temperature"], 1e-3
    )


@slow
def test_the_headline_kl_is_exact_when_each_rank_holds_one_image_of_a_domain(mnorm, resnet_weights):
    command = [f"fit {DOMAINS} {EXACT} --data.batch_size 6 --data.augment true --model.norm_options.hidden 4"]
    command += ["--trainer.val_check_interval 4 --model.backbone resnet18 --model.pretrained", resnet_weights]
    mnorm(*command, "--run_dir one")
    run_process(*command, "--run_dir two --trainer.devices 2")
    assert curve("one", "train/kl")[-1][1] > 0
    assert dict(curve("two", "train/kl")) == pytest.approx(dict(curve("one", "train/kl")), rel=1e-5)
    assert_close_runs("two", "one")


@slow
@pytest.mark.parametrize(
    "command",
    [
        f"{EPISODES} --model.norm metanorm_gated",
        f"fit {DOMAINS} {EXACT} --model.norm metanorm_gated --model.norm_options.kl_target computed",
        f"fit {DOMAINS} {EXACT}",
    ],
    ids=["episodes", "gated domains", "domains"],
)
def test_two_ranks_compile_to_one_graph(mnorm, command):
    run_process(command, "--run_dir eager --trainer.devices 2")
    run_process(command, "--run_dir compiled --trainer.devices 2", fault("OneGraph"))
    assert_close_runs("compiled", "eager")


@slow
@pytest.mark.parametrize(
    ("data", "flags", "devices", "n"),
    [
        (FEW_SHOT, "", 3, 7),
        (FEW_SHOT, "--data.test_episodes 1", 2, 1),
        (FEW_SHOT, "", 2, 7),
        (DOMAINS, "--data.eval_batch_size 3", 3, 21),
    ],
    ids=["7 on 3", "1 on 2", "7 on 2", "images on 3"],
)
def test_evaluation_counts_everything_once(mnorm, data, flags, devices, n):
    mnorm("fit", data, EXACT, "--run_dir run")
    test = f"test --ckpt_path run/checkpoints/best.ckpt --trainer.accelerator cpu {flags}"
    mnorm(test, "--run_dir one")
    run_process(test, f"--run_dir many --trainer.devices {devices}")
    assert results("many")["n"] == n
    assert [results("many")[key] for key in ("accuracy", "ci95")] == [
        results("one")[key] for key in ("accuracy", "ci95")
    ]
    assert Path("many/scores.csv").read_text() == Path("one/scores.csv").read_text()


@pytest.mark.slow
def test_accumulation_splits_an_update_without_changing_it(mnorm):
    mnorm(EPISODES, "--trainer.max_steps 2 --run_dir whole")
    mnorm(EPISODES, "--trainer.max_steps 2 --run_dir split --trainer.accumulate_grad_batches 4")
    assert_close_runs("split", "whole")


@slow
@pytest.mark.parametrize("during", ["train", "val"])
def test_a_signal_to_the_second_rank_and_a_resume_on_other_devices(mnorm, during):
    mnorm(EPISODES, "--run_dir one")
    run_process(
        EPISODES,
        "--run_dir run --trainer.devices 2",
        fault("Signal", step={"train": 2, "val": 4}[during], during=during, rank=1),
        status=143,
    )
    assert checkpoint("run")["global_step"] == {"train": 3, "val": 2}[during]
    run_process(EPISODES, f"--run_dir run --trainer.devices {2 if during == 'val' else 1}")
    assert_close_runs("run", "one")


@slow
def test_ranks_that_change_the_weights_are_part_of_the_experiment(mnorm):
    command = f"fit {DOMAINS} {EXACT} --model.norm mixstyle --run_dir run"
    assert "trained on 2 devices" in run_process(command, "--trainer.devices 2")
    assert results("run")["ranks"] == 2
    assert "--trainer.devices" in mnorm.refused(command, "--trainer.max_steps 5")
    mnorm("test --ckpt_path run/checkpoints/best.ckpt --run_dir tested")
    assert results("tested")["ranks"] == 2


@slow
@pytest.mark.parametrize("launcher", ["torchrun", "slurm"])
def test_two_nodes_on_loopback(mnorm, launcher):
    mnorm(EPISODES, "--run_dir one")
    port, command = free_port(), f"{EPISODES} --trainer.num_nodes 2 --run_dir two"

    def node(rank):
        if launcher == "torchrun":
            flags = f"--nnodes 2 --nproc-per-node 1 --node-rank {rank} --master-addr 127.0.0.1 --master-port {port}"
            return Process(command, launcher=f"-m torch.distributed.run {flags} --local-addr 127.0.0.1")
        slurm = {
            "NTASKS": 2,
            "NTASKS_PER_NODE": 1,
            "NNODES": 2,
            "JOB_NAME": "job",
            "JOB_ID": 1,
            "STEP_ID": 0,
            "LOCALID": 0,
        }
        env = {f"SLURM_{key}": str(value) for key, value in (slurm | {"PROCID": rank, "NODEID": rank}).items()}
        return Process(command, env=env | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)})

    with ExitStack() as stack:
        nodes = [stack.enter_context(node(rank)) for rank in (0, 1)]
        assert ["Test accuracy" in process.finish() for process in nodes] == [True, False]
    assert_close_runs("two", "one")


_JOB = {"STEP_ID": 0, "NTASKS": 1, "NNODES": 1, "JOB_NAME": "job", "JOB_ID": 1, "PROCID": 0, "LOCALID": 0, "NODEID": 0}
ONE_SLURM_TASK = {f"SLURM_{key}": str(value) for key, value in _JOB.items()} | {"MASTER_ADDR": "127.0.0.1"}


@slow
def test_a_slurm_job_of_one_task_uses_all_its_devices(mnorm):
    mnorm(EPISODES, "--run_dir one")
    run_process(EPISODES, "--trainer.devices 2 --run_dir two", env=ONE_SLURM_TASK)
    assert results("two")["hardware"]["devices"] == 2
    assert_close_runs("two", "one")


def test_a_run_on_one_device_is_no_rank_in_whichever_slurm_task(mnorm, monkeypatch):
    for name, value in (ONE_SLURM_TASK | {"SLURM_NTASKS": "2", "SLURM_PROCID": "1", "SLURM_LOCALID": "1"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(rank_zero_only, "rank", 1)  # as Lightning sets it at import
    assert "Test accuracy" in mnorm("fit", FEW_SHOT, "--run_dir run")
    assert [step for step, _ in curve("run", "val/accuracy")] == [2, 4]


def test_a_mac_trains_on_its_cpu(mnorm, monkeypatch):
    monkeypatch.setattr(MPSAccelerator, "is_available", staticmethod(lambda: True))
    assert "1 × cpu" in mnorm("fit", FEW_SHOT, "--trainer.max_steps 1")


def test_a_strategy_from_which_no_score_would_come_back_is_refused(mnorm):
    assert "trainer.strategy" in mnorm.refused(EPISODES, "--trainer.strategy ddp_spawn")


def test_a_slurm_job_with_too_few_tasks_is_refused(mnorm, monkeypatch):
    for name, value in ONE_SLURM_TASK.items():
        monkeypatch.setenv(name, value)
    assert "is 4, but 1 process(es) were started" in mnorm.refused(EPISODES, "--trainer.num_nodes 4 --run_dir run")
    assert not Path("run").exists()


@slow
def test_two_ranks_extend_another_runs_checkpoint(mnorm):
    mnorm(EPISODES, "--run_dir first")
    extend = "fit --ckpt_path first/checkpoints/best.ckpt --trainer.accelerator cpu --trainer.max_steps 6"
    mnorm(extend, "--run_dir one")
    run_process(extend, "--trainer.devices 2")
    assert_close_runs(next(Path("lightning_logs").glob("*/*")), "one")


def test_several_nodes_need_a_run_dir(mnorm):
    assert "--run_dir" in mnorm.refused(EPISODES, "--trainer.num_nodes 2")


ALGORITHMS = {
    "protonet": FEW_SHOT,
    "maml": f"{FEW_SHOT} --algorithm maml --model.first_order false --model.inner_lr 0.01 --model.test_inner_steps 1",
    "versa": f"{FEW_SHOT} --algorithm versa",
    "pretraining": f"{FEW_SHOT} --config pretraining.yaml",
    # On fewer images and filters, bfloat16 moves the gradient of torch's own batch norm by 20% or more too.
    "domains": f"{DOMAINS} --data.batch_size 48 --data.images_per_class 20 --model.filters 16",
}


@slow
@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(
    ("accelerator", "precision"),
    [("cpu", "bf16-mixed"), *(pytest.param("cuda", name, marks=pytest.mark.gpu) for name in ("32-true", "bf16-mixed"))],
)
def test_other_precisions_and_cuda_give_the_gradients_of_float32_on_a_cpu(mnorm, algorithm, accelerator, precision):
    if accelerator == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    command = f"fit {ALGORITHMS[algorithm]}"
    command += " --trainer.log_every_n_steps 1 --trainer.max_steps 1 --trainer.limit_test_batches 2"
    # VERSA's noise on CUDA is not that of a CPU.
    mnorm(command, f"--trainer.accelerator {accelerator if algorithm == 'versa' else 'cpu'} --run_dir reference")
    mnorm(command, f"--trainer.accelerator {accelerator} --trainer.precision {precision} --run_dir run")
    assert curve("run", "train/loss")[0][1] == pytest.approx(curve("reference", "train/loss")[0][1], rel=0.05)
    ours = first_gradients("run")
    for group, expected in first_gradients("reference").items():
        assert (ours[group] - expected).norm() < 0.2 * expected.norm(), group  # bfloat16 gives up to 0.1
    assert not results("run")["transductive"]
    mnorm("test --ckpt_path run/checkpoints/best.ckpt --trainer.accelerator cpu")


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_two_gpus_give_the_weights_of_one(mnorm):
    mnorm(EPISODES, "--trainer.accelerator cuda --run_dir one")
    run_process(EPISODES, "--trainer.accelerator cuda --trainer.devices 2 --run_dir two")
    assert_close_runs("two", "one")
