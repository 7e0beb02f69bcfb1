"""From what a user states to a whole job: defaults, presets and the checks across keys."""

import difflib
from typing import Any

import tomli_w
from pydantic import ValidationError

from ef21.common import compressors, methods
from ef21.common.algorithm.pacing import LOCAL_BITS
from ef21.common.errors import InputError
from ef21.common.methods.ef21 import Ef21Sgdm
from ef21.common.settings.choices import Choices, flatten
from ef21.common.settings.job import LOCAL_METHOD, Job
from ef21.common.settings.section import Section

LOSSLESS_DOWNLINKS = ("exact", "dense")
_MATCHED_DOWNLINK = "matched:1.25"
_LOCAL_UPLINK, _LOCAL_DOWNLINK = (f"best:{bits}" for bits in LOCAL_BITS)

_TOP_K: Choices = {"rounds": 500, "method.uplink": "topk:1%"}
_NETWORK: Choices = {"rounds": 2000, "step.schedule": "linear", "step.warmup": 50}
_BUILT_IN_DEFAULTS: dict[str, Choices] = {
    "mlp": _TOP_K,
    "logistic": _TOP_K | {"step.size": 0.125},
    "cnn": _NETWORK,
    "resnet18": _NETWORK | {"step.size": 0.1},
    "gpt": _NETWORK | {"step.rule": "adamw", "step.size": 0.001, "task.split": "iid"},
    "quadratic": {"rounds": 8000, "method.uplink": "topk:2", "step.size": 0.125, "task.batch": 1},
    "counterexample": {
        "rounds": 10_000,
        "method.uplink": "topk:1",
        "method.eta": 0.001,
        "step.size": 0.001,
        "task.batch": 1,
    },
}
_STEP_SIZES = {"sgd": 0.1, "nesterov": 0.1, "normalized": 0.05, "adam": 0.003, "adamw": 0.001}
_PLAIN_MOMENTUM = ("ef21-sgdm", "sgdm", LOCAL_METHOD)
_FADES = {"adam": 0.01, "adamw": 0.03}
"""Faster fading loses the weak directions that a compressor takes many rounds to send."""
_PAPER: Choices = {"method.init": "gradient", "method.value_bits": 32, "method.downlink": "exact"}


def _keys(section: type[Section], prefix: str = "") -> list[str]:
    keys: list[str] = []
    for name, field in section.model_fields.items():
        inner = type(field.default)
        keys += _keys(inner, f"{name}.") if issubclass(inner, Section) else [prefix + name]
    return keys


KEYS = _keys(Job)


def resolve(choices: Choices, *, built_in: bool) -> Job:
    """Fill in the defaults, which differ between a built-in task and a user's own loop."""
    if validate(choices).method.local_steps != 1:
        choices = {"method.name": LOCAL_METHOD} | choices
    stated = validate(choices)
    defaults = dict(_BUILT_IN_DEFAULTS[stated.task.model]) if built_in else {}
    if stated.local:
        defaults.pop("method.uplink", None)
    # A task's step size suits its own rule only.
    if "step.rule" in choices and stated.step.rule != defaults.get("step.rule", "sgd"):
        defaults["step.size"] = _STEP_SIZES[stated.step.rule]
    if stated.preset == "paper":
        defaults = {k: v for k, v in defaults.items() if k not in ("step.schedule", "step.warmup")}
        defaults |= _PAPER | {"method.uplink": defaults.get("method.uplink", "topk:1%")}
    if not methods.lookup(stated.method.name).compresses:
        defaults["method.uplink"] = "dense"
    elif stated.method.name == "neolithic" and defaults.get("method.uplink", "auto") == "auto":
        defaults["method.uplink"] = "topk:1%"
    if not stated.preset and _can_fade(stated):
        defaults["step.fade"] = _FADES.get((defaults | choices).get("step.rule", ""), 0.0)
    job = validate(defaults | choices)
    _check_combination(job)
    return job


def validate(choices: Choices) -> Job:
    """Check each key alone, and name the first that is wrong."""
    tables: dict[str, Any] = {}
    for key, value in choices.items():
        if key not in KEYS:
            raise InputError(_unknown_key(key))
        table, _, name = key.rpartition(".")
        (tables.setdefault(table, {}) if table else tables)[name] = value
    try:
        job = Job.model_validate(tables)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"][:2]))
        reason = first["msg"].removeprefix("Input ").removeprefix("Value error, ")
        raise InputError(f"{key} = {first['input']!r}: {reason}") from None
    methods.lookup(job.method.name)
    if job.method.uplink.partition(":")[0] == "matched":
        raise InputError("matched takes its size from the uplinks, so it cannot be method.uplink")
    return job


def check_compressors(job: Job) -> None:
    check_uplink(job)
    check_downlink(job)


