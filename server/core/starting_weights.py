"""Finding a model's tensors in the file that the master was given to start from."""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ef21.common.errors import InputError
from ef21.common.names import MANY, listing
from ef21.common.protocol.manifest import DTYPES, TRAINED, Manifest, digest_pieces
from ef21.server.core.actions import Notice
from ef21.v1.model_pb2 import TensorSpec


class Stored(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype | None
    """None for a type that no model of ef21 has."""


class StartingWeights(Protocol):
    name: str
    tensors: dict[str, Stored]
    agreement: str
    """What an earlier run's sites had agreed of their columns and classes."""

    def read(self, key: str) -> Iterator[Tensor]:
        """A tensor's entries, in flat blocks that are small beside a model."""


class Match:
    """Pairs tensors by name, under one prefix if need be, and the rest by the founder's digests.

    Raises unless the pairs make up half of the model or half of the file.
    """

    def __init__(self, weights: StartingWeights, manifest: Manifest) -> None:
        self._weights, self._manifest = weights, manifest
        self._digests: dict[tuple[str, str, int], bytes] = {}
        self._keys: dict[str, str] = {}
        self._misfits: list[str] = []
        self._lacking: list[str] = []
        self._renamed: list[str] = []
        self._unused = dict.fromkeys(weights.tensors)
        names = {name for spec in manifest.specs for name in (spec.name, *spec.aliases)}
        self._dropped, self._added = _prefixes(names, weights.tensors)
        for spec in manifest.specs:
            self._pair(spec)
        paired = sum(math.prod(spec.shape) for spec in manifest.specs if spec in self)
        sides = manifest.specs, weights.tensors.values()
        if not paired or all(2 * paired < sum(math.prod(t.shape) for t in side) for side in sides):
            faults = "; ".join(self._faults() + self._left_over())
            raise InputError(f"the master's --weights {weights.name} is of another model: {faults}")

    def __contains__(self, spec: TensorSpec) -> bool:
        return spec.name in self._keys

    def digest(self, spec: TensorSpec) -> bytes:
        return self._digest(self._keys[spec.name], spec)

    def fill(self, spec: TensorSpec, target: Tensor) -> None:
        flat = target.view(-1)
        for block in self._blocks(self._keys[spec.name], spec):
            flat[: len(block)] = block
            flat = flat[len(block) :]

    def notices(self, founder: str) -> list[Notice]:
        name, count = self._weights.name, f"{len(self._keys)} of {len(self._manifest.specs)}"
        facts = [f"the run starts from {name}, which has {count} tensors of the model"]
        if prefix := self._dropped or self._added:
            facts.append(f"its names {'lack' if self._dropped else 'have'} the prefix {prefix!r}")
        if self._renamed:
            facts.append(f"it has {listing(self._renamed, MANY)} under other names")
        notices = [Notice("; ".join(facts + self._left_over()))]
        if faults := self._faults():
            text = f"{founder} uploads what {name} cannot give: {'; '.join(faults)}"
            notices.append(Notice(text, warning=True))
        return notices

    def _pair(self, spec: TensorSpec) -> None:
        stored = self._weights.tensors
        names = (name for name in (spec.name, *spec.aliases) if name.startswith(self._dropped))
        keys = (self._added + name.removeprefix(self._dropped) for name in names)
        named = [key for key in keys if key in stored]
        key = next((key for key in named if _fits(stored[key], spec)), None)
        if key is None:
            alike = (key for key in stored if _fits(stored[key], spec))
            key = next((key for key in alike if self._digest(key, spec) == spec.digest), None)
            if key is not None:
                self._renamed.append(spec.name)
        if key is not None:
            self._keys[spec.name] = key
            named.append(key)
        elif named:
            self._misfits.append(_misfit(stored[named[0]], spec))
        else:
            self._lacking.append(spec.name)
        for key in named:
            self._unused.pop(key, None)

    def _blocks(self, key: str, spec: TensorSpec) -> Iterator[Tensor]:
        """Rounded to the model's own type, as in a worker that has loaded the same file."""
        for block in self._weights.read(key):
            rounded = block.to(DTYPES[spec.dtype])
            yield rounded.float() if spec.role == TRAINED else rounded

    def _digest(self, key: str, spec: TensorSpec) -> bytes:
        if (form := (key, spec.dtype, spec.role)) not in self._digests:
            self._digests[form] = digest_pieces(self._blocks(key, spec))
        return self._digests[form]

    def _faults(self) -> list[str]:
        faults = [listing(self._misfits, MANY)] if self._misfits else []
        if self._lacking:
            faults.append(f"the file lacks {listing(self._lacking, MANY)}")
        return faults

    def _left_over(self) -> list[str]:
        unused = list(self._unused)
        return [f"the model lacks {listing(unused, MANY)}"] if unused else []


def _prefixes(names: Collection[str], keys: Collection[str]) -> tuple[str, str]:
    """What to drop from the model's names, or else add to them, so that the file has the most.

    A tie, as between two towers of one build, is no evidence, and leaves the names as they are.
    """
    votes = Counter({("", ""): sum(name in keys for name in names)})
    votes.update((prefix, "") for prefix in _excess(names, keys))
    votes.update(("", prefix) for prefix in _excess(keys, names))
    most = max(votes.values())
    best, *tied = (pair for pair, count in votes.items() if count == most)
    return ("", "") if tied else best


def _excess(longer: Collection[str], shorter: Collection[str]) -> Iterator[str]:
    for name in longer:
        cuts = (at + 1 for at, letter in enumerate(name) if letter == ".")
        yield from (name[:cut] for cut in cuts if name[cut:] in shorter)


def _fits(stored: Stored, spec: TensorSpec) -> bool:
    """Floats of any width convert. Integers in place of them are codes that lack their scale."""
    dtype = DTYPES[spec.dtype]
    floats = dtype.is_floating_point and stored.dtype is not None and stored.dtype.is_floating_point
    return stored.shape == tuple(spec.shape) and (floats or stored.dtype == dtype)


def _misfit(stored: Stored, spec: TensorSpec) -> str:
    theirs, ours = str(list(stored.shape)), str(list(spec.shape))
    if theirs == ours:
        theirs, ours = str(stored.dtype or "of an unknown type").removeprefix("torch."), spec.dtype
    return f"{spec.name} is {theirs} in the file and {ours} in the model"
