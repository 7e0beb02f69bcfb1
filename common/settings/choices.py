"""The settings that a user states, in a job file or with --set, before any default fills in."""

import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from ef21.common.errors import InputError

Choices: TypeAlias = dict[str, Any]
"""Values by dotted key, as in {"method.eta": 0.1}."""

LOCAL_KEYS = ("task.batch", "method.uplink", "method.value_bits")
"""The keys in which workers may differ from the job and from each other."""

_MAX_FILE_BYTES = 1 << 20


def gather(job_file: Path | None, assignments: Iterable[str]) -> Choices:
    """Read a job file, if there is one, and let each KEY=VALUE override it."""
    return (read_file(job_file) if job_file else {}) | parse_assignments(assignments)


def read_file(path: Path) -> Choices:
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise InputError(f"{path} is over 1 MiB, so it is not a job file")
        return flatten(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise InputError(f"cannot read the job file {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None


def parse_assignments(assignments: Iterable[str]) -> Choices:
    """Parse KEY=VALUE, where VALUE is TOML or else a bare string."""
    choices: Choices = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not (key and equals and text):
            raise InputError(f"--set takes KEY=VALUE, as in rounds=100, not {assignment!r}")
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            value = text
        choices |= flatten({key: value})
    return choices


def flatten(tables: Mapping[str, Any], prefix: str = "") -> Choices:
    choices: Choices = {}
    for key, value in tables.items():
        if isinstance(value, Mapping):
            choices |= flatten(value, f"{prefix}{key}.")
        elif value is not None:
            choices[prefix + key] = value
    return choices


def split_local(choices: Choices) -> tuple[Choices, Choices]:
    """Separate a worker's own keys from those that the whole cluster shares."""
    local = {key: value for key, value in choices.items() if key in LOCAL_KEYS}
    return local, {key: value for key, value in choices.items() if key not in local}
