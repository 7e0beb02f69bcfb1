"""What the core needs of a framework's model. An adapter provides it."""

from collections.abc import Mapping
from typing import Protocol

from torch import Tensor

from ef21.common.protocol.manifest import Manifest


class Model(Protocol):
    manifest: Manifest
    x: Tensor
    """The trained weights as one float32 vector, which the core moves: x, or a site's own y."""

    def publish(self) -> None:
        """Make the model's parameters equal x."""

    def edited(self) -> str | None:
        """A trained tensor that has been written to since `publish`."""

    def tensor(self, name: str) -> Tensor:
        """A buffer or a frozen parameter."""

    def load(self, tensors: Mapping[str, Tensor]) -> None: ...

    def buffers(self) -> dict[str, Tensor]:
        """Copies of the model's buffers, on the host."""

    def changed_buffers(self, shared: Mapping[str, Tensor]) -> dict[int, Tensor]:
        """The buffers that differ from their shared values, by their row in the table."""

    def mend_buffers(self, shared: Mapping[str, Tensor]) -> None:
        """Undo what a batch of NaN has done to running statistics."""

    def changed_frozen(self) -> dict[str, Tensor]:
        """The frozen tensors that no longer have the values that the model came with."""

    def moving_frozen(self) -> list[str]:
        """Those that the loop itself has changed, judged by a few of their entries."""

    @property
    def batch_norms(self) -> "Normalization": ...


class Normalization(Protocol):
    def follow(self, done: int, step: int, *, fixed: bool) -> None: ...

    def noise(self) -> dict[int, float]: ...

    def release(self) -> None: ...
