"""The contract between methods and compressors."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from ef21.common.layout import Gradient, Layout
from ef21.common.payload import Payload


@dataclass(slots=True)
class Residual:
    """The vector target − estimate, left unevaluated so that a compressor can fuse its passes.

    With a `gradient`, the momentum update target = (1−η)·target + η·gradient is still owed.
    Whoever compresses the residual performs it, exactly once, before reading the target.
    """

    target: Tensor
    estimate: Tensor | None = None
    """None stands for zero."""
    gradient: Gradient | None = None
    eta: float = 1.0


@dataclass(frozen=True)
class Setup:
    """What a compressor is built from."""

    layout: Layout
    argument: str = ""
    """What follows the colon, as in `topk:1%`."""
    value_bits: int | None = None
    """None leaves the choice to the compressor."""
    seed: int = 0
    adaptive_step: bool = False
    """The step rule is Adam-like, so small entries matter as much as large ones."""


class Compressor(ABC):
    """The operator C. One instance serves one sender, and may keep state between rounds."""

    default_value_bits: ClassVar[int] = 8

    def __init__(self, setup: Setup) -> None:
        self.layout = setup.layout
        self.value_bits = setup.value_bits or self.default_value_bits
        self.share = 1.0
        """The fraction of its usual bytes that `balance` asks it to spend, in (0, 1]."""

    @abstractmethod
    def compress(self, residual: Residual) -> Payload:
        """Return C(target − estimate), leaving the estimate as it is."""

    def state(self) -> dict[str, Tensor]:
        """All that `load_state` needs to continue with the same bits."""
        return {}

    def load_state(self, state: dict[str, Tensor]) -> None:  # noqa: B027
        """Continue from the result of `state`."""
