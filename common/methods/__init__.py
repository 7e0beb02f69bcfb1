"""The workers' side of each algorithm, by the name that `method.name` takes."""

import difflib
from collections.abc import Callable
from typing import TypeVar

from ef21.common.errors import InputError
from ef21.common.methods import beer, classic, ef21, ideal
from ef21.common.methods.base import Channel, Method, Observation

__all__ = ["Channel", "Method", "Observation", "lookup", "names", "register"]

_MethodClass = TypeVar("_MethodClass", bound=type[Method])

_METHODS: dict[str, type[Method]] = {
    "ef21-sgdm": ef21.Ef21Sgdm,
    "ef21-sgd": ef21.Ef21Sgd,
    "ef21-sgd2m": ef21.Ef21Sgd2m,
    "ef21-sgdm-abs": ef21.Ef21SgdmAbs,
    "ef21-storm": ef21.Ef21Storm,
    "ef21-local": classic.Ef21Local,
    "sgdm": ef21.Sgdm,
    "ef14-sgd": classic.Ef14Sgd,
    "neolithic": classic.Neolithic,
    "sgd": classic.Sgd,
    "ef21-sgd-ideal": ideal.Ef21SgdIdeal,
    "ef21-sgdm-ideal": ideal.Ef21SgdmIdeal,
    "beer": beer.Beer,
}


def names() -> list[str]:
    return list(_METHODS)


def lookup(name: str) -> type[Method]:
    if name in _METHODS:
        return _METHODS[name]
    close = difflib.get_close_matches(name.lower(), _METHODS, 1, cutoff=0.8)
    hint = f"did you mean {close[0]}?" if close else f"the methods are {', '.join(_METHODS)}."
    raise InputError(f"unknown method {name!r}; {hint} A method of your own needs --plugin FILE.py")


def register(name: str) -> Callable[[_MethodClass], _MethodClass]:
    """A class decorator that offers a `Method` under `name`."""

    def add(method: _MethodClass) -> _MethodClass:
        if not (isinstance(method, type) and issubclass(method, Method)):
            raise InputError(f"the method {name!r} must be a subclass of Method")
        if method.__abstractmethods__:
            missing = " and ".join(sorted(method.__abstractmethods__))
            raise InputError(f"the method {name!r} must define {missing}")
        # A notebook may run one definition twice.
        known = _METHODS.get(name, method)
        if (known.__module__, known.__qualname__) != (method.__module__, method.__qualname__):
            raise InputError(f"there is already a method named {name!r}")
        _METHODS[name] = method
        return method

    return add
