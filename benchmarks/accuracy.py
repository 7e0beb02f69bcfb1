"""Measure what ef21's defaults cost in accuracy, and what they save in socket bytes.

To tune, pass --held-out and several --sizes. The step sizes below were found that way.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from benchmarks import accuracy_tasks as tasks
from benchmarks import course
from benchmarks.accuracy_training import train_cluster, train_dense
from ef21.common.settings.choices import Choices, parse_assignments
from ef21.common.settings.job import Job
from ef21.common.settings.resolve import resolve

_COMMON: Choices = {"rounds": 2000, "step.schedule": "linear", "step.warmup": 50}


@dataclass(frozen=True)
class Study:
    load: Callable[[Job, Path, bool], Sequence[Any]]
    score: Callable[[Sequence[Any]], dict[str, float]]
    settings: Choices
    entries: dict[str, Choices]
    """What is compared. `dense` is torch's optimizer, and any other is a cluster."""
    bfloat16: bool = False


def _sizes(dense: float, ours: float) -> dict[str, Choices]:
    return {"dense": {"step.size": dense}, "ef21": {"step.size": ours}}


STUDIES = {
    "mlp": Study(tasks.built_in, tasks.pooled, {"task.model": "mlp"}, _sizes(0.4, 0.4)),
    "cnn": Study(tasks.built_in, tasks.pooled, {"task.model": "cnn"}, _sizes(0.8, 0.8)),
    "gpt": Study(
        tasks.built_in,
        tasks.pooled,
        {"task.model": "gpt", "task.batch": 8, "step.rule": "adamw"},
        _sizes(0.003, 0.0008),
        bfloat16=True,
    ),
    "batchnorm": Study(
        tasks.with_batch_norm,
        tasks.pooled,
        {"task.model": "cnn", "rounds": 1000, "step.size": 0.4},
        {"shuffled": {"task.split": "iid"}, "label": {}},
    ),
    "unequal": Study(tasks.unequal, tasks.by_class, {"workers": 3}, _sizes(0.4, 0.4)),
    "embeddings": Study(
        tasks.texts,
        lambda sites: sites[0].accuracies(),
        {"rounds": 1000, "step.rule": "adamw", "step.size": 0.01},
        {"uncompressed": {"method.uplink": "dense"}, "ef21": {}, "unfaded": {"step.fade": 0.0}},
    ),
}


def measure(
    study: Study, entry: str, changes: Choices, data: Path, *, held_out: bool
) -> dict[str, float]:
    settings = _COMMON | study.settings | study.entries[entry] | changes
    sites = study.load(resolve(settings, built_in=False), data, held_out)
    if entry == "dense":
        train_dense(sites, settings, bfloat16=study.bfloat16)
        return study.score(sites)
    summary = train_cluster(sites, settings, bfloat16=study.bfloat16)
    worst = max(summary.workers, key=lambda worker: sum(worker.wire_bytes))
    return study.score(sites) | {
        "saving": worst.dense_bytes / sum(worst.wire_bytes),
        "down_per_round": max(worker.wire_bytes[1] for worker in summary.workers) / summary.rounds,
        "resyncs": summary.resyncs,
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--only", help="one of the study's entries, such as dense or ef21")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--sizes", type=float, nargs="+", default=[None])
    parser.add_argument("--held-out", action="store_true", help="score on unused training data")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--data", type=Path, default=course.DATA)
    arguments = parser.parse_args(argv)
    study, changes = STUDIES[arguments.study], parse_assignments(arguments.set)
    if arguments.only not in (None, *study.entries):
        parser.error(f"the entries of {arguments.study} are {', '.join(study.entries)}")
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    # In bfloat16 on a CPU, the fused attention's backward pass is slower than the plain one.
    torch.backends.cuda.enable_flash_sdp(False)
    for entry in [arguments.only] if arguments.only else study.entries:
        for size in arguments.sizes:
            label = f"{arguments.study} {entry}" + (f" at {size:g}" if size else "")
            columns = defaultdict(list)
            for seed in arguments.seeds:
                trial = changes | {"seed": seed} | ({"step.size": size} if size else {})
                row = measure(study, entry, trial, arguments.data, held_out=arguments.held_out)
                _show(f"{label}, seed {seed}", row)
                for name, value in row.items():
                    columns[name].append(value)
            if len(arguments.seeds) > 1:
                _show(f"{label}, mean", {name: fmean(values) for name, values in columns.items()})


def _show(label: str, row: dict[str, float]) -> None:
    print(f"{label}:", *(f"{name}={value:.5g}" for name, value in row.items()), flush=True)


if __name__ == "__main__":
    main()
