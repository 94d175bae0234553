"""The norm contract. Each rule takes a norm, and raises `BrokenRule` with what it found and the likely fix."""

import copy
import itertools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from mnorm.errors import first_line
from mnorm.norms import NormalizedNetwork, NormFactory, convert
from mnorm.testing.gradients import gradient_problem, keeping_buffers, keeping_stopped_moments
from mnorm.testing.networks import WIDTH, TinyResNet, converted, images, run, run_without_support, with_domains

KEEP_IN_CONTEXT = "Pass a task's moments to its queries with context.keep(), never in an attribute or a buffer."


class BrokenRule(AssertionError):
    """A norm does not meet a rule of the contract."""


class _Interruption(Exception):
    pass


def gradients(norm: NormFactory) -> None:
    """Gradients match finite differences in float64, and reach every parameter."""
    network = converted(norm).train()
    for layer in network.layers().values():
        layer.momentum = 0.0  # running statistics pass no gradient, so they must not follow the inputs here
    support, queries, weights = images(4), images(6).requires_grad_(), torch.randn(6, WIDTH * 9)

    def loss() -> Tensor:
        outputs = [run(network, support, queries)]
        if not (norm.kind.needs_support or norm.kind.needs_domains):
            outputs.append(run_without_support(network, queries))
        return torch.stack([(features * weights).mean() + kl for features, kl in outputs]).sum()

    trainable = {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}
    repeatable = keeping_buffers(network, keeping_stopped_moments(network, loss))
    if problem := gradient_problem(repeatable, {"The input": queries, **trainable}):
        raise BrokenRule(
            f"{problem}. Use every parameter, and look for detach(), .item(), no_grad or a cast to float32 in "
            "`moments`. If the norm stops gradients on purpose, use self.stop_gradient(moments), or pass "
            "skip_rules=['gradients']."
        )


def transductive(norm: NormFactory) -> None:
    """At test, a query depends on the other queries if and only if the norm declares `transductive`."""
    network, support = converted(norm), images(4)
    depends = _depends_on_other_images(lambda queries: run(network, support, queries)[0])
    if any(depends) and not norm.kind.transductive:
        raise BrokenRule(
            "At test, a query's output depends on the other queries. Set `transductive = True`, or take a query's "
            "moments only from itself, context.support and the running statistics."
        )
    if norm.kind.transductive and not all(depends):
        raise BrokenRule("No query's output depends on the other queries. Remove `transductive = True`.")


def needs_support(norm: NormFactory) -> None:
    """A norm that declares `needs_support` uses the support set. Any other also works without one."""
    network, queries = converted(norm), images(6)
    if norm.kind.needs_support:
        for training in (False, True):
            outputs = [run(copy.deepcopy(network).train(training), images(4), queries)[0] for _ in range(2)]
            if not _close(*outputs):
                return
        raise BrokenRule("The queries' outputs do not depend on the support set. Remove `needs_support = True`.")
    advice = "Set `needs_support = True`, or handle Role.PLAIN and Role.DOMAINS in `moments`."
    try:
        depends = _depends_on_other_images(lambda batch: run_without_support(network, batch)[0])
        run_without_support(copy.deepcopy(network).train(), queries)
    except Exception as error:
        raise BrokenRule(f"The norm fails without a support set ({first_line(error)}). {advice}") from error
    is_inductive_in_tasks = not any(_depends_on_other_images(lambda batch: run(network, queries, batch)[0]))
    if any(depends) and is_inductive_in_tasks and not norm.kind.transductive:
        raise BrokenRule(f"Without a support set, a test image's output depends on the rest of its batch. {advice}")


def evaluation_leaves_no_trace(norm: NormFactory) -> None:
    """Evaluating a task changes neither the state dict nor the result of any other task."""
    network, first, second = converted(norm), (images(4), images(6)), (images(2), images(3))
    state, expected = copy.deepcopy(network.state_dict()), run(copy.deepcopy(network), *second)[0]
    run(network, *first)
    if changed := _changed(state, network):
        raise BrokenRule(f"Evaluation changed {changed}. Update running statistics only `if self.training`.")
    if not torch.equal(run(network, *second)[0], expected):
        raise BrokenRule(f"A task's output depends on the task evaluated before it. {KEEP_IN_CONTEXT}")
    if not norm.kind.needs_domains:
        task, random_state = network.support(first[0]), torch.get_rng_state()
        expected = network.query(first[1], task).features
        network.support(second[0])
        torch.set_rng_state(random_state)
        if not torch.equal(network.query(first[1], task).features, expected):
            raise BrokenRule(f"A task's output changes when another support set runs in between. {KEEP_IN_CONTEXT}")


def exceptions_leave_no_trace(norm: NormFactory) -> None:
    """After a call that an exception interrupts, the network gives the same results as before."""

    def interrupt(*_: Any) -> None:
        raise _Interruption

    network, task = converted(norm), (images(4), images(6))
    expected = run(network, *task)[0]
    with network.get_submodule("layer2").register_forward_pre_hook(interrupt), suppress(_Interruption):
        run(network, images(2), images(2))
    if not torch.equal(run(network, *task)[0], expected):
        raise BrokenRule(f"The output differs after a call that raised an exception. {KEEP_IN_CONTEXT}")


