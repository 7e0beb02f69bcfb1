"""Telling files that lack some classes from files that spell the same classes differently."""

from collections.abc import Collection, Mapping
from typing import TypeAlias

from ef21.common.errors import InputError
from ef21.lab.data.names import class_key, distinct_classes, is_numeral, likeness, listing

Classes: TypeAlias = Mapping[str, tuple[str, ...]]
"""By the name of a site or a file."""

_LEAST_ALPHABET = 20
_ANSWERS = {
    **dict.fromkeys(("yes", "y", "true", "t", "positive", "pos"), "yes"),
    **dict.fromkeys(("no", "n", "false", "f", "negative", "neg"), "no"),
}


def check_one_coding(sites: Classes) -> None:
    """Refuse classes that are more likely one set spelled in two ways than two sets."""
    union = distinct_classes(name for classes in sites.values() for name in classes)
    rivals = None
    if all(len(classes) < len(union) for classes in sites.values()):
        rivals = _rival_codings(sites) or _rival_counts(sites, union) or _rival_initials(sites)
    if not rivals:
        cased = any(map(is_alphabet, set(sites.values())))
        if not (pair := rival_spellings(union, cased=cased)):
            return
        rivals = tuple(next(name for name in sites if each in sites[name]) for each in pair)
        sites = {name: tuple(sorted(sites[name], key=lambda c: c not in pair)) for name in rivals}
    found = (f"{name!r} has the classes {listing(sites[name])}" for name in dict.fromkeys(rivals))
    raise InputError(
        f"{' and '.join(found)}. Label the same class alike everywhere, or, if these all differ, "
        "list them in task.classes"
    )


def is_alphabet(classes: Collection[str]) -> bool:
    """Whether these are most of an alphabet in both cases, as in a set of handwriting."""
    letters = [name for name in classes if len(name) == 1 and name.isalpha()]
    return _LEAST_ALPHABET <= len({name.casefold() for name in letters}) < len(letters)


def rival_spellings(classes: Collection[str], *, cased: bool) -> tuple[str, str] | None:
    """Two that likely name one class: `Cat` and `cat`, `yes` and `true`, or `1` and `yes`.

    With `cased`, single letters differ by their case.
    """
    words = {likeness(name) for name in classes if not is_numeral(name)}
    numbers = {class_key(name)[0] for name in classes if is_numeral(name)}
    # Among other classes, T, N and 1 are not answers.
    only_answers = bool(words) and words <= _ANSWERS.keys() and numbers <= {-1, 0, 1}
    first: dict[str, str] = {}
    for name in classes:
        meaning = name if cased and len(name) == 1 else likeness(name)
        if only_answers and is_numeral(name):
            meaning = "yes" if class_key(name)[0] == 1 else "no"
        elif only_answers or len(meaning) > 1:
            meaning = _ANSWERS.get(meaning, meaning)
        if class_key(first.setdefault(meaning, name)) != class_key(name):
            return first[meaning], name
    return None


def _rival_codings(sites: Classes) -> tuple[str, ...] | None:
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


def _rival_counts(sites: Classes, union: tuple[str, ...]) -> tuple[str, ...] | None:
    """Two sites of which one counts 0 to k - 1 and the other 1 to k, where none has 0 and k."""
    last = len(union) - 1
    if last < 2 or [class_key(name)[0] for name in union] != list(range(last + 1)):
        return None
    values = {name: {class_key(each)[0] for each in classes} for name, classes in sites.items()}
    if any({0, last} <= each for each in values.values()):
        return None
    from_zero = {0 in each: name for name, each in values.items() if len(each) == last}
    return (from_zero[True], from_zero[False]) if len(from_zero) == 2 else None


def _rival_initials(sites: Classes) -> tuple[str, ...] | None:
    """Two sites of which one has `B` and `M`, and the other `benign` and `malignant`."""
    first: dict[tuple[frozenset[str], bool], str] = {}
    for name, classes in sites.items():
        initials = frozenset(each[:1].casefold() for each in classes)
        spelled_out = {len(each) > 1 for each in classes}
        if len(initials) > 1 and len(spelled_out) == 1 and all(map(str.isalpha, initials)):
            first.setdefault((initials, True in spelled_out), name)
            if (initials, True) in first and (initials, False) in first:
                return first[initials, False], first[initials, True]
    return None
