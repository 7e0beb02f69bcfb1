"""A worker's half of a round: v_i = (1 − η)·v_i + η·s, c_i = C(v_i − g_i), g_i += c_i."""

from collections.abc import Callable, Iterable, Iterator

from torch import Tensor

from ef21.common import compressors, methods
from ef21.common.algorithm.replica import fade
from ef21.common.layout import Layout
from ef21.common.methods.base import Channel, Observation
from ef21.common.settings.job import Job
from ef21.common.settings.resolve import choose_uplink


def uplink_for(job: Job, layout: Layout, seed: int) -> compressors.Compressor:
    return compressors.create(
        choose_uplink(job),
        layout,
        value_bits=job.method.value_bits,
        seed=seed,
        adaptive_step=job.step.adaptive,
    )


class Sender:
    """Plays the job's method into a channel: for one worker, or in the simulator for all at once.

    A missing gradient counts as zero, since another site may have one. Only the broadcast says
    whether any had, so until then the momentum of such idle slots is `kept` as it was.
    """

    def __init__(
        self, job: Job, layout: Layout, zeros: Callable[[], Tensor], channel: Channel
    ) -> None:
        self.method = methods.lookup(job.method.name)(layout, zeros)
        self.kept: dict[str, Tensor] = {}
        self._job = job
        self._channel = channel

    def keep(self, idle: Iterable[int]) -> None:
        self.kept = {key: piece.clone() for key, piece in self._pieces(idle)}

    def send(self, observation: Observation, done: int) -> None:
        """Play the round after `done`."""
        if not done and self._job.method.init == "gradient" and observation.gradient is not None:
            self.method.start(observation, self._channel)
        else:
            self.method.update(observation, self._channel)

    def put_back(self, idle: Iterable[int]) -> None:
        """Undo the last `send` for the slots that were idle at every site."""
        kept, self.kept = self.kept, {}
        for key, piece in self._pieces(idle if kept else ()):
            if key in kept:
                piece.copy_(kept[key])

    def fade(self) -> None:
        if self._job.step.fade:
            fade(self.method.state["estimate"].view(-1), self._job.step)

    def _pieces(self, slots: Iterable[int]) -> Iterator[tuple[str, Tensor]]:
        for index in slots:
            slot = self.method.layout.slots[index]
            for name, vector in self.method.unshared().items():
                yield f"{name}/{index}", vector[slot.offset : slot.end]