def finite(norm: NormFactory) -> None:
    """Outputs and two orders of gradients stay finite for one image, constant images and 1×1 maps, in bfloat16 too."""
    batches = [(1, 3, False), (3, 3, True), (1, 1, False), (1, 1, True)]
    for precision, (count, size, constant) in itertools.product(("float32", "bfloat16", "autocast"), batches):
        dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
        # One stage only, since a zero variance multiplies the gradients by 1/√ε in each layer.
        network = converted(norm, TinyResNet(depth=1), (size, size), dtype).train()
        batch = images(count, (size, size), dtype)
        batch = (torch.ones_like(batch) if constant else batch).requires_grad_()
        with torch.autocast("cpu", enabled=precision == "autocast"):
            features, kl = run(network, batch, batch)
        (gradient,) = torch.autograd.grad(features.float().square().mean() + kl, batch, create_graph=True)
        gradient.float().sum().backward()

        case = f"{count} {'constant' if constant else 'random'} image(s) of {size}×{size} in {precision}"
        if features.dtype != (torch.float32 if precision == "float32" else torch.bfloat16):
            raise BrokenRule(f"The output for {case} is {features.dtype}. Override `moments`, not `forward`.")
        second_order = [parameter.grad for parameter in network.parameters() if parameter.grad is not None]
        if not all(value.isfinite().all() for value in [features, kl, gradient, *second_order, *network.buffers()]):
            raise BrokenRule(
                f"An output or gradient is NaN or infinite for {case}. Use biased variances, as batch_moments and "
                "instance_moments do, and add self.eps before a square root, logarithm or division."
            )


def state_dict(norm: NormFactory) -> None:
    """A new network that loads a trained one's state dict gives the same outputs."""
    network, task = converted(norm).train(), (images(4), images(6))
    run(network, images(4), images(6))
    fresh = convert(TinyResNet().double(), with_domains(norm)).eval()
    fresh.load_state_dict(network.state_dict())
    if not torch.equal(run(fresh, *task)[0], run(network.eval(), *task)[0]):
        raise BrokenRule(
            "A network that loads the state dict gives other outputs. Make every tensor that is learned, random or "
            "updated an nn.Parameter, or register it with register_buffer()."
        )


def channelwise(norm: NormFactory) -> None:
    """If `is_channelwise()` is true, two tasks packed into the channels give what each gives alone, as MAML assumes."""
    if norm.kind.needs_domains or not all(layer.is_channelwise() for layer in converted(norm).layers().values()):
        return
    advice = "Override is_channelwise() to return False, which is always safe."
    network = converted(norm, nn.BatchNorm2d(WIDTH)).train()
    packed, state = copy.deepcopy(network), copy.deepcopy(network.state_dict())
    for name in ("weight", "bias", "running_mean", "running_var"):
        tensor = getattr(packed, name)
        tensor.data = tensor.data.repeat(2)
    tasks = [(images(4, channels=WIDTH), images(6, channels=WIDTH)) for _ in range(2)]
    features, kl = zip(*(run(network, *task) for task in tasks), strict=True)
    if changed := _changed(state, network):
        raise BrokenRule(f"is_channelwise() is true, but training on a task changes {changed}. {advice}")
    try:
        together = run(packed, *(torch.cat(parts, dim=1) for parts in zip(*tasks, strict=True)))
    except Exception as error:
        message = f"is_channelwise() is true, but the norm fails on more channels ({first_line(error)}). {advice}"
        raise BrokenRule(message) from error
    if not (_close(together[0], torch.cat(features, dim=1)) and _close(together[1], torch.stack(kl).mean())):
        raise BrokenRule(
            f"is_channelwise() is true, but the norm mixes channels, or its KL is not a mean over them. {advice}"
        )


def _close(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=1e-9, atol=1e-9, equal_nan=True)  # NaN is for `finite` to report


def _depends_on_other_images(features_of: Callable[[Tensor], Tensor]) -> list[bool]:
    """Whether the first image's features change when the others are removed, and when they are replaced."""
    batch = images(6)
    together = features_of(batch)[0]
    return [
        not _close(together, features_of(other)[0]) for other in (batch[:1], torch.cat([batch[:1], 10 * images(3)]))
    ]


def _changed(state: dict[str, Tensor], network: NormalizedNetwork) -> str | None:
    """The first key in which the network's state dict differs from `state`."""
    now = network.state_dict()
    return next((key for key in now if key not in state or not torch.equal(now[key], state[key])), None)


RULES: dict[str, Callable[[NormFactory], None]] = {
    rule.__name__: rule
    for rule in (
        gradients,
        transductive,
        needs_support,
        evaluation_leaves_no_trace,
        exceptions_leave_no_trace,
        finite,
        state_dict,
        channelwise,
    )
}
