"""Whether training in bfloat16 loses accuracy, on validation data: python -m benchmarks.precision --data DATA

Each algorithm is trained in both precisions, with the same seeds. `trainer.precision: auto` follows the outcome.
"""

import argparse
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from sys import stderr
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_any_only, tree_map_only

import mnorm
from mnorm.analysis.intervals import student_interval
from mnorm.runs.precision import BFLOAT16, has_bfloat16
from mnorm.runs.process import tune_allocator

WORK = {
    "domain_generalization": "pacs_metanorm_short.yaml --data.image_size 64 --trainer.max_steps 100",
    "site_adaptation": "folder_sites.yaml --data.target sketch --data.image_size 56 --trainer.max_steps 60",
    "protonet": "miniimagenet_protonet_short.yaml --data.shots 5 --data.val_episodes 200 --trainer.max_steps 300",
}
SEEDS = (0, 1, 2)
PRODUCTS = ("convolution", "mm", "attention")  # parts of the names of the operations that bfloat16 units compute


class EmulatedUnits(TorchDispatchMode):
    """Computes as those units do, at float32's speed: bfloat16 inputs, sums in float32, and a rounded result."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.overloadpacket.__name__
        is_product = any(part in name for part in PRODUCTS) and not name.endswith("_")
        if not is_product or not tree_any_only(Tensor, lambda tensor: tensor.dtype == torch.bfloat16, args):
            return function(*args, **kwargs or {})
        output = function(*tree_map_only(Tensor, Tensor.float, args), **kwargs or {})
        if name == "_scaled_dot_product_flash_attention_for_cpu":  # its second output is float32 in any case
            return output[0].bfloat16(), output[1]
        return tree_map_only(Tensor, Tensor.bfloat16, output)


def validation_score(algorithm: str, precision: str, seed: int, data: Path, runs: Path) -> float:
    preset, *flags = WORK[algorithm].split()
    root = next(data.rglob("art_painting")).parent if preset == "folder_sites.yaml" else data
    trainer = {"precision": precision, "float32_scores": True, "val_check_interval": 10**6, "accelerator": "cpu"}
    is_emulated = precision == BFLOAT16 and not has_bfloat16(torch.device("cpu"))
    with EmulatedUnits() if is_emulated else nullcontext(), redirect_stdout(stderr):
        result = mnorm.fit(
            preset,
            run_dir=runs / f"{algorithm}_{precision}_{seed}",
            test=False,
            flags=flags,
            seed_everything=seed,
            data={"root": root},
            trainer=trainer,
        )
    return 100 * result.score


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.precision", description=__doc__)
    parser.add_argument("--data", type=Path, default="data", help="A folder above miniImageNet and PACS, unpacked.")
    parser.add_argument("--runs", type=Path, default="lightning_logs/precision", help="Keeps the runs, to resume.")
    options = parser.parse_args()
    tune_allocator()
    print("| Algorithm | float32, by seed | bfloat16, by seed | Mean difference, ± its 95% interval |")
    print("| --- " * 4 + "|")
    for algorithm in WORK:
        plain, mixed = (
            [validation_score(algorithm, precision, seed, options.data, options.runs) for seed in SEEDS]
            for precision in ("32-true", BFLOAT16)
        )
        difference = student_interval([ours - theirs for ours, theirs in zip(mixed, plain, strict=True)])
        by_seed = [", ".join(f"{score:.1f}" for score in scores) for scores in (plain, mixed)]
        print(f"| `{algorithm}` | {' | '.join(by_seed)} | {difference.mean:+.1f} ± {difference.ci95:.1f} |", flush=True)


if __name__ == "__main__":
    main()
