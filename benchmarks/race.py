"""Race ef21 and its peers to 88% on Fashion-MNIST, over shaped links. Run it as root.

Four workers each hold a quarter of the labels. The clock starts when all are connected, and stops
at the first snapshot that is later found to reach the target on the test set.

A contestant's steps to the target do not depend on the link, so its first heat finds them, with
a longer schedule if the tuned one falls short. A later heat that is bound to pass --limit is cut
off, and its figures are projected from its measured pace and marked with ~.
"""

import argparse
import json
import math
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks import contestants, course, report
from benchmarks.contestants import Contestant
from benchmarks.heat import Heat, Track
from benchmarks.network import UNSHAPED, Link, NetworkError
from benchmarks.processes import Failed
from benchmarks.report import Row

LINKS = ("unshaped", "100", "10", "20+10")
FIELD = (
    *("ef21", "ddp", "ddp+fp16"),
    *("powersgd:2", "powersgd:2+fp16", "powersgd:4", "powersgd:4+fp16", "powersgd:8", "fedavg:4"),
)

_ATTEMPTS = 3
_LENGTHENING = 1.15
_OWN_ALLOWANCE = 4
"""ef21's time is in every ratio, so it may run for longer before it is projected."""
_HEADINGS = {
    "contestant": "Contestant",
    "time": "Seconds to 88%",
    "all": "Every heat",
    "ratio": "× ef21's",
    "steps": "Steps",
    "step_ms": "ms a step",
    "kilobytes_up": "kB a step, up",
    "kilobytes_down": "down",
    "megabytes_to_target": "MB to 88%",
    "worker_cpu_ms": "CPU ms a step, worker",
    "master_cpu_ms": "master",
    "worker_megabytes": "Peak MB, worker",
    "master_megabytes": "master",
}


def first_crossing(heat: Heat) -> int | None:
    reached = (steps for steps, score in (heat.accuracies or {}).items() if score >= course.TARGET)
    return next(reached, None)


def qualify(track: Track, contestant: Contestant) -> Row:
    """Run whole schedules on unshaped links until one reaches the target."""
    for attempt in range(_ATTEMPTS):
        longer = replace(contestant, steps=round(contestant.steps * _LENGTHENING**attempt))
        heat = track.run(longer, UNSHAPED, math.inf)
        row = summarize(longer, UNSHAPED, heat, None)
        if row["steps"]:
            break
        report.progress(f"{longer} ended at {row['best_accuracy']:.2%}")
    return row


def summarize(contestant: Contestant, link: Link, heat: Heat, earlier: Row | None) -> Row:
    pace = heat.pace
    row = {
        "link": str(link),
        "contestant": contestant.name,
        "peer": contestant.is_peer,
        "step_size": contestant.step_size,
        "schedule": contestant.steps,
        "steps": first_crossing(heat),
        "best_accuracy": max(heat.accuracies.values()) if heat.accuracies else None,
        "projected": heat.accuracies is None,
        "step_ms": 1e3 * pace.seconds,
        "kilobytes_up": pace.bytes_up / 1e3,
        "kilobytes_down": pace.bytes_down / 1e3,
        "worker_cpu_ms": 1e3 * pace.worker_cpu,
        "master_cpu_ms": 1e3 * pace.master_cpu or None,
        "worker_megabytes": heat.worker_megabytes,
        "master_megabytes": heat.master_megabytes or None,
    }
    if earlier and row["projected"]:
        row |= {key: earlier[key] for key in ("steps", "best_accuracy")}
    if row["steps"]:
        end = heat.at(row["steps"])
        row["seconds"] = end.seconds
        row["megabytes_to_target"] = (end.bytes_up + end.bytes_down) / 1e6
    return row


