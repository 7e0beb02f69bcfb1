"""What the founding sites settle about their data, so that a row means the same everywhere."""

import math
from collections.abc import Mapping

from pydantic import ValidationError

from ef21.common.errors import InputError
from ef21.common.names import printable
from ef21.common.settings.job import Job
from ef21.common.settings.task import TaskSettings
from ef21.lab.data.codings import check_one_coding
from ef21.lab.data.names import class_key, distinct_classes, listing
from ef21.lab.data.numbering import REMEDY, SHIFTED, likely_shift
from ef21.lab.data.profile import Description, Profile, difference
from ef21.lab.data.ranges import pool
from ef21.lab.data.rows import MAX_CLASSES

METADATA_KEY = "ef21.agreement"
"""Where model.safetensors keeps the agreement."""

_MOST_PIXEL_SCALE_RATIO = 20
_MOST_SHOWN_CLASSES = 10
_LONGEST_SHOWN_CLASS = 24


class Agreement(Description):
    """Enough to rebuild the model and to prepare new rows for it."""

    model: str
    label: str = "label"

    @property
    def input_shape(self) -> tuple[int, ...]:
        """Of one prepared example."""
        if self.kind == "sparse":
            return (self.shape[0] - (not self.zero_based),)
        if self.model in ("logistic", "mlp"):
            return (math.prod(self.shape),)
        if self.kind == "table":
            return (1, math.isqrt(self.shape[0]), math.isqrt(self.shape[0]))
        return self.shape

    def summary(self) -> str:
        """One short line that is safe to print: `3 classes: a, b, c; 13 features`."""
        count = len(self.classes)
        if self.kind == "text":
            return f"{count:,} distinct characters"
        names = ", ".join(map(_shown, self.classes[:_MOST_SHOWN_CLASSES]))
        if count > _MOST_SHOWN_CLASSES:
            names += f" and {count - _MOST_SHOWN_CLASSES:,} more"
        width = math.prod(self.input_shape)
        features = f"{width:,} feature{'s' * (width != 1)}"
        if self.kind == "images":
            features = f"images of {' x '.join(map(str, self.shape))}"
        return f"{count:,} classes: {names}; {features}"

    def positions(self, classes: tuple[str, ...]) -> list[int]:
        """Where each of a file's classes is among the agreed ones, or -1."""
        key = str if self.kind == "text" else class_key
        agreed = {key(name): position for position, name in enumerate(self.classes)}
        return [agreed.get(key(name), -1) for name in classes]

    def misfit(self, site: Profile) -> str | None:
        """Why a site cannot train under this agreement, in words that follow its name."""
        if cause := difference(self, site):
            return cause
        if bool(site.mean) != bool(self.mean):
            return "stores its pixels in another type"
        if site.shape > self.shape:
            return f"uses feature {site.shape[0] - 1}, but the model ends at {self.shape[0] - 1}"
        if cause := self.misnumbering(site.zero_based, site.fingerprint):
            return f"{cause}; {REMEDY}"
        if self.kind == "images" and site.mean:
            scales = sorted(math.hypot(*each.mean, *each.deviation) for each in (self, site))
            if 0 < scales[0] * _MOST_PIXEL_SCALE_RATIO < scales[1]:
                return "has pixels on another scale, as 0 to 1 is to 0 to 255"
        positions = self.positions(site.classes)
        if unknown := [name for name, at in zip(site.classes, positions, strict=True) if at < 0]:
            noun = "characters" if self.kind == "text" else "classes"
            return f"has the {noun} {listing(unknown)}, which are not among {listing(self.classes)}"
        return None

    def misnumbering(self, uses_index_zero: bool, fingerprint: tuple[float, ...]) -> str | None:
        if uses_index_zero and not self.zero_based:
            return "uses index 0, but this run's indices start at 1"
        return SHIFTED if likely_shift(self.fingerprint, fingerprint) else None


