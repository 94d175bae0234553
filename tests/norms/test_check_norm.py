"""`check_norm` passes correct norms of a user's, and each of its rules catches a norm that is broken on purpose."""

import random
import re

import numpy as np
import pytest
import torch
from torch import nn

from mnorm import ConfigError
from mnorm.norms import NORMS, Moments, Norm, Role, batch_moments, instance_moments, layer_moments
from mnorm.testing import RULES, check_norm
from tests.norms.plugins import Branched, Noisy, SupportMeanNorm


class Instance(Norm):
    def moments(self, activations, context):
        return instance_moments(activations)


class Detached(Norm):
    def moments(self, activations, context):
        return instance_moments(activations).detach()


class UnusedParameter(Instance):
    def __init__(self, batch_norm):
        super().__init__(batch_norm)
        self.gain = nn.Parameter(torch.ones(()))


class SecretlyTransductive(Norm):
    def moments(self, activations, context):
        return batch_moments(activations)


class ClaimsToBeTransductive(Instance):
    transductive = True


class ClaimsToNeedSupport(Instance):
    needs_support = True


class TransductiveWithoutSupport(SupportMeanNorm):
    needs_support = False


class FailsWithoutSupport(Norm):
    def moments(self, activations, context):
        return context.keep(batch_moments(activations)) if context.role is Role.SUPPORT else context.support


class TracksAtTest(Norm):
    def moments(self, activations, context):
        self.track(activations)
        return instance_moments(activations)


class KeepsMomentsInAnAttribute(Norm):
    needs_support = True

    def moments(self, activations, context):
        if context.role is Role.SUPPORT:
            self.kept = batch_moments(activations).detach()
        return self.kept


class QueuesMoments(Norm):
    """Correct for as long as every support call is followed by one query call."""

    needs_support = True
    queue = ()

    def moments(self, activations, context):
        if context.role is Role.SUPPORT:
            self.queue = (*(self.queue if activations.requires_grad else ()), batch_moments(activations))
            return self.queue[-1]
        first, *self.queue = self.queue
        return first


class Unbiased(Norm):
    def moments(self, activations, context):
        centred = activations - activations.mean((2, 3), keepdim=True)
        var = centred.square().sum((2, 3), keepdim=True) / (activations[0, 0].numel() - 1)
        return Moments(activations - centred, var)


class UnregisteredTensor(Norm):
    def __init__(self, batch_norm):
        super().__init__(batch_norm)
        self.offset = torch.rand(())

    def moments(self, activations, context):
        mean, var = instance_moments(activations)
        return Moments(mean + self.offset, var)


class MixesChannels(Norm):
    def is_channelwise(self):
        return True

    def moments(self, activations, context):
        return layer_moments(activations)


class ChannelwiseButTracks(NORMS["cbn"]):
    def is_channelwise(self):
        return True


class ChannelwiseWithOwnWeights(NORMS["metabn"]):
    def __init__(self, batch_norm):
        super().__init__(batch_norm)
        self.offset = nn.Parameter(torch.zeros(1, self.num_features, 1, 1))

    def moments(self, activations, context):
        mean, var = super().moments(activations, context)
        return Moments(mean + self.offset, var)


BROKEN = [
    (Detached, "gradients", "finite differences give"),
    (UnusedParameter, "gradients", "gain gets no gradient"),
    (SecretlyTransductive, "transductive", "Set `transductive = True`"),
    (ClaimsToBeTransductive, "transductive", "Remove `transductive = True`"),
    (ClaimsToNeedSupport, "needs_support", "Remove `needs_support = True`"),
    (TransductiveWithoutSupport, "needs_support", "Set `needs_support = True`"),
    (FailsWithoutSupport, "needs_support", "fails without a support set"),
    (TracksAtTest, "evaluation_leaves_no_trace", "changed bn1.running_mean"),
    (KeepsMomentsInAnAttribute, "evaluation_leaves_no_trace", "context.keep()"),
    (QueuesMoments, "exceptions_leave_no_trace", "after a call that raised"),
    (Unbiased, "finite", "Use biased variances"),
    (UnregisteredTensor, "state_dict", "register_buffer"),
    (MixesChannels, "channelwise", "mixes channels"),
    (ChannelwiseButTracks, "channelwise", "changes running_mean"),
    (ChannelwiseWithOwnWeights, "channelwise", "fails on more channels"),
]


@pytest.mark.parametrize(("norm", "rule", "phrase"), BROKEN)
def test_a_broken_norm_is_told_its_rule_and_the_fix(norm, rule, phrase):
    with pytest.raises(AssertionError, match=f"- {rule}: .*{re.escape(phrase)}"):
        check_norm(norm, skip_rules=RULES.keys() - {rule})


def test_every_rule_has_a_broken_norm():
    assert {rule for _, rule, _ in BROKEN} == RULES.keys()


def test_all_broken_rules_are_named_at_once_and_no_others():
    class Twice(Detached, ClaimsToBeTransductive):
        pass

    with pytest.raises(AssertionError, match="Twice breaks 2 of the 8 rules") as caught:
        check_norm(Twice)
    assert re.findall(r"^- (\w+):", str(caught.value), re.MULTILINE) == ["gradients", "transductive"]


@pytest.mark.parametrize(("norm", "options"), [(SupportMeanNorm, {}), (Branched, {}), (Noisy, {"strength": 0.2})])
def test_a_correct_norm_passes_and_no_random_state_changes(norm, options):
    def states():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    before = states()
    with torch.no_grad():
        check_norm(norm, **options)
    assert states() == before


def test_a_norm_that_cannot_run_and_wrong_arguments():
    with pytest.raises(AssertionError, match="Norm cannot run .*NotImplementedError"):
        check_norm(Norm)
    with pytest.raises(ConfigError, match="has no option 'groups'"):
        check_norm(Instance, groups=2)
    with pytest.raises(ConfigError, match="Choose one of: gradients"):
        check_norm(Instance, skip_rules=["gradient"])
