"""Race ef21 and its peers to a course's target, over shaped links. Run it as root.

The clock starts when every worker has its model and data, before it connects. It stops at the
first snapshot of the shared model that is later found to meet the target. On text, only the final
model is scored. A schedule that falls short is run again, longer.

A heat that is bound to pass --limit is cut off, and projected from its measured pace and from the
steps that it needs on unshaped links. Where one exchange alone would pass the limit, a slice of it
is timed, scaled up and added to the unshaped run. Projected figures are marked with ~.
"""

import argparse
import json
import math
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from statistics import fmean

import torch

from benchmarks import contestants, courses, report, targets
from benchmarks.contestants import Contestant
from benchmarks.courses.base import weights_of
from benchmarks.heat import Heat, Track
from benchmarks.network import UNSHAPED, Link, NetworkError
from benchmarks.processes import Failed
from benchmarks.report import Row

_ATTEMPTS = 3
_OWN_ALLOWANCE = 4
"""ef21's time is in every ratio, so it may run for longer before it is projected."""
_RESULT = ("course", "seed", "target", "contestant", "peer", "schedule", "steps", "score")
"""What a projected row takes from the unshaped run."""
_HEADINGS = {
    "contestant": "Contestant",
    "time": "Seconds to the target",
    "all": "Every heat",
    "ratio": "× ef21's best",
    "setup_seconds": "Of which set-up",
    "waiting_percent": "% waiting",
    "steps": "Steps",
    "exchanges": "ef21's rounds",
    "step_ms": "ms a step",
    "kilobytes_up": "kB a step, up",
    "kilobytes_down": "down",
    "megabytes_to_target": "MB a worker, in all",
    "worker_cpu_ms": "CPU ms a step, worker",
    "master_cpu_ms": "master",
    "worker_megabytes": "Peak MB, worker",
    "master_megabytes": "master",
}