def agree(job: Job, profiles: Mapping[str, str]) -> str:
    """The agreement of the founders, given their profiles by name.

    Every worker computes the same text, whatever the order of the profiles.
    """
    settings = job.task
    sites = {
        name: Profile.from_json(profiles[name], f"the data profile of {name!r}")
        for name in sorted(profiles)
    }
    if not sites:
        raise InputError("no worker has described its data")
    (first_name, first), *others = sites.items()
    for name, site in others:
        if cause := difference(first, site):
            raise InputError(f"the data of {name!r} does not match {first_name!r}: it {cause}")
    _check_model(settings.model, first)
    if unmatched := [n for n in first.unmatched if all(n in site.unmatched for _, site in others)]:
        columns = f"; the features are {listing(first.columns, 12)}" if first.columns else ""
        raise InputError(
            f"task.ignore names {listing(unmatched)}, but no site's CSV or TSV file has such a "
            f"column{columns}"
        )
    mean, deviation = _pool_moments([site for site in sites.values() if site.mean])
    largest = max(sites.values(), key=lambda site: site.samples)
    try:
        agreement = Agreement(
            version=1,
            model=settings.model,
            label=settings.label,
            kind=first.kind,
            shape=max(site.shape for site in sites.values()),
            columns=first.columns,
            classes=_settle_classes(settings, sites),
            zero_based=first.kind == "sparse" and _settle_base(settings, sites),
            fingerprint=largest.fingerprint if settings.zero_based is None else (),
            mean=mean,
            deviation=deviation,
            ranges=pool([site.ranges for site in sites.values()]),
        )
    except ValidationError as error:
        raise InputError(f"the sites' data is past a limit: {error.errors()[0]['msg']}") from None
    for name, site in sites.items():
        if cause := agreement.misfit(site):
            raise InputError(f"the data of {name!r} does not fit the run: it {cause}")
    return agreement.as_json()


def _shown(name: str) -> str:
    text = printable(name)
    if len(text) > _LONGEST_SHOWN_CLASS:
        text = f"{text[: _LONGEST_SHOWN_CLASS - 3]}..."
    return f"'{text}'" if "," in text or ";" in text else text


def _check_model(model: str, data: Profile) -> None:
    if (model == "gpt") != (data.kind == "text"):
        raise InputError("task.model = gpt takes text, and no other model does")
    if model in ("cnn", "resnet18"):
        unnamed = data.kind == "table" and data.columns is None
        if data.kind != "images" and not (unnamed and math.sqrt(data.shape[0]).is_integer()):
            raise InputError(
                f"task.model = {model} takes images; use mlp or logistic for this data"
            )


def _settle_classes(settings: TaskSettings, sites: Mapping[str, Profile]) -> tuple[str, ...]:
    spellings = [name for site in sites.values() for name in site.classes]
    if settings.model == "gpt":
        classes = tuple(sorted(set(spellings)))
    elif settings.classes is not None:
        classes = distinct_classes(map(str, settings.classes))
    else:
        classes = distinct_classes(spellings)
        check_one_coding({name: site.classes for name, site in sites.items()})
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise InputError(
            f"a model takes 2 to {MAX_CLASSES:,} classes, and this data has {listing(classes)}"
        )
    return classes


def _settle_base(settings: TaskSettings, sites: Mapping[str, Profile]) -> bool:
    if max(site.shape for site in sites.values()) == (1,) and not any(
        site.zero_based for site in sites.values()
    ):
        raise InputError("no row at any site has a feature")
    from_zero = {name: site.shape[0] for name, site in sites.items() if site.zero_based}
    if settings.zero_based is False and from_zero:
        raise InputError(f"{min(from_zero)!r} uses index 0, but task.zero_based is false")
    if settings.zero_based is not None:
        return settings.zero_based
    if not from_zero:
        return False
    widest = max(from_zero, key=from_zero.__getitem__)
    width = max(site.shape[0] for site in sites.values())
    for name, site in sites.items():
        one_wider = site.shape[0] == width == from_zero[widest] + 1
        if one_wider and likely_shift(sites[widest].fingerprint, site.fingerprint) != 0:
            raise InputError(
                f"{widest!r} uses the indices 0 to {site.shape[0] - 2} and {name!r} uses 1 to "
                f"{site.shape[0] - 1}, as if one counted from 0 and the other from 1. Renumber one "
                "file, or set task.zero_based = true if both count from 0"
            )
    return True


def _pool_moments(sites: list[Profile]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The moments of all sites' rows. Exact sums give the same bits on any machine."""
    total = sum(site.samples for site in sites)
    weights = [site.samples / total for site in sites]
    means, deviations = [], []
    for column in range(len(sites[0].mean) if sites else 0):
        moments = [(site.mean[column], site.deviation[column]) for site in sites]
        origin = min(moments)[0]
        mean = origin + math.fsum(
            w * (m - origin) for w, (m, _) in zip(weights, moments, strict=True)
        )
        variance = math.fsum(
            w * (d * d + (m - mean) * (m - mean))
            for w, (m, d) in zip(weights, moments, strict=True)
        )
        means.append(mean)
        deviations.append(math.sqrt(variance))
    return tuple(means), tuple(deviations)
