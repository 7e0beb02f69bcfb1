"""Telling the user when something other than their loop's own code decides a weight's value."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from ef21.common.errors import InputError
from ef21.common.limits import CHECKSUM_ROUNDS
from ef21.common.names import MANY, listing
from ef21.worker.adapters.binding import Binding
from ef21.worker.core.follower import Follower, Weights

log = logging.getLogger("ef21")


class Edits:
    """Watches for a loop that writes to parameters behind the optimizer's back."""

    def __init__(self, binding: Binding) -> None:
        self._binding = binding
        self._steps = 0
        self._last_checked: int | None = None
        self._moving: list[str] = []

    def need_checksum(self, done: int) -> bool:
        """Call before each step. True means that x may no longer be the master's."""
        self.watch_frozen()
        if (name := self._binding.edited()) is None:
            return False
        if not done:
            require_unedited(self._binding)
        if self._last_checked is None:
            log.warning(
                "%s was written to outside the optimizer. All sites train one model, so the "
                "master's weights will replace any change; other weights need a new run",
                name,
            )
        elif done < self._last_checked + CHECKSUM_ROUNDS:
            return False
        self._last_checked = done
        return True

    def watch_frozen(self) -> None:
        """A frozen model may have thousands of tensors, so they are looked at ever more rarely."""
        self._steps += 1
        if self._steps.bit_count() > 1 or self._moving:
            return
        self._moving = self._binding.moving_frozen()
        if self._moving:
            log.warning(
                "the loop changes frozen tensors (%s). They stay this site's own, and only its "
                "saved state keeps them; to share them and have the master save them, make them "
                "buffers",
                listing(self._moving, MANY),
            )


def require_unedited(binding: Binding) -> None:
    """Call before the run's first step."""
    if name := binding.edited():
        raise InputError(
            f"{name} was changed after the optimizer was made; load or initialize the "
            "weights first, since the run starts from those that the optimizer finds"
        )


def announce_local(binding: Binding) -> bool:
    """Say so if the loop has written to the weights since its last local step."""
    if name := binding.edited():
        log.warning(
            "%s was written to outside the optimizer. With local steps such a change counts as "
            "training, and reaches every site",
            name,
        )
    return name is not None


def announce_start(follower: Follower) -> None:
    """Say which of the weights that the model came with were replaced as it joined."""
    snapshot, manifest = follower.snapshot, follower.state.manifest
    if names := [name for span in snapshot.spans.spans for name in manifest.parameters_in(span)]:
        source = f"those of {snapshot.founder or 'the founder'}, which the run starts from"
        if snapshot.position.round:
            source = f"the run's, as of round {snapshot.position.round}"
        which = listing(names, MANY)
        log.warning("this site's starting weights (%s) were replaced by %s", which, source)


@contextmanager
def announcing_end(follower: Follower) -> Iterator[None]:
    """Say so if leaving replaces weights that were taken for the master's."""
    before, sound = follower.snapshot, follower.stage is Weights.SOUND
    yield
    if sound and follower.snapshot is not before:
        log.warning(
            "the weights had been changed outside the optimizer, so closing it has put the "
            "master's back; to end with other weights, load them after close()"
        )