@dataclass
class Race:
    """The heats of one seed."""

    track: Track
    target: float
    limit: float
    own_schedules: Sequence[int] | None
    saved: list[Row]
    rows: list[Row]

    def enter(self, contestant: Contestant, link: Link) -> None:
        if contestant.kind in ("ddp", "diloco") and link != UNSHAPED:
            size = weights_of(self.track.course.site(0).model).nbytes // (1 + contestant.half)
            if size / link.bytes_a_second > self.limit:
                self._record(self._from_a_slice(contestant, link, size))
                return
        self._run(contestant, link)

    def rehearse(self, contestant: Contestant) -> None:
        """A short heat, untimed. ef21 compiles its kernels on their first use on a machine."""
        self.track.run(replace(contestant, steps=contestant.steps // 30), UNSHAPED, math.inf)

    def _run(self, contestant: Contestant, link: Link) -> Row:
        """Run ever longer schedules, until one meets the target or is cut off."""
        known = self._known(contestant)
        limit = self.limit * (1 if contestant.is_peer else _OWN_ALLOWANCE)
        if contestant.argument == "auto" or (link == UNSHAPED and not known):
            limit = math.inf
        for steps in self._schedules(contestant, known):
            heat = self.track.run(replace(contestant, steps=steps), link, limit)
            if heat.scores is None:
                result = self._unshaped(contestant)
                row = {key: result[key] for key in _RESULT}
            else:
                row = self._result(contestant, steps, heat.scores)
            self._record(row := row | costs(link, heat, row["steps"]))
            if row["steps"] or row["projected"]:
                break
        return row

    def _schedules(self, contestant: Contestant, known: Row | None) -> Sequence[int]:
        if self.own_schedules and not contestant.is_peer:
            return self.own_schedules
        first = known["schedule"] if known and contestant.argument != "auto" else contestant.steps
        return [round(first * self.track.course.lengthening**n) for n in range(_ATTEMPTS)]

    def _result(self, contestant: Contestant, schedule: int, scores: dict[int, float]) -> Row:
        course = self.track.course
        met = (n for n, score in scores.items() if course.shortfall(score, self.target) <= 0)
        steps = next(met, None)
        stated = (course.name, course.seed, self.target, contestant.name, contestant.is_peer)
        return dict(
            zip(_RESULT, (*stated, schedule, steps, scores[steps or schedule]), strict=True)
        )

    def _from_a_slice(self, contestant: Contestant, link: Link, size: int) -> Row:
        unshaped = self._unshaped(contestant)
        row = {key: unshaped[key] for key in _RESULT} | {"link": str(link), "projected": True}
        if not row["steps"]:
            return row
        setup, exchange = self.track.time_exchange(link, size)
        rounds = replace(contestant, steps=row["steps"]).rounds
        computing = unshaped["seconds"] - unshaped["setup_seconds"]
        return row | {
            "setup_seconds": setup,
            "seconds": setup + computing + rounds * exchange.seconds,
            "megabytes_to_target": rounds * (exchange.bytes_up + exchange.bytes_down) / 1e6,
        }

    def _unshaped(self, contestant: Contestant) -> Row:
        return self._known(contestant) or self._run(contestant, UNSHAPED)

    def _known(self, contestant: Contestant) -> Row | None:
        """Its latest whole run on unshaped links."""
        course = self.track.course
        wanted = {"course": course.name, "seed": course.seed, "target": self.target}
        wanted |= {"contestant": contestant.name, "link": str(UNSHAPED), "projected": False}
        latest_first = reversed(self.saved + self.rows)
        return next((row for row in latest_first if wanted.items() <= row.items()), None)

    def _record(self, row: Row) -> None:
        self.rows.append(row)
        report.progress(
            f"{row['contestant']}, seed {row['seed']}, {row['link']}, {row['schedule']} steps: "
            f"{row['score']:.4f} against {self.target:.4f}, {time_of(row)}"
        )


def costs(link: Link, heat: Heat, steps: int | None) -> Row:
    pace = heat.pace
    row = {
        "link": str(link),
        "projected": heat.scores is None,
        "setup_seconds": heat.marks[0].seconds,
        "heat_seconds": heat.marks[-1].seconds,
        "step_ms": 1e3 * pace.seconds,
        "kilobytes_up": pace.bytes_up / 1e3,
        "kilobytes_down": pace.bytes_down / 1e3,
        "worker_cpu_ms": 1e3 * pace.worker_cpu,
        "master_cpu_ms": 1e3 * pace.master_cpu or None,
        "worker_megabytes": heat.worker_megabytes,
        "master_megabytes": heat.master_megabytes or None,
    }
    if summary := heat.summary:
        waiting = fmean(worker.waiting_seconds for worker in summary.workers)
        row["waiting_percent"] = 100 * waiting / row["heat_seconds"]
        row |= {"exchanges": summary.exchanges, "pace_reason": summary.pace_reason}
    if steps:
        end = heat.at(steps)
        row["seconds"] = end.seconds
        row["megabytes_to_target"] = (end.bytes_up + end.bytes_down) / 1e6
    return row


def time_of(row: Row) -> str:
    if "seconds" in row:
        return "~" * row["projected"] + report.cell(row["seconds"])
    spent = "" if row["projected"] else f" ({report.cell(row['heat_seconds'])} s)"
    return f"not in {row['schedule']:,} steps{spent}"


def median_heat(heats: list[Row]) -> Row:
    """Of one contestant's heats on one link. A seed counts as missed if none of its heats met."""
    met = [row for row in heats if "seconds" in row]
    missed = {row["seed"]: row for row in heats if all(row["seed"] != m["seed"] for m in met)}
    ordered = [*sorted(met, key=lambda row: row["seconds"]), *missed.values()]
    times = ", ".join(map(time_of, ordered))
    return ordered[len(ordered) // 2] | {"all": times if len(ordered) > 1 else None}


def standings(link: str, heats: list[Row]) -> str:
    names = dict.fromkeys(row["contestant"] for row in heats)
    rows = [median_heat([row for row in heats if row["contestant"] == name]) for name in names]
    rows.sort(key=lambda row: row.get("seconds", math.inf))
    ours = next((row.get("seconds") for row in rows if not row["peer"]), None)
    for row in rows:
        row["time"] = time_of(row)
        row["ratio"] = row["seconds"] / ours if ours and "seconds" in row else None
    return f"### {link}\n\n{report.table(rows, _HEADINGS)}\n"


def parse() -> argparse.Namespace:
    parser = report.parser("race", __doc__)
    courses.add_options(parser)
    add = parser.add_argument
    add("--contestants", nargs="+", metavar="NAME", help="rows of tuned.toml, or those with +fp16")
    add("--links", nargs="+", type=Link.parse,
        help="unshaped, MBIT or MBIT+MS, each way: 20+50 has a round trip of 100 ms")  # fmt: skip
    add("--slow-master", action="store_true", help="give the master a link like the workers'")
    add("--limit", type=float, default=30, help="seconds for a peer; default: 30")
    add("--seeds", type=int, nargs="+", default=[0], help="show median heats; default: 0")
    add("--repeats", type=int, default=1, help="take turns this often, and show median heats")
    add("--steps", type=int, nargs="+", help="ef21's schedules, tried until one meets the target")
    add("--steps-from", type=Path, metavar="JSON", help="reuse a race's unshaped runs")
    add("--warm", action="store_true", help="skip the untimed heat that compiles ef21's kernels")
    add("--flower-python", type=Path, default=sys.executable, help="an interpreter with flwr")
    given = parser.parse_args()
    kind, table = courses.COURSES[given.course], contestants.tuned(given.course)
    names = given.contestants or kind.field
    if not set(names) <= set(table):
        parser.error(f"the contestants on {given.course} are {', '.join(table)}")
    if any(name.startswith("fedavg") for name in names):
        probe = "import importlib.util as u; exit(not u.find_spec('flwr'))"
        if subprocess.run([given.flower_python, "-c", probe]).returncode:
            parser.error("fedavg needs flwr: give --flower-python, or leave it out of the field")
    given.contestants = [table[name] for name in names]
    given.links = given.links or list(map(Link.parse, kind.links))
    given.courses = courses.chosen(parser, given)
    return given


def main() -> None:
    torch.set_num_threads(1)
    given = parse()
    saved = json.loads(given.steps_from.read_text())["rows"] if given.steps_from else []
    rows: list[Row] = []
    failures = set()
    cold = set() if given.warm else {entry for entry in given.contestants if not entry.is_peer}
    for course in given.courses:
        track = Track(course, given.flower_python, given.slow_master)
        race = Race(track, targets.target(course), given.limit, given.steps, saved, rows)
        for contestant, link in product(given.contestants * given.repeats, given.links):
            try:
                if contestant in cold:
                    cold.remove(contestant)
                    race.rehearse(contestant)
                race.enter(contestant, link)
            except NetworkError as error:
                sys.exit(str(error))
            except Failed as error:
                report.progress(f"{contestant.name} failed: {error}")
                failures.add(contestant.name)
            report.save(given.json, rows)
    for link in dict.fromkeys(row["link"] for row in rows):
        print(standings(link, [row for row in rows if row["link"] == link]))
    print(report.machine())
    if failures:
        sys.exit(f"These did not run: {', '.join(sorted(failures))}")


if __name__ == "__main__":
    main()
