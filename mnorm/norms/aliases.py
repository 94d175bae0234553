"""Keeps the names of version 0.1.0 working, for programs that import them and for pickled networks."""

import sys
from operator import attrgetter
from typing import Any

from torch import nn

from mnorm.norms.core import base, cells, conversion, domains, factory, frame, moments, network, operations

_MOVED = (base, cells, conversion, domains, factory, frame, moments, network)
_BY_OLD_NAME = {module.__name__.rpartition(".")[2]: module for module in _MOVED} | {"passes": operations}
for _name, _module in _BY_OLD_NAME.items():
    sys.modules[f"mnorm.norms.{_name}"] = _module
    setattr(sys.modules["mnorm.norms"], _name, _module)


def _alias_attribute(kind: Any, old: str, new: str) -> None:
    def set_state(self: nn.Module, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, {new if key == old else key: value for key, value in state.items()})

    kind.__setstate__ = set_state
    setattr(kind, old, property(attrgetter(new)))


vars(frame)["Channel"] = frame.FrameSlot
_alias_attribute(base.Norm, "channel", "frame_slot")
_alias_attribute(network.NormalizedNetwork, "_channel", "_frame_slot")
