"""Each simulated worker's buffers, shared and fixed by the cluster's own rules."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ef21.common.algorithm import batch_norm
from ef21.common.algorithm.buffers import BUFFER_ROUNDS
from ef21.common.algorithm.schedules import passes
from ef21.common.settings.job import Job
from ef21.worker.adapters.binding import Binding


class Buffers:
    """The workers take turns in one model. The tensors kept here are replaced, never written to."""

    def __init__(self, binding: Binding, workers: int) -> None:
        self._binding = binding
        self._workers = workers
        self._first = binding.buffers()
        self.reset()

    def reset(self) -> None:
        """Forget what an earlier run left."""
        self.shared = dict(self._first)
        self._own = [self._first] * self._workers
        self._noise: list[dict[int, float]] = [{}] * self._workers
        self.fixed_round = 0
        """The round that fixed the BatchNorm statistics, or 0."""
        self._binding.batch_norms.release()

    def ramp(self, number: int) -> float:
        return batch_norm.ramp(self.fixed_round, number)

    @contextmanager
    def turn_of(self, worker: int) -> Iterator[None]:
        self._binding.load(self._own[worker])
        yield
        before, after = self._own[worker], self._binding.buffers()
        self._own[worker] = after
        # After a turn that only evaluates, the measurement is still another worker's.
        noise = self._binding.batch_norms.noise()
        if noise and not all(before[name].equal(value) for name, value in after.items()):
            self._noise[worker] = noise

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Undo what the turns inside do to the workers' buffers."""
        own = list(self._own)
        yield
        self._own = own

    def end_round(self, job: Job, done: int, number: int, weights: Sequence[float]) -> None:
        if passes(BUFFER_ROUNDS, done, number) or number == job.rounds:
            self._share(job, done, number, weights)
        self.follow(number, number)

    def follow(self, done: int, step: int) -> None:
        self._binding.batch_norms.follow(done, step, fixed=self.fixed_round > 0)

    def _share(self, job: Job, done: int, number: int, weights: Sequence[float]) -> None:
        manifest, offers = self._binding.manifest, []
        for worker, weight in enumerate(weights):
            with self.turn_of(worker):
                changed = self._binding.changed_buffers(self.shared)
                copies = {row: value.clone() for row, value in changed.items()}
                offers.append(batch_norm.Offer(weight, copies, self._noise[worker]))
        layers = manifest.batch_norms
        merged, self.fixed_round = batch_norm.merge(
            job, layers, self.fixed_round, done, number, offers
        )
        named = {manifest.buffers[row].name: value for row, value in merged.items()}
        self.shared |= named
        self._own = [own | named for own in self._own]
