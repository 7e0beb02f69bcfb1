"""A benchmark's results, as a Markdown table on standard output and as JSON."""

import argparse
import json
import os
import platform
import subprocess
import sys
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeAlias

Row: TypeAlias = dict[str, Any]


def parser(module: str, description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(
        prog=f"python -m benchmarks.{module}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    default = Path("runs", "benchmarks", f"{module}.json")
    made.add_argument("--json", type=Path, default=default, help=f"default: {default}")
    return made


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def table(rows: Sequence[Row], headings: Mapping[str, str]) -> str:
    """The columns that `headings` names. Floats keep three significant digits."""
    lines = [list(headings.values()), ["---"] * len(headings)]
    lines += [[cell(row.get(key)) for key in headings] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"
    if isinstance(value, int):
        return f"{value:,}"
    return "" if value is None else str(value)


def save(path: Path, rows: Sequence[Row]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    results = {"version": 1, "command": sys.orig_argv[1:], "machine": machine(), "rows": rows}
    path.write_text(json.dumps(results, indent=1) + "\n")


def publish(path: Path, rows: Sequence[Row], headings: Mapping[str, str]) -> None:
    save(path, rows)
    print(f"{table(rows, headings)}\n\n{machine()}")


def machine() -> str:
    described = subprocess.run(["lscpu"], capture_output=True, text=True).stdout
    processor = described.partition("Model name:")[2].partition("\n")[0].strip()
    cores, python = len(os.sched_getaffinity(0)), platform.python_version()
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "grpcio"))
    return f"{cores} cores of {processor or platform.machine()}, Python {python}, {packages}"
