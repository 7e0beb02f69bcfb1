"""Train one PyTorch model across slow links with EF21-SGDM."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ef21.common.errors import Diverged, Error, InputError, RunEnded, RunStopped

if TYPE_CHECKING:
    from ef21 import ddp
    from ef21.lab.simulator import simulate
    from ef21.worker.adapters.optimizer import Optimizer
    from ef21.worker.adapters.wrapping import wrap

__all__ = [
    "Diverged",
    "Error",
    "InputError",
    "Optimizer",
    "RunEnded",
    "RunStopped",
    "ddp",
    "simulate",
    "wrap",
]

_HOMES = {
    "Optimizer": "ef21.worker.adapters.optimizer",
    "simulate": "ef21.lab.simulator",
    "wrap": "ef21.worker.adapters.wrapping",
}


def __getattr__(name: str) -> Any:
    """Import torch only when it is needed, so that `ef21 --help` is instant."""
    if name == "ddp":
        return import_module("ef21.ddp")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'ef21' has no attribute {name!r}")
