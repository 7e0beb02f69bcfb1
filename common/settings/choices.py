"""The settings that a user states, in a job file or with --set, before any default fills in."""

import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from ef21.common.errors import InputError

Choices: TypeAlias = dict[str, Any]
"""Values by dotted key, as in {"method.eta": 0.1}."""

LOCAL_KEYS = ("task.batch", "method.uplink", "method.value_bits")
"""The keys in which workers may differ from the job and from each other."""

_MAX_FILE_CHARACTERS = 1 << 20
_SLIPS = {
    "[\u2018\u2019\u201c\u201d\u201e]": "use straight quotes, not curly ones",
    "[\u00a0\u200b\u202f\u3000]": "the line has a no-break or invisible space; retype it",
    r"=\s*-?\d+,\d": "write numbers with a decimal point and no commas",
    r"=\s*(True|False|TRUE|FALSE)\b": "write true and false in lower case",
    r"=\s*[A-Za-z]": "put text in quotes",
    r"^\s*[\w.]+\s*:": "write key = value",
}


def gather(job_file: Path | None, assignments: Iterable[str]) -> Choices:
    """Read a job file, if there is one, and let each KEY=VALUE override it."""
    return (read_file(job_file) if job_file else {}) | parse_assignments(assignments)


def read_file(path: Path) -> Choices:
    try:
        with path.open(encoding="utf-8-sig") as stream:
            text = stream.read(_MAX_FILE_CHARACTERS + 1)
    except OSError as error:
        raise InputError(f"cannot read the job file {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if len(text) > _MAX_FILE_CHARACTERS:
        raise InputError(f"{path} is over 1 MiB, so it is not a job file")
    if not text.strip():
        raise InputError(f"the job file {path} is empty")
    try:
        choices = flatten(tomllib.loads(text))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}{_hint(text, str(error))}") from None
    _check_keys(path, text, choices)
    return choices


def _hint(text: str, message: str) -> str:
    """The usual cause of a syntax error on the line that tomllib's message names."""
    place = re.search(r"at line (\d+)", message)
    line = text.split("\n")[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]
    return next((f"; {hint}" for slip, hint in _SLIPS.items() if re.search(slip, line)), "")


def _check_keys(path: Path, text: str, choices: Choices) -> None:
    """Check each key now, while its file and its line are known."""
    from ef21.common.settings.resolve import validate

    for key, value in choices.items():
        # A method may come from a plugin that is not loaded yet.
        if key == "method.name":
            continue
        try:
            validate({key: value})
        except InputError as error:
            assignment = re.compile(rf"\b{re.escape(key.rpartition('.')[2])}['\"]?\s*=")
            lines = enumerate(text.split("\n"), 1)
            found = [str(n) for n, line in lines if assignment.search(line.partition("#")[0])]
            place = f", line {' or '.join(found[:3])}" if found else ""
            raise InputError(f"{path}{place}: {error}") from None


def parse_assignments(assignments: Iterable[str]) -> Choices:
    """Parse KEY=VALUE, where VALUE is TOML or else a bare string."""
    choices: Choices = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not (key and equals and text):
            raise InputError(f"--set takes KEY=VALUE, as in rounds=100, not {assignment!r}")
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except (ValueError, RecursionError):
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
