"""The sessions that this process has open, so that a forgotten one stalls no run."""

import atexit
import os
import sys
import threading
from typing import NamedTuple

from ef21.common.errors import InputError
from ef21.worker.session import Session


class _Owner(NamedTuple):
    process: int
    thread: threading.Thread
    run: int | None


_owners: dict[Session, _Owner] = {}


def require_none(run: int | None) -> None:
    """A joiner is seated when a round closes, which this thread's other optimizer would prevent."""
    caller = _Owner(os.getpid(), threading.current_thread(), run)
    if any(owner == caller and not session.closed for session, owner in list(_owners.items())):
        raise InputError(
            "this thread already has an open optimizer in the run, and each would wait for the "
            "other. Close that one first; for several networks, pass one module that holds them all"
        )


def add(session: Session, run: int | None) -> None:
    _owners[session] = _Owner(os.getpid(), threading.current_thread(), run)
    atexit.unregister(_close_all)
    atexit.register(_close_all)


def remove(session: Session) -> None:
    _owners.pop(session, None)


def _close_all() -> None:
    # The interpreter sets this when it prints an uncaught exception. A prompt outlives those.
    cause = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    for session, owner in list(_owners.items()):
        if owner.process == os.getpid():
            if cause is not None:
                session.abandon(cause)
            session.close()
