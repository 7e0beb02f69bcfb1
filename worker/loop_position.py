"""Cycling a loader, and finding the same place in it, with the same randomness, after a stop."""

import random
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from ef21.common.errors import InputError
from ef21.common.tensor_files import prefixed

Batch = TypeVar("Batch")


class LoopPosition:
    def __init__(self) -> None:
        self._passes = 0
        self._drawn = 0
        self._pass_start: dict[str, Tensor] = {}
        self._restored: dict[str, Tensor] = {}
        self._loader: object = None
        self._batches: Iterator[Any] = iter(())

    def cycle(self, loader: Iterable[Batch], more: Callable[[], bool]) -> Iterator[Batch]:
        """Yield batches, pass after pass, for as long as `more` holds.

        A further call with the same loader continues the pass, or its end might never be reached.
        """
        if not more():
            return
        if self._restored:
            self._resume(loader)
        elif loader is not self._loader:
            self._begin_pass(loader)
        while True:
            for batch in self._batches:
                self._drawn += 1
                yield batch
                if not more():
                    return
            if not self._drawn:
                raise InputError(
                    "the loader gave no batch; it is empty, smaller than one batch with "
                    "drop_last, or an iterator that cannot start again"
                )
            self._passes += 1
            self._begin_pass(loader)

    def release(self) -> None:
        """Let go of the loader, and so of its processes."""
        self._loader, self._batches = None, iter(())

    def state(self) -> dict[str, Tensor]:
        return self._restored or (
            {"place": torch.tensor([self._passes, self._drawn])}
            | prefixed("start/", self._pass_start)
            | prefixed("now/", _random_state(None))
        )

    def load_state(self, state: dict[str, Tensor]) -> None:
        self._restored = state

    def _begin_pass(self, loader: Iterable[object]) -> None:
        self._drawn, self._pass_start = 0, _random_state(_generator(loader))
        # A DistributedSampler repeats its order unless it is told the pass.
        if set_epoch := getattr(getattr(loader, "sampler", None), "set_epoch", None):
            set_epoch(self._passes)
        self._loader, self._batches = loader, iter(loader)

    def _resume(self, loader: Iterable[object]) -> None:
        """Shuffle as the interrupted pass did, and draw its used batches again."""
        state, self._restored = self._restored, {}
        self._passes, drawn = state["place"].tolist()
        _set_random_state(state, "start/", _generator(loader))
        self._begin_pass(loader)
        self._drawn = sum(1 for _ in islice(self._batches, drawn))
        _set_random_state(state, "now/", None)


def _generator(loader: object) -> torch.Generator | None:
    """The generator that shuffles a DataLoader, if it is not torch's global one."""
    for owner in (getattr(loader, "sampler", None), loader):
        if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
            return generator
    return None


def _random_state(generator: torch.Generator | None) -> dict[str, Tensor]:
    _, words, gaussian = random.getstate()
    numpy_state = np.random.get_state()
    assert isinstance(numpy_state, tuple)
    _, key, *rest = numpy_state
    spare = [] if gaussian is None else [gaussian]
    state = {
        "torch": torch.get_rng_state(),
        "python": torch.tensor([*words, *spare], dtype=torch.float64),
        "numpy": torch.from_numpy(np.concatenate([key, rest], dtype=np.float64)),
    }
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state()
    if generator is not None:
        state["loader"] = generator.get_state()
    return state


def _set_random_state(
    state: dict[str, Tensor], prefix: str, generator: torch.Generator | None
) -> None:
    if prefix + "torch" not in state:
        return
    torch.set_rng_state(state[prefix + "torch"])
    version, words, _ = random.getstate()
    numbers = state[prefix + "python"].tolist()
    spare = numbers[len(words) :]
    random.setstate((version, tuple(map(int, numbers[: len(words)])), spare[0] if spare else None))
    *key, place, has_gaussian, gaussian = state[prefix + "numpy"].tolist()
    key_words = np.array(key, np.uint32)
    np.random.set_state(("MT19937", key_words, int(place), int(has_gaussian), gaussian))
    if prefix + "cuda" in state:
        torch.cuda.set_rng_state(state[prefix + "cuda"])
    if generator is not None and prefix + "loader" in state:
        generator.set_state(state[prefix + "loader"])
