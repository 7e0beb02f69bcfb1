"""Whom a container runs as, so that it can read the user's data and the user its results."""

import os
from pathlib import Path
from typing import NamedTuple

_COMPOSE_FILE = Path("/etc/ef21/compose.yml")
"""Mounted only for its owner, who is the user that made the clone."""


class Account(NamedTuple):
    user: int
    group: int

    def grant(self, folder: Path) -> None:
        if self == _STRANGER:
            # Under rootless Docker, root is the user. Owning the folder, they can still empty it.
            os.chown(folder, 0, self.group)
            folder.chmod(0o775)
        else:
            os.chown(folder, *self)

    def become(self) -> None:
        """Give up root, and its capabilities, for good."""
        os.setgroups([])
        os.setgid(self.group)
        os.setuid(self.user)


_STRANGER = Account(10001, 10001)
"""The image's own user, for where root owns the user's files."""


def for_reading(path: Path) -> Account:
    return (path.exists() and _owner(path)) or _STRANGER


def for_results(runs: Path) -> Account:
    if owner := _owner(runs):
        return owner
    owner = _owner(_COMPOSE_FILE)
    if owner and not any(runs.iterdir()):
        # Docker makes a missing folder itself, as root.
        owner.grant(runs)
    return owner or _STRANGER


def _owner(path: Path) -> Account | None:
    status = path.stat()
    return Account(status.st_uid, status.st_gid) if status.st_uid else None
