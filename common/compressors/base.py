"""The contract between methods and compressors."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ef21.common.errors import InputError
from ef21.common.kernels.backend import Residual
from ef21.common.layout import Layout
from ef21.common.packing import PART_BYTES
from ef21.common.payload import Payload

__all__ = ["Compressor", "Residual", "RowCosts", "Setup"]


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

    def number(self, meaning: str) -> float:
        """The argument as a positive number that float32 can hold, or an error that says so."""
        try:
            number = float(self.argument)
        except ValueError:
            number = math.nan
        if not 1e-30 <= number <= 1e30:
            raise InputError(f"the colon must be followed by {meaning}, between 1e-30 and 1e30")
        return number

    def refuse_argument(self) -> None:
        if self.argument:
            raise InputError("this compressor takes nothing after a colon")


class RowCosts(NamedTuple):
    """What each row's message holds."""

    entries: NDArray[np.int64]
    value_bytes: NDArray[np.int64]
    index_bytes: NDArray[np.int64]

    def packed_sizes(self) -> NDArray[np.int64]:
        """What `packed_size` gives for each message."""
        return self.value_bytes + self.index_bytes + PART_BYTES * (self.entries > 0)


class Compressor(ABC):
    """The operator C. One instance serves one sender, and may keep state between rounds.

    The constructor raises `InputError` for a bad argument. It is also run on a tiny layout, to
    check a job before the model is known.
    """

    default_value_bits: ClassVar[int] = 8

    def __init__(self, setup: Setup) -> None:
        self.layout = setup.layout
        self.value_bits = setup.value_bits or self.default_value_bits
        self.share = 1.0
        """The fraction of its usual bytes that `balance` asks it to spend, in (0, 1]."""

    @abstractmethod
    def compress(self, residual: Residual) -> Payload:
        """Return C(target − estimate), leaving the estimate as it is."""

    def send_rows(
        self, residual: Residual, weights: NDArray[np.float32], total: Tensor
    ) -> RowCosts | None:
        """Play n senders at once, whose vectors are the rows of an (n, d) residual.

        Each row's message c is what `compress` would give. It is added to that row of the estimate
        or, where there is none, subtracted from the target; and weights[row]·c is added to `total`.
        None means that nothing was done, and the caller must compress row by row.
        """
        return None

    def state(self) -> dict[str, Tensor]:
        """All that `load_state` needs to continue with the same bits."""
        return {}

    def load_state(self, state: dict[str, Tensor]) -> None:  # noqa: B027
        """Continue from the result of `state`."""