def check_uplink(job: Job) -> None:
    """A master skips this, since only its workers need a plugin's compressor."""
    compressors.check(job.method.uplink, "method.uplink")


def check_downlink(job: Job) -> None:
    if job.method.downlink not in LOSSLESS_DOWNLINKS:
        compressors.check(job.method.downlink, "method.downlink")


def choose_uplink(job: Job) -> str:
    return _LOCAL_UPLINK if job.local and job.method.uplink == "auto" else job.method.uplink


def choose_downlink(job: Job, uplinks: list[str], fewest_bits: int | None = None) -> str:
    """Decide `auto`: answer low rank in kind, lossless uplinks without loss, and others in size.

    `fewest_bits` is the least `value_bits` of any uplink, where that may not be the job's.
    Only a compressed downlink has a size that `cluster.balance` can fit to the slowest link.
    """
    if job.method.downlink != "auto":
        return job.method.downlink
    if not methods.lookup(job.method.name).cumulative:
        return "exact"
    if "auto" in uplinks:
        return _LOCAL_DOWNLINK if job.local else "auto"
    if all(uplink.startswith("lowrank:") for uplink in uplinks):
        return max(uplinks, key=lambda uplink: (len(uplink), uplink))
    lossless = set(uplinks) == {"dense"} and (fewest_bits or job.method.value_bits or 32) == 32
    return "exact" if lossless and not job.cluster.balance else _MATCHED_DOWNLINK


def amend(job: Job, choices: Choices) -> Job:
    """The same job with some keys changed."""
    amended = validate(as_choices(job) | choices)
    _check_combination(amended)
    return amended


def as_choices(job: Job) -> Choices:
    return flatten(job.model_dump())


def as_toml(job: Job) -> str:
    return tomli_w.dumps(job.model_dump(exclude_none=True))


def _unknown_key(key: str) -> str:
    leaf = key.rpartition(".")[2].lower()
    leaves = {known.rpartition(".")[2]: known for known in KEYS} | {"lr": "step.size"}
    close = [leaves[leaf]] if leaf in leaves else difflib.get_close_matches(key.lower(), KEYS, 1)
    close = close or [leaves[name] for name in difflib.get_close_matches(leaf, leaves, 1)]
    hint = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(KEYS)}"
    return f"unknown setting {key!r}; {hint}"


def _can_fade(job: Job) -> bool:
    return issubclass(methods.lookup(job.method.name), Ef21Sgdm)


def _check_combination(job: Job) -> None:
    name, method, step = job.method.name, methods.lookup(job.method.name), job.step
    _check_local_steps(job)
    if not method.cumulative and job.method.downlink not in (*LOSSLESS_DOWNLINKS, "auto"):
        raise InputError(
            f"{name} keeps no estimate of the gradient to correct, so method.downlink must be "
            f"exact or dense, not {job.method.downlink}"
        )
    if method.carries_step and step.rule != "sgd":
        raise InputError(f"{name} sends steps, not gradients, so step.rule must be sgd")
    if step.fade and not _can_fade(job):
        raise InputError(f"{name} is not of the EF21 family, so step.fade must be 0")
    if step.recovers_gradient and (name not in _PLAIN_MOMENTUM or job.method.init != "zero"):
        raise InputError(
            f"step.rule = {step.rule} needs ĝ to be a plain momentum that starts at zero, so "
            f"method.name must be one of {', '.join(_PLAIN_MOMENTUM)}, with method.init = zero"
        )
    if step.recovers_gradient and step.fade == 1:
        raise InputError(f"step.rule = {step.rule} needs the last ĝ, so step.fade must be below 1")
    if not method.compresses and job.method.uplink != "dense":
        raise InputError(f"{name} is uncompressed, so method.uplink cannot be {job.method.uplink}")
    if name == "neolithic" and job.method.uplink.partition(":")[0] in ("auto", "lowrank"):
        raise InputError("neolithic repeats a sparse message d/K times, so it cannot use low rank")
    if step.schedule in ("linear", "cosine") and job.rounds is None:
        raise InputError(f"step.schedule = {step.schedule} needs rounds, to know where it ends")


def _check_local_steps(job: Job) -> None:
    method, steps = job.method, job.method.local_steps
    if not job.local:
        if steps != 1:
            raise InputError(f"{method.name} plays a round every step, so local_steps must be 1")
        if method.lag is not None:
            raise InputError("method.lag needs method.local_steps")
        return
    if method.lag is not None and (steps == "auto" or method.lag > steps):
        raise InputError("method.lag needs a number of local steps that is at least as large")
    if method.init != "zero":
        raise InputError("local steps send no gradient, so method.init must be zero")
    if job.cluster.balance:
        raise InputError(
            'local steps rule out cluster.balance; method.local_steps = "auto" fits each '
            "worker's steps to its speed instead"
        )
