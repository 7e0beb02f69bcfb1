"""Running a container's ef21 processes, and ending the whole cluster when one site has bad input.

Compose lets the other containers go on, and a master would wait for the missing worker for ever.
"""

import signal
import socket
import subprocess
import time
from pathlib import Path

from ef21.common.errors import InputError

_COMPLAINTS = Path("/run/ef21/complaints")
"""Holds an empty file for each site that has given up."""


def clear_complaints() -> None:
    _COMPLAINTS.mkdir(exist_ok=True)
    _COMPLAINTS.chmod(0o777)
    for complaint in _COMPLAINTS.iterdir():
        complaint.unlink()


def complain() -> None:
    (_COMPLAINTS / socket.gethostname()).touch()


def supervise(commands: list[list[str]]) -> int:
    """Run `ef21` with each list of arguments, and return the worst exit status."""
    processes = [subprocess.Popen(["ef21", *command]) for command in commands]

    def stop(*_: object) -> None:
        for process in processes:
            process.terminate()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    culprits: list[str] = []
    while None in (statuses := [process.poll() for process in processes]):
        if InputError.exit_status in statuses:
            complain()
        if not culprits and (culprits := [path.name for path in _COMPLAINTS.iterdir()]):
            print(f"Stopping, since {culprits[0]} cannot train. Its log says why.")
            stop()
        time.sleep(0.25)
    if InputError.exit_status in statuses:
        complain()
        return InputError.exit_status
    return int(any(statuses))
