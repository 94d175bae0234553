"""A new norm, checked and then compared with two baselines on the same episodes of synthetic glyphs.

    python new_norm.py                              # about two minutes on 2 cores
    python new_norm.py --seed_everything '[0,1,2]'  # any flag of `mnorm sweep`

The class works from the command too: mnorm fit --config generated_fewshot.yaml --model.norm new_norm.MixNorm
"""

import sys

import torch
from torch import Tensor, nn

import mnorm
from mnorm.norms import Context, Moments, Norm, Role, batch_moments, instance_moments
from mnorm.testing import check_norm


class MixNorm(Norm):
    """Each channel learns its own mixture of the support set's moments and each image's own."""

    needs_support = True

    def __init__(self, batch_norm: nn.BatchNorm2d, start: float = 2.0) -> None:
        super().__init__(batch_norm)
        self.logit = nn.Parameter(torch.full((1, self.num_features, 1, 1), start))

    def moments(self, activations: Tensor, context: Context) -> Moments:
        """(B, C, H, W) -> a mean and a variance of shape (B, C, 1, 1)."""
        support = context.support if context.role is Role.QUERY else context.keep(batch_moments(activations))
        instance, share = instance_moments(activations), self.logit.sigmoid()
        return Moments(
            share * support.mean + (1 - share) * instance.mean, share * support.var + (1 - share) * instance.var
        )


if __name__ == "__main__":
    check_norm(MixNorm)
    results = mnorm.sweep(
        "generated_fewshot.yaml",
        grid={"seed_everything": [0], "model.norm": [MixNorm, "metabn", "tasknorm_i"]},
        trainer={"max_steps": 200},
        sweep_dir="lightning_logs/new_norm",
        flags=sys.argv[1:],
    )
    mnorm.report(results, baseline="metabn")
