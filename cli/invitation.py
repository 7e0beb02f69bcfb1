"""What `ef21 server` tells its user about bringing workers in."""

import shlex
import socket
from pathlib import Path

from ef21.common.errors import InputError
from ef21.common.net.address import Address

_EVERYWHERE = ("0.0.0.0", "::")
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def parse_advertised(text: str) -> Address:
    """Port 0 stands for the master's own, which is what a bare host means."""
    address = Address.parse(text)
    if address.host in _EVERYWHERE:
        raise InputError(f"--advertise {text} names no host that a worker could dial")
    has_port = text.strip().rpartition("]")[2].partition(":")[2]
    return address if has_port else address._replace(port=0)


def invitation(bound: Address, advertised: Address | None, token: Path, *, insecure: bool) -> str:
    """Name the token's file but never its text, since a terminal's output ends up in logs."""
    dialled, hint = bound, ""
    if advertised is not None:
        dialled = Address(advertised.host, advertised.port or bound.port)
    elif bound.host in _EVERYWHERE:
        dialled = Address(socket.gethostname(), bound.port)
        hint = "If workers know this host by another name or address, use that, or set --advertise."
    elif bound.host in _LOOPBACK:
        tunnel = f"ssh -N -R {bound.port}:{bound} WORKER_HOST"
        hint = f"Other hosts reach this address only through a tunnel, such as: {tunnel}"
    command = ["ef21", "worker", "--server", str(dialled), "--token", str(token)]
    lines = [
        "To join, a worker needs a copy of the token file, and --data PATH for data of its own:",
        f"  {shlex.join(command + ['--insecure'] * insecure)}",
        hint,
    ]
    return "\n".join(filter(None, lines))
