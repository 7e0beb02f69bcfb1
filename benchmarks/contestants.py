"""Who races, and the table of their tuned settings."""

import tomllib
from dataclasses import dataclass, replace
from pathlib import Path

import tomli_w

TUNED = Path(__file__).with_name("tuned.toml")

_HEADER = """\
# Written by `python -m benchmarks.tune`, from held-out training data.
# `steps` is the length of the linear decay.

"""


@dataclass(frozen=True)
class Contestant:
    """Named KIND[:ARGUMENT][+fp16], as in `powersgd:2+fp16`."""

    name: str
    step_size: float
    steps: int

    @property
    def algorithm(self) -> str:
        return self.name.removesuffix("+fp16")

    @property
    def half(self) -> bool:
        return self.name != self.algorithm

    @property
    def kind(self) -> str:
        """ef21, ef21-hook, ddp, powersgd or fedavg."""
        return self.algorithm.partition(":")[0]

    @property
    def argument(self) -> int:
        """PowerSGD's rank, or FedAvg's local steps in one of its rounds."""
        return int(self.algorithm.partition(":")[2])

    @property
    def is_peer(self) -> bool:
        return not self.kind.startswith("ef21")


def tuned() -> dict[str, Contestant]:
    """A contestant in fp16 takes its fp32 twin's row, and the DDP hook takes ef21's."""
    rows = own_rows()
    twins = {f"{name}+fp16": row for name, row in rows.items() if row.kind in ("ddp", "powersgd")}
    twins["ef21-hook"] = rows["ef21"]
    return rows | {name: replace(row, name=name) for name, row in twins.items()}


def own_rows() -> dict[str, Contestant]:
    return {name: Contestant(name, **row) for name, row in _read().items()}


def record(contestant: Contestant) -> None:
    row = {"step_size": contestant.step_size, "steps": contestant.steps}
    TUNED.write_text(_HEADER + tomli_w.dumps(_read() | {contestant.name: row}))


def _read() -> dict[str, dict]:
    return tomllib.loads(TUNED.read_text())
