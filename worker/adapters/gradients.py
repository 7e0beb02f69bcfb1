"""Getting one step's gradients out of a user's loop: closures, loss scaling, and bad batches."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ef21.common import kernels
from ef21.common.errors import InputError
from ef21.common.layout import Gradient
from ef21.v1.round_pb2 import Update
from ef21.worker.adapters.binding import Binding


def usable(
    binding: Binding, scale: Tensor | None, overflow: Tensor | None, into: Update
) -> Gradient | None:
    """The unscaled gradient, whose norms go `into` the update, or None to skip the batch."""
    if overflow:
        return None
    gradient = binding.gradient(1.0 if scale is None else 1 / float(scale))
    norms = kernels.norms(gradient)
    if not math.isfinite(total := math.hypot(*norms)):
        return None
    slots = binding.manifest.layout.slots
    biases = [norm for norm, slot in zip(norms, slots, strict=True) if len(slot.shape) < 2]
    into.gradient_norm, into.bias_norm = total, math.hypot(*biases)
    return gradient


def unscale(binding: Binding, scale: Tensor) -> None:
    """Divide the gradients where they are, for an optimizer that reads them there."""
    inverse = 1 / float(scale)
    for parameter in binding.parameters:
        if parameter.grad is not None:
            parameter.grad.detach().mul_(inverse)


class PreviousPoint:
    """The x of this worker's last step, for methods that need a second gradient there."""

    def __init__(self, binding: Binding) -> None:
        self._binding = binding
        self.x: Tensor | None = None

    def gradient(self, closure: Callable[[], Any] | None) -> Gradient | None:
        """Run the closure at the previous x, and leave the random state as it was for its rerun."""
        if closure is None:
            raise InputError(
                "this method needs two gradients of each batch; call step(closure), with a "
                "closure that clears the gradients and calls backward()"
            )
        binding, current = self._binding, self._binding.x.clone()
        buffers = binding.buffers()
        devices = binding.accelerators
        kind = devices[0].type if devices else "cuda"
        try:
            with binding.holding(current if self.x is None else self.x):
                with torch.enable_grad(), torch.random.fork_rng(devices, device_type=kind):
                    closure()
                gradient = usable(binding, None, None, Update())
        finally:
            binding.load(buffers)
            self.x = current
        return None if gradient is None else [piece.clone() for piece in gradient]
