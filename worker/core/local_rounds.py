"""A worker's rounds under local steps: when an update is due, and when its broadcast is."""

from pydantic import BaseModel

from ef21.common.algorithm.excursion import SKETCH_BITS, Excursion
from ef21.common.algorithm.pacing import Pace
from ef21.common.compressors import dense_payload
from ef21.common.protocol import vectors
from ef21.v1.round_pb2 import Update
from ef21.worker.core.contributor import Contributor
from ef21.worker.core.follower import Follower


class Place(BaseModel):
    """Where the loop stands among the run's steps. A stopped worker saves it."""

    step: float = 0.0
    """The steps that it has covered. One of a slow worker's own may stand for several."""
    followed: int | None = None
    """The round whose x its weights last rejoined."""
    sgd_share: float = 1.0
    """As of that round."""
    away: tuple[int, int] | None = None
    """The step at which it sent an update, and the one at which it is to rejoin."""
    taken: int = 0
    skipped: int = 0
    covered: float = 0.0
    norms: tuple[float, float] | None = None
    """Since its last update: its own steps, those skipped, the run's, and its largest gradient."""
    schedule: tuple[int, int] = (0, 0)
    """A step, and how often its scheduler had stepped before that one."""
    edits: bool = False
    """The loop has written to the weights between its steps."""

    def clear_steps(self) -> None:
        self.taken, self.skipped, self.covered, self.norms = 0, 0, 0.0, None


class LocalRounds:
    def __init__(self, follower: Follower, contributor: Contributor) -> None:
        self._state, self._model, self._contributor = follower.state, follower.model, contributor
        self._excursion = Excursion(contributor.sender.method, self._model.x)
        self.place = Place()

    @property
    def step(self) -> int:
        return int(self.place.step)

    @property
    def rejoin_due(self) -> bool:
        place = self.place
        return place.step >= place.away[1] if place.away else place.followed != self._state.round

    def scheduler_steps(self, step: int) -> int:
        """Before that step. One that has stepped with every step so far is taken to go on so."""
        at, count = self.place.schedule
        return step - 1 if count == at - 1 else count

    def update_due(self, end: int | None) -> bool:
        place = self.place
        return place.away is None and place.taken > 0 and place.step >= self._boundary(end)

    def count(self, facts: Update, end: int | None, *, elastic: bool) -> None:
        """Note one of the loop's steps. `end` is the step at which it will stop, if known."""
        place = self.place
        stride = 1 / self._contributor.batch_share if elastic else 1.0
        limit = end if place.away else self._boundary(end)
        if limit is not None and place.step < limit:
            stride = min(stride, limit - place.step)
        place.schedule = self.step + 1, facts.scheduler_steps
        place.step = round(place.step + stride, 6)
        place.taken, place.covered = place.taken + 1, place.covered + stride
        if facts.skipped:
            place.skipped += 1
            self._model.mend_buffers(self._state.extras)
        else:
            place.norms = max(place.norms or (0.0, 0.0), (facts.gradient_norm, facts.bias_norm))

    def leave(self, into: Update) -> None:
        """Add the steps since the last update to what is unsent, and describe them.

        Those of a slow worker are stretched, so that its data keeps its weight.
        """
        place = self.place
        sketch = self._excursion.leave(place.covered / place.taken)
        vectors.encode(dense_payload(sketch, SKETCH_BITS), into.sketch)
        into.round = number = max(self.step, self._state.round + 1)
        into.steps, into.scheduler_steps = place.taken, self.scheduler_steps(number)
        into.skipped, into.skipped_steps = place.norms is None, place.skipped
        into.gradient_norm, into.bias_norm = place.norms or (0.0, 0.0)
        place.away = number, number + self._state.carried.course.lag
        place.clear_steps()

    def rejoin(self) -> None:
        """Follow x, and the run's count of steps."""
        place, state = self.place, self._state
        if place.followed is None:
            self.drop_steps()
        self._excursion.rejoin(state.replica.x, state.carried.course.trust)
        self._model.publish()
        expected = place.away[0] if place.away else place.followed
        if expected is None or not expected <= state.round <= place.step:
            # The run has gone on without this worker, or a master's crash has taken it back.
            place.step = state.round
            place.schedule = state.round, state.carried.scheduler_steps
        place.away, place.followed = None, state.round
        place.sgd_share = state.carried.course.sgd_share

    def drop_steps(self) -> None:
        """Put x itself in the model, in place of any steps since the last update."""
        self._excursion.stand_at(self._state.replica.x)
        self._model.publish()
        self.place.clear_steps()
        self.place.step = self.place.away[0] if self.place.away else self._state.round

    def start_over(self) -> None:
        """Its vectors may be half updated, so it trusts none of them."""
        self._excursion.forget()
        self.place = Place(step=self._state.round)

    def _boundary(self, end: int | None) -> int:
        course = self._state.carried.course
        return Pace(course.steps, course.lag).boundary(self._state.round, end)
