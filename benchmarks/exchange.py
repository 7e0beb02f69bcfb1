"""The quickest mean over gloo that we found for a long link. As a program, it times one.

gloo's `all_reduce` is a ring, and pays a round trip for each of its 2(n − 1) hops. Here each worker
averages one piece of the vector: the same bytes, in two hops. gloo sends only once the receiver
has asked, so asking ahead of time brings the two hops down to one round trip.
"""

import os
import sys
import time

import torch
from torch import Tensor, distributed

from benchmarks import diloco


class Meeting:
    """Worker 0 listens before the clock starts, as ef21's master does."""

    def __init__(self) -> None:
        self._rank, self._size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self._store = self._open() if self._rank == 0 else None

    def join(self) -> None:
        store = self._store or self._open()
        distributed.init_process_group("gloo", store=store, rank=self._rank, world_size=self._size)

    def _open(self) -> distributed.TCPStore:
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        return distributed.TCPStore(host, port, is_master=self._rank == 0, wait_for_workers=False)


class Exchange:
    """One mean of an fp16 vector. Make it well before the vector is ready."""

    def __init__(self, entries: int) -> None:
        self._rank, size = distributed.get_rank(), distributed.get_world_size()
        self._others = [(self._rank + offset) % size for offset in range(1, size)]
        self._result = torch.empty(entries, dtype=torch.half)
        self._means = self._result.tensor_split(size)
        self._terms = [torch.empty_like(self._means[self._rank]) for _ in range(size)]
        self._first = [distributed.irecv(self._terms[k], k, tag=0) for k in self._others]
        self._second = [distributed.irecv(self._means[k], k, tag=1) for k in self._others]

    def mean(self, vector: Tensor) -> Tensor:
        pieces, own = vector.tensor_split(len(self._means)), self._means[self._rank]
        sends = [distributed.isend(pieces[k], k, tag=0) for k in self._others]
        self._terms[self._rank] = pieces[self._rank]
        for work in self._first:
            work.wait()
        own.copy_(diloco.mean(self._terms))
        sends += [distributed.isend(own, k, tag=1) for k in self._others]
        for work in self._second + sends:
            work.wait()
        return self._result


def main(entries: int) -> None:
    """Worker 0 prints the seconds since its start: when connected, warmed up and done."""
    meeting = Meeting()
    print("ready", flush=True)
    sys.stdin.readline()
    start = time.perf_counter()
    meeting.join()
    warming, timed = Exchange(entries // 4), Exchange(entries)
    for exchange, size in ((None, 0), (warming, entries // 4), (timed, entries)):
        if exchange:
            exchange.mean(torch.zeros(size, dtype=torch.half))
        if distributed.get_rank() == 0:
            print(time.perf_counter() - start, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(int(sys.argv[1]))
