"""Who races, and the table of their tuned settings."""

import tomllib
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import tomli_w

TUNED = Path(__file__).with_name("tuned.toml")

_HEADER = """\
# `python -m benchmarks.tune` rewrites these rows, and README.md says how far each was searched.
# `steps` is the length of the linear decay.

"""


@dataclass(frozen=True)
class Contestant:
    """Named KIND[:ARGUMENT][+fp16], as in `powersgd:2+fp16`."""

    name: str
    step_size: float
    steps: int
    outer_rate: float | None = None
    outer_momentum: float | None = None

    @property
    def algorithm(self) -> str:
        return self.name.removesuffix("+fp16")

    @property
    def half(self) -> bool:
        return self.name != self.algorithm or self.kind == "diloco"

    @property
    def kind(self) -> str:
        """ef21, ef21-hook, ddp, powersgd, fedavg or diloco."""
        return self.algorithm.partition(":")[0]

    @property
    def argument(self) -> int | str:
        """PowerSGD's rank, DDP's batches in a step, or anyone else's local steps."""
        text = self.algorithm.partition(":")[2] or "1"
        return int(text) if text.isdigit() else text

    @property
    def is_peer(self) -> bool:
        return not self.kind.startswith("ef21")

    @property
    def wraps(self) -> bool:
        """Whether it is `ef21.wrap` around the course's optimizer."""
        return self.name.startswith("ef21:")

    @property
    def batches_a_step(self) -> int:
        return self.argument if self.kind in ("ddp", "fedavg") else 1

    @property
    def rounds(self) -> int:
        """How often a peer averages. DiLoCo stretches or shrinks its rounds to equal lengths."""
        if self.kind != "diloco":
            return self.steps
        return 1 if self.argument == "all" else max(1, round(self.steps / self.argument))


def tuned(course: str) -> dict[str, Contestant]:
    """A contestant in fp16 takes its fp32 twin's row, and the DDP hook takes ef21's."""
    rows = own_rows(course)
    twins = {f"{name}+fp16": row for name, row in rows.items() if row.kind in ("ddp", "powersgd")}
    if "ef21" in rows:
        twins["ef21-hook"] = rows["ef21"]
    return rows | {name: replace(row, name=name) for name, row in twins.items()}


def own_rows(course: str) -> dict[str, Contestant]:
    return {name: Contestant(name, **row) for name, row in _read()[course].items()}


def record(course: str, contestant: Contestant) -> None:
    row = {key: value for key, value in asdict(contestant).items() if value is not None}
    table = _read()
    table[course][row.pop("name")] = row
    TUNED.write_text(_HEADER + tomli_w.dumps(table))


def _read() -> dict[str, dict]:
    return tomllib.loads(TUNED.read_text())
