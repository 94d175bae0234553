"""Finds, without a GPU, what would fail on one or make the host wait for it. The meta device stands in for the GPU."""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

ON_META = torch.device("meta")
READING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@contextmanager
def staying_on_the_device():
    """Raises if an operation mixes devices, copies between them, or needs the values of a tensor on the device."""
    with _Constructors(), _Operations():
        yield


class _Constructors(TorchFunctionMode):
    """On the meta device these dispatch no copy. On a GPU they copy from the host, and wait for it."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        output = function(*args, **kwargs or {})
        from_host = function in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor) and not _tensors(args[-1])
        if from_host and output.is_meta:
            raise AssertionError(f"{function.__name__} copies from the host")
        return output


class _Operations(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        inputs = _tensors((args, kwargs))
        on_device = any(tensor.is_meta for tensor in inputs)
        is_plain_indexing = function is torch.ops.aten.index.Tensor and _has_no_mask(args[1])
        if on_device and READING & set(function.tags) and not is_plain_indexing:
            raise AssertionError(f"{function} reads from the device")
        if on_device and function.overloadpacket.__name__.startswith("index_put") and not _has_no_mask(args[1]):
            raise AssertionError(f"{function} reads a mask from the device")
        if on_device and (kwargs or {}).get("device") == torch.device("cpu"):
            raise AssertionError(f"{function} reads from the device")
        output = function(*args, **kwargs or {})
        is_copy = function.overloadpacket.__name__ in ("_to_copy", "copy_")
        # A CPU scalar may join any operation, as on a GPU.
        if (
            len({tensor.device for tensor in [*inputs, *_tensors(output)] if tensor.ndim or tensor.is_meta or is_copy})
            > 1
        ):
            raise AssertionError(f"{function} mixes devices")
        return output


def _tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _has_no_mask(indices):
    return all(index is None or index.dtype not in (torch.bool, torch.uint8) for index in indices)
