"""Telling files that lack some classes from files that spell the same classes differently."""

from collections.abc import Mapping
from typing import TypeAlias

from ef21.common.errors import InputError
from ef21.lab.data.names import class_key, distinct_classes, is_numeral, likeness, listing

Classes: TypeAlias = Mapping[str, tuple[str, ...]]
"""By the name of a site or a file."""


def check_one_coding(sites: Classes) -> None:
    """Refuse classes that are more likely one set spelled in two ways than two sets."""
    union = distinct_classes(name for classes in sites.values() for name in classes)
    if any(len(classes) == len(union) for classes in sites.values()):
        return
    if rivals := _rival_codings(sites) or _rival_spellings(sites):
        one, other = (f"{name!r} has the classes {listing(sites[name])}" for name in rivals)
        raise InputError(
            f"{one} and {other}. Label the same class alike everywhere, or, if these all "
            "differ, list them in task.classes"
        )


def _rival_codings(sites: Classes) -> tuple[str, str] | None:
    """Two sites of which one has ±1 and the other 0/1 or 1/2, or numbers against words."""
    first: dict[str, str] = {}
    for name, classes in sites.items():
        values = {class_key(each)[0] for each in classes if is_numeral(each)}
        codings = {
            "signs": values == {-1, 1},
            "counts": values in ({0, 1}, {1, 2}),
            "numbers": len(values) == len(classes),
            "words": not values,
        }
        first = {coding: name for coding in codings if codings[coding]} | first
    for one, other in (("signs", "counts"), ("numbers", "words")):
        if one in first and other in first:
            return first[one], first[other]
    return None


def _rival_spellings(sites: Classes) -> tuple[str, str] | None:
    """Two sites of which one has `Cat` and only the other `cat`."""
    first: dict[str, str] = {}
    keys = {name: set(map(class_key, classes)) for name, classes in sites.items()}
    for name, classes in sites.items():
        for spelling in classes:
            earlier = first.setdefault(likeness(spelling), name)
            if class_key(spelling) not in keys[earlier]:
                return earlier, name
    return None
