"""Sharing a large pass among threads. No result may depend on how many there are."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")

LEAST_WORK = 1 << 21
"""The entries of a pass that repay one more thread."""


def count_for(work: int) -> int:
    if work < 2 * LEAST_WORK:
        return 1
    return min(work // LEAST_WORK, torch.get_num_threads())


def each(function: Callable[[Item], Result], items: Sequence[Item], work: int) -> list[Result]:
    """Map over items that take `work` entries in all. The function must release the GIL.

    The threads end with the call, so none spins between rounds, and a fork misses none.
    """
    if (count := count_for(work)) == 1:
        return list(map(function, items))
    results: list[Any] = [None] * len(items)
    waiting, failures = list(enumerate(items))[::-1], []

    def serve() -> None:
        try:
            while (task := _take(waiting)) is not None:
                results[task[0]] = function(task[1])
        except BaseException as failure:
            failures.append(failure)
            waiting.clear()

    helpers = []
    # An interpreter that is shutting down starts no thread, and the caller then does it all.
    with suppress(RuntimeError):
        for _ in range(min(count, len(items)) - 1):
            helper = threading.Thread(target=serve, name="ef21-kernel")
            helper.start()
            helpers.append(helper)
    serve()
    for helper in helpers:
        helper.join()
    if failures:
        raise failures[0]
    return results


def _take(waiting: list[Item]) -> Item | None:
    try:
        return waiting.pop()
    except IndexError:
        return None
