"""The operators C, by name.

A sender calls `compress` and then `deliver`, which shrinks the residual by the message and, when
asked, measures the compression error. A plugin subclasses `Compressor`, builds its payload with
`evaluate` and `sparse_payload` or `dense_payload`, and takes a name with `register`.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from ef21.common.compressors.auto import Auto
from ef21.common.compressors.base import Compressor, Residual, Setup
from ef21.common.compressors.best import Best
from ef21.common.compressors.dense import AllEntries
from ef21.common.compressors.lowrank import LowRank
from ef21.common.compressors.matched import Matched
from ef21.common.compressors.randk import RandK
from ef21.common.compressors.rounding import Grid, ScaledInteger, StochasticGrid
from ef21.common.compressors.sign import Sign
from ef21.common.compressors.threshold import Threshold
from ef21.common.compressors.toolkit import (
    deliver,
    dense_payload,
    evaluate,
    quantize,
    sparse_payload,
)
from ef21.common.compressors.topk import TopK
from ef21.common.errors import InputError
from ef21.common.layout import Layout

__all__ = [
    "Compressor",
    "Residual",
    "Setup",
    "check",
    "create",
    "deliver",
    "dense_payload",
    "evaluate",
    "quantize",
    "register",
    "sparse_payload",
]

_Class = TypeVar("_Class", bound=type[Compressor])

_REGISTRY: dict[str, type[Compressor]] = {
    "auto": Auto,
    "best": Best,
    "dense": AllEntries,
    "grid": Grid,
    "integer": ScaledInteger,
    "lowrank": LowRank,
    "matched": Matched,
    "randk": RandK,
    "sign": Sign,
    "stochastic-grid": StochasticGrid,
    "threshold": Threshold,
    "topk": TopK,
}
_RESERVED = frozenset({*_REGISTRY, "exact"})


def register(name: str) -> Callable[[_Class], _Class]:
    """Make a `Compressor` subclass available as `name`, or as `name:argument`."""
    if name in _RESERVED:
        raise InputError(f"a compressor cannot be named {name!r}: ef21 uses that name")
    if not re.fullmatch(r"[\w.-]+", name):
        raise InputError(f"a compressor cannot be named {name!r}: use letters, digits, . _ and -")

    def enter(compressor: _Class) -> _Class:
        _REGISTRY[name] = compressor
        return compressor

    return enter


def is_built_in(spec: str) -> bool:
    return spec.partition(":")[0] in _RESERVED


def create(
    spec: str,
    layout: Layout,
    *,
    value_bits: int | None = None,
    seed: int = 0,
    adaptive_step: bool = False,
) -> Compressor:
    """Build the compressor that a text such as `topk:1%` names."""
    if value_bits not in (None, 2, 4, 8, 16, 32):
        raise InputError(f"value_bits must be 2, 4, 8, 16 or 32, not {value_bits!r}")
    return _build(spec, "compressor", Setup(layout, "", value_bits, seed, adaptive_step))


def check(spec: str, key: str) -> None:
    """Refuse an unknown name or a bad argument, naming the setting `key`."""
    _build(spec, key, Setup(Layout.of_shapes([(8, 8)])))


def _build(spec: str, key: str, setup: Setup) -> Compressor:
    name, _, argument = spec.partition(":")
    if name not in _REGISTRY:
        known = ", ".join(sorted(_REGISTRY))
        raise InputError(f"{key} = {spec!r}: unknown compressor; the compressors are {known}")
    try:
        return _REGISTRY[name](replace(setup, argument=argument))
    except InputError as error:
        raise InputError(f"{key} = {spec!r}: {error}") from None