def race(
    track: Track, contestant: Contestant, saved: list[Row], given: argparse.Namespace
) -> list[Row]:
    fitting = (row for row in saved if row["contestant"] == contestant.name)
    earlier, rows = next(fitting, None), {}
    if earlier is None:
        rows[UNSHAPED] = earlier = qualify(track, contestant)
    contestant = Contestant(contestant.name, earlier["step_size"], earlier["schedule"])
    for link in given.links:
        if link not in rows:
            limit = given.limit * (1 if contestant.is_peer else _OWN_ALLOWANCE)
            heat = track.run(contestant, link, limit if earlier["steps"] else 0)
            rows[link] = summarize(contestant, link, heat, earlier)
        report.progress(f"{contestant.name}, {link}: {rows[link]['step_ms']:.1f} ms a step")
    return list(rows.values())


def median_heat(heats: list[Row]) -> Row:
    """Of one contestant's heats on one link."""
    ordered = sorted(heats, key=lambda row: row.get("seconds", math.inf))
    times = [report.cell(row["seconds"]) for row in ordered if "seconds" in row]
    return ordered[len(ordered) // 2] | {"all": ", ".join(times) if len(times) > 1 else None}


def standings(link: str, heats: list[Row]) -> str:
    names = dict.fromkeys(row["contestant"] for row in heats)
    rows = [median_heat([row for row in heats if row["contestant"] == name]) for name in names]
    ours = next((row.get("seconds") for row in rows if row["contestant"] == "ef21"), None)
    shown = []
    for row in sorted(rows, key=lambda row: row.get("seconds", math.inf)):
        if "seconds" not in row:
            shown.append(row | {"time": f"never: {row['best_accuracy']:.1%} at best"})
            continue
        time = "~" * row["projected"] + report.cell(row["seconds"])
        shown.append(row | {"time": time, "ratio": ours and row["seconds"] / ours})
    return f"### {link}\n\n{report.table(shown, _HEADINGS)}\n"


def parse() -> argparse.Namespace:
    parser = report.parser("race", __doc__)
    add = parser.add_argument
    add("--contestants", nargs="+", default=FIELD, choices=contestants.tuned(), metavar="NAME")
    add("--links", nargs="+", type=Link.parse, default=list(map(Link.parse, LINKS)),
        help="unshaped, MBIT or MBIT+MS, in each direction of each worker's link")  # fmt: skip
    add("--slow-master", action="store_true", help="give the master a link like the workers'")
    add("--limit", type=float, default=30, help="seconds for a peer; default: 30")
    add("--repeats", type=int, default=1, help="take turns this often, and show median heats")
    add("--steps-from", type=Path, metavar="JSON", help="reuse a race's steps to the target")
    add("--flower-python", type=Path, default=sys.executable, help="an interpreter with flwr")
    add("--data", type=Path, default=course.DATA)
    add("--seed", type=int, default=0)
    given = parser.parse_args()
    if any(name.startswith("fedavg") for name in given.contestants):
        probe = "import importlib.util as u; exit(not u.find_spec('flwr'))"
        if subprocess.run([given.flower_python, "-c", probe]).returncode:
            parser.error("fedavg needs flwr: give --flower-python, or leave it out of the field")
    return given


def main() -> None:
    given = parse()
    torch.set_num_threads(1)
    track = Track(given.data, given.seed, given.flower_python, given.slow_master)
    table = contestants.tuned()
    rows: list[Row] = []
    failures = []
    saved = json.loads(given.steps_from.read_text())["rows"] if given.steps_from else []
    for name in list(given.contestants) * given.repeats:
        try:
            rows += race(track, table[name], saved + rows, given)
        except NetworkError as error:
            sys.exit(str(error))
        except Failed as error:
            report.progress(f"{name} failed: {error}")
            failures.append(name)
    report.save(given.json, rows)
    for link in dict.fromkeys(row["link"] for row in rows):
        print(standings(link, [row for row in rows if row["link"] == link]))
    print(report.machine())
    if failures:
        sys.exit(f"These did not run: {', '.join(failures)}")


if __name__ == "__main__":
    main()
