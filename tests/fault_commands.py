"""The `ef21` command, with a fault planted in its process."""

import contextlib
import ctypes
import itertools
import logging
import os
import pty
import resource
import signal
import sys
import termios
import threading
import warnings

from cluster import run_ef21

from ef21.common.storage import tensor_files
from ef21.common.storage.ledger import Ledger
from ef21.server.master import Master
from ef21.server.storage.checkpoints import CheckpointStore

_FILE_EVENTS = {f"os.{n}" for n in ("chmod", "fsync", "link", "mkdir", "remove", "rename", "rmdir")}


def _say(text):
    """A master's `print` leaves on another thread, which a kill would overtake."""
    os.write(1, f"{text}\n".encode())


def dies_in_fourth_checkpoint(*arguments):
    write, count = tensor_files.write_state, itertools.count(1)

    def write_half_and_die(path, record, tensors):
        write(path, record, tensors)
        if next(count) == 4:
            os.truncate(path, path.stat().st_size // 2)
            _say(f"dying after round {int(tensors['history/index'][-1, 0])}")
            os.kill(os.getpid(), signal.SIGKILL)

    tensor_files.write_state = write_half_and_die
    run_ef21(*arguments)


def unheard(*arguments):
    reader, writer = os.pipe()
    os.close(reader)
    sys.stdout = os.fdopen(writer, "w")
    run_ef21(*arguments)


def blocked(kind, *arguments):
    """Its output is a terminal after Ctrl-S, or a full pipe. It also warns and logs as it runs."""
    if kind == "terminal":
        _, output = pty.openpty()
        termios.tcflow(output, termios.TCOOFF)
    else:
        _, output = os.pipe()
        os.set_blocking(output, False)
        with contextlib.suppress(BlockingIOError):
            while True:
                os.write(output, bytes(4096))
        os.set_blocking(output, True)
    for descriptor in (1, 2):
        os.dup2(output, descriptor)
    sys.stdout, sys.stderr = (os.fdopen(n, "w", buffering=1, closefd=False) for n in (1, 2))
    flush = Ledger.flush

    def flush_noisily(ledger):
        warnings.warn("a library's warning", stacklevel=1)
        logging.getLogger("library").warning("a library's log")
        flush(ledger)

    Ledger.flush = flush_noisily
    run_ef21(*arguments)


def with_small_files(*arguments):
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    run_ef21(*arguments)


def _die_beyond(size):
    """The kernel kills it wherever it is, which Python's own handling of SIGXFSZ would prevent."""
    ctypes.CDLL(None).signal(signal.SIGXFSZ, None)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def dies_in_a_large_file(function, *arguments):
    _die_beyond(300_000)
    function(*arguments)


def dies_at_file_operation(point, checkpoint, *arguments):
    """Name each file operation, and die just before the one numbered `point`.

    They are those of the checkpoint numbered `checkpoint` or, with None, of all but the first
    and of the final write. Writing tensors counts as one, and the process dies halfway.
    """
    points, ending, drafts = itertools.count(), threading.Event(), []

    def is_fatal(name):
        writing = threading.current_thread().name.startswith("ef21-disk")
        chosen = len(drafts) > 1 if checkpoint is None else len(drafts) == checkpoint
        if not (chosen and (ending.is_set() or writing)):
            return False
        _say(f"file operation: {name}")
        return next(points) == point

    def audit(event, details):
        changes = event in _FILE_EVENTS or (event == "open" and details[2] & os.O_WRONLY)
        if changes and is_fatal(f"{event} {details[0]}"):
            os.kill(os.getpid(), signal.SIGKILL)

    def before(owner, name, hook):
        original = getattr(owner, name)
        setattr(owner, name, lambda *given: (hook(), original(*given))[1])

    before(CheckpointStore, "prepare", lambda: drafts.append(None))
    before(Master, "_close_fallbacks", ending.set)
    before(os, "fsync", lambda: sys.audit("os.fsync", ""))
    before(tensor_files, "write_file", lambda: is_fatal("safetensors") and _die_beyond(100))
    sys.addaudithook(audit)
    run_ef21(*arguments)


def with_few_descriptors(*arguments):
    """Room for 96 connections and 32 downloads."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    run_ef21(*arguments)
