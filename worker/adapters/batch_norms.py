"""A worker's BatchNorm layers, which the master may hold at shared statistics."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from ef21.common.algorithm.buffers import BUFFER_ROUNDS
from ef21.common.algorithm.schedules import passes
from ef21.v1.model_pb2 import TensorSpec
from ef21.worker.adapters.sampling_noise import NoiseProbe
from ef21.worker.adapters.torch_internals import AnyBatchNorm

_USUAL_MOMENTUM, _CATCH_UP_MOMENTUM = 0.1, 0.2
_CATCH_UP_ROUNDS = range(20, BUFFER_ROUNDS)
"""Slower layers would be stale when the master first compares sites, and faster ones noisy."""


class BatchNorms:
    def __init__(self, model: nn.Module, specs: Mapping[int, TensorSpec]) -> None:
        """Link each layer's statistics in `specs`, which holds the table by each tensor's id."""
        rows = {key: row for row, key in enumerate(specs)}
        self._layers = [
            layer
            for layer in model.modules()
            if isinstance(layer, AnyBatchNorm)
            and {id(layer.running_mean), id(layer.running_var)} <= rows.keys()
        ]
        self._rows = {layer: rows[id(layer.running_mean)] for layer in self._layers}
        for layer in self._layers:
            specs[id(layer.running_mean)].variance_row = rows[id(layer.running_var)]
        self._momenta: dict[AnyBatchNorm, float | None] = {}
        self._holds: list[_Hold] = []
        self._probes: dict[AnyBatchNorm, tuple[NoiseProbe, RemovableHandle]] = {}

    def follow(self, done: int, step: int, *, fixed: bool) -> None:
        """Prepare for the step after `step`, in the round after `done`."""
        if step not in _CATCH_UP_ROUNDS:
            self._restore_momenta()
        elif not self._momenta:
            self._momenta = {layer: layer.momentum for layer in self._layers}
            for layer, momentum in self._momenta.items():
                layer.momentum = _first_momentum(momentum)
        if fixed and not self._holds:
            self._holds = list(map(_Hold, self._layers))
        if fixed or not passes(BUFFER_ROUNDS, done, step + 1):
            self._remove_probes()
        elif not self._probes:
            for layer in self._layers:
                probe = NoiseProbe()
                self._probes[layer] = probe, layer.register_forward_pre_hook(probe)

    def noise(self) -> dict[int, float]:
        """What this round's batch says of each running mean's noise, by its row in the table."""
        return {self._rows[layer]: probe.noise(layer) for layer, (probe, _) in self._probes.items()}

    def release(self) -> None:
        """Leave the layers as ordinary as they came."""
        self._restore_momenta()
        self._remove_probes()
        while self._holds:
            self._holds.pop().release()

    def _remove_probes(self) -> None:
        while self._probes:
            _, (_, handle) = self._probes.popitem()
            handle.remove()

    def _restore_momenta(self) -> None:
        while self._momenta:
            layer, momentum = self._momenta.popitem()
            layer.momentum = momentum


def _first_momentum(momentum: float | None) -> float:
    # A momentum of zero is a way to keep the statistics as they are.
    if momentum is None or 0 < momentum < _USUAL_MOMENTUM:
        return _CATCH_UP_MOMENTUM
    return min(momentum, _USUAL_MOMENTUM)


class _Hold:
    """Stands in for a layer's `train`. Unlike a forward hook, that reaches a compiled model too."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer, self._wanted = layer, layer.training
        vars(layer)["train"] = self
        layer.eval()

    def __call__(self, mode: bool = True) -> nn.Module:
        self._wanted = mode
        return type(self._layer).train(self._layer, False)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model is in no run, so its layers obey `train`."""
        return partial, (type(self._layer).train, self._layer)

    def release(self) -> None:
        if vars(self._layer).pop("train", None):
            self._layer.train(self._wanted)
