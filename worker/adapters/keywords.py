"""From `ef21.Optimizer`'s keywords and the environment to a link."""

import difflib
import os
from pathlib import Path
from typing import Any, Literal, TypedDict

from ef21.common import methods
from ef21.common.errors import InputError
from ef21.common.net.address import Address
from ef21.common.net.tokens import Token
from ef21.common.settings.choices import Choices
from ef21.common.settings.job import MethodSettings, StepSettings
from ef21.worker.adapters import open_sessions
from ef21.worker.core.greeting import Introduction
from ef21.worker.storage.home import Home
from ef21.worker.transport.connection import Endpoint
from ef21.worker.transport.link import Link


class Keywords(TypedDict, total=False):
    """Where the master is, who this worker is, and the keys of [method] and [step]."""

    server: str
    token: str | Path
    insecure: bool
    wait: float
    name: str
    index: int
    out: str | Path

    rounds: int
    preset: str
    method: str
    eta: float
    eta_schedule: str
    init: str
    uplink: str
    downlink: str
    value_bits: int
    local_steps: int | Literal["auto"]
    lag: int
    rule: str
    size: float
    schedule: str
    warmup: int
    weight_decay: float
    beta: float
    epsilon: float
    fade: float


_SETTINGS = (
    {"rounds": "rounds", "preset": "preset", "method": "method.name"}
    | {key: f"method.{key}" for key in MethodSettings.model_fields if key != "name"}
    | {key: f"step.{key}" for key in StepSettings.model_fields}
)
_TORCH_KEYWORDS = {
    "momentum": "eta, which is 1 - momentum",
    "betas": "eta, which is 1 - betas[0], and beta",
    "eps": "epsilon",
}


def open_link(keywords: Keywords, lr: float | None) -> Link:
    """Keywords win over the environment, which `ef21 run -- COMMAND` sets."""
    given: dict[str, Any] = {key: value for key, value in keywords.items() if value is not None}
    if key := min(given.keys() - Keywords.__annotations__.keys(), default=None):
        close = difflib.get_close_matches(key, Keywords.__annotations__, 1)
        instead = _TORCH_KEYWORDS.get(key, "".join(close))
        raise InputError(f"ef21.Optimizer has no keyword {key}{instead and f'; use {instead}'}")
    # `name` is also a key of [method].
    if "method" not in given and given.get("name") in methods.names():
        given["method"] = given.pop("name")
    choices: Choices = {_SETTINGS[key]: _plain(v) for key, v in given.items() if key in _SETTINGS}
    if lr is not None:
        if "size" in given and given["size"] != lr:
            raise InputError("lr and size are one setting; give only one of them")
        choices["step.size"] = _plain(lr)
    address = Address.parse(_required(given, "server"))
    token = Token.read(_required(given, "token"))
    endpoint = Endpoint(address, token, given.get("insecure", False), given.get("wait"))
    index = given.get("index", _index_from_environment())
    introduction = Introduction(choices, given.get("name"), index)
    folder = given.get("out", os.environ.get("EF21_STATE"))
    open_sessions.make_way(address=address, folder=Path(folder) if folder else None)
    home = Home(Path(folder), results="out" in given) if folder else None
    return Link(endpoint, introduction, home)


def _plain(value: Any) -> Any:
    """A NumPy or torch scalar as Python's."""
    return value.item() if hasattr(value, "item") else value


def _required(given: dict[str, Any], key: str) -> str:
    variable = f"EF21_{key.upper()}"
    if value := given.get(key) or os.environ.get(variable):
        return str(value)
    raise InputError(
        f"the optimizer has no {key}; pass {key}=, set {variable}, "
        "or start the script with `ef21 run -- python SCRIPT`"
    )


def _index_from_environment() -> int | None:
    text = os.environ.get("EF21_INDEX")
    if text and not text.isdecimal():
        raise InputError(f"EF21_INDEX must be a whole number, not {text!r}")
    return int(text) if text else None
