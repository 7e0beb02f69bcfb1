"""How a job's workers, and the user's data, are dealt to the sites of docker-compose.yml."""

from collections.abc import Mapping
from typing import NamedTuple

from ef21.common.errors import InputError
from ef21.common.limits import MAX_WORKERS
from ef21.common.settings.choices import Choices

_PLACEHOLDER = "{index}"


class Plan(NamedTuple):
    sites: int
    workers: int
    sites_differ: bool
    """The sites' own batches and uplinks suit the bundled job, and would trample another."""

    @classmethod
    def of(cls, stated: Choices, sites: int) -> "Plan":
        workers = stated.get("workers", sites)
        if type(workers) is not int or not 1 <= workers <= MAX_WORKERS:
            raise InputError(f"workers = {workers!r}: give a number from 1 to {MAX_WORKERS}")
        own_job = any(key.startswith(("task.", "method.", "preset")) for key in stated)
        return cls(sites, workers, sites_differ=not own_job)

    def workers_at(self, site: int, name: str) -> dict[int, str]:
        """The names of a site's workers, by index."""
        indices = enumerate(range(site, self.workers, self.sites), 1)
        return {index: f"{name}-{nth}" if nth > 1 else name for nth, index in indices}


def data_options(environment: Mapping[str, str], index: int | None) -> list[str]:
    """A worker takes shard `index` of the data, unless the file's name holds `{index}`."""
    train, test = (environment.get(key, "") for key in ("EF21_TRAIN", "EF21_TEST"))
    options = [] if index is None or _PLACEHOLDER in train else ["--index", str(index)]
    if not environment.get("EF21_DATA"):
        if train or test:
            raise InputError("EF21_TRAIN and EF21_TEST name files in EF21_DATA, which is not set")
        return options
    if index is not None:
        train, test = (name.replace(_PLACEHOLDER, str(index)) for name in (train, test))
    return [*options, "--data", f"/data/{train}", *["--test-data", f"/data/{test}"] * bool(test)]
