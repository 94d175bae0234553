"""Norms as a user would write them, with nothing but the documented methods."""

import random

import torch

from mnorm.norms import Moments, Norm, Role, batch_moments, instance_moments


class SupportMeanNorm(Norm):
    needs_support = True

    def moments(self, activations, context):
        support = context.support if context.role is Role.QUERY else context.keep(batch_moments(activations))
        return Moments(support.mean, instance_moments(activations).var)


class Penalized(Norm):
    """Adds a KL term of 1 + 2 in every pass. Its variance only broadcasts to four dimensions."""

    def is_channelwise(self):
        return True

    def moments(self, activations, context):
        if context.with_kl:
            context.add_kl(activations.new_tensor(1.0))
            context.add_kl(activations.new_tensor(2.0))
        return Moments(instance_moments(activations).mean, activations.new_ones(()))


class Branched(Norm):
    """Needs domains, but its constructor does not take their number."""

    needs_domains = True

    def moments(self, activations, context):
        return self.stored_moments()


class Noisy(Norm):
    def __init__(self, batch_norm, strength=0.1):
        super().__init__(batch_norm)
        self.strength = strength

    def moments(self, activations, context):
        mean, var = instance_moments(activations)
        return Moments(mean + self.training * self.strength * random.random() * torch.randn_like(mean), var)
