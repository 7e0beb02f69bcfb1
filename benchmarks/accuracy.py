"""Measure what ef21's defaults cost in accuracy, and what they save in socket bytes.

To tune, pass --held-out and several --sizes. The step sizes below were found that way, but
for distilgpt2's, which are a usual rate and a quarter of it.
"""

import argparse
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

import ef21
from benchmarks import accuracy_tasks as tasks
from benchmarks.accuracy_training import train_cluster, train_dense
from benchmarks.courses import mlp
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
    """What is compared. `dense` is torch's optimizer, `wrap` is a cluster that wraps it, and any
    other is a cluster of `ef21.Optimizer`."""
    bfloat16: bool = False

    def measure(
        self, entry: str, settings: Choices, data: Path, held_out: bool
    ) -> dict[str, float]:
        sites = self.load(resolve(settings, built_in=False), data, held_out)
        if entry == "dense":
            train_dense(sites, settings, bfloat16=self.bfloat16)
            return self.score(sites)
        summary = train_cluster(sites, settings, bfloat16=self.bfloat16, wrap=entry == "wrap")
        worst = max(summary.workers, key=lambda worker: sum(worker.wire_bytes))
        down = max(worker.wire_bytes[1] for worker in summary.workers)
        return self.score(sites) | {
            "saving": worst.dense_bytes / sum(worst.wire_bytes),
            "down_per_round": down / summary.rounds,
            "resyncs": summary.resyncs,
        }


@dataclass(frozen=True)
class Simulated:
    """A study of built-in jobs in the simulator, which costs less than a cluster."""

    settings: Choices
    entries: dict[str, Choices]

    def measure(
        self, entry: str, settings: Choices, data: Path, held_out: bool
    ) -> dict[str, float]:
        if held_out:
            sys.exit("the simulator scores on the test set, so this study takes no --held-out")
        once = {"task.evaluate_every": settings["rounds"]}
        return {"test_accuracy": ef21.simulate(once | settings, data=data).summary.test_accuracy}


def _sizes(dense: float, ours: float) -> dict[str, Choices]:
    return {
        "dense": {"step.size": dense},
        "ef21": {"step.size": ours},
        "wrap": {"step.size": dense},
    }


def _local_steps(model: str, size: float) -> Simulated:
    """On each split, a round every step against 8 local steps in 1.6 times as many."""
    entries = {
        f"{split.partition(':')[0]}-{local_steps}": {
            "task.split": split,
            "method.local_steps": local_steps,
            "rounds": steps,
        }
        for split in ("label", "dirichlet:0.1")
        for local_steps, steps in ((1, 2000), (8, 3200))
    }
    return Simulated({"task.model": model, "step.size": size, "method.uplink": "auto"}, entries)


STUDIES: dict[str, Study | Simulated] = {
    "mlp": Study(tasks.built_in, tasks.pooled, {"task.model": "mlp"}, _sizes(0.4, 0.4)),
    "cnn": Study(tasks.built_in, tasks.pooled, {"task.model": "cnn"}, _sizes(0.8, 0.8)),
    "gpt": Study(
        tasks.built_in,
        tasks.pooled,
        {"task.model": "gpt", "task.batch": 8, "step.rule": "adamw"},
        _sizes(0.003, 0.0008),
        bfloat16=True,
    ),
    "distilgpt2": Study(
        tasks.fine_tune,
        tasks.held_out_loss,
        {"workers": 2, "rounds": 96, "task.batch": 4, "step.rule": "adamw", "step.warmup": 8},
        _sizes(0.0002, 0.00005),
    ),
    "mlp-local": _local_steps("mlp", 0.4),
    "cnn-local": _local_steps("cnn", 0.8),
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


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--only", nargs="+", help="some of the study's entries, such as dense")
    parser.add_argument("--length", type=float, default=1, help="times every entry's steps")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--sizes", type=float, nargs="+", default=[None])
    parser.add_argument("--held-out", action="store_true", help="score on unused training data")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--data", type=Path, default=mlp.DATA)
    arguments = parser.parse_args(argv)
    study, changes = STUDIES[arguments.study], parse_assignments(arguments.set)
    if not set(arguments.only or ()) <= set(study.entries):
        parser.error(f"the entries of {arguments.study} are {', '.join(study.entries)}")
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    # In bfloat16 on a CPU, the fused attention's backward pass is slower than the plain one.
    torch.backends.cuda.enable_flash_sdp(False)
    for entry in arguments.only or study.entries:
        settings = _COMMON | study.settings | study.entries[entry] | changes
        settings["rounds"] = round(settings["rounds"] * arguments.length)
        for size in arguments.sizes:
            label = f"{arguments.study} {entry}" + (f" at {size:g}" if size else "")
            columns = defaultdict(list)
            for seed in arguments.seeds:
                trial = settings | {"seed": seed} | ({"step.size": size} if size else {})
                row = study.measure(entry, trial, arguments.data, arguments.held_out)
                _show(f"{label}, seed {seed}", row)
                for name, value in row.items():
                    columns[name].append(value)
            if len(arguments.seeds) > 1:
                _show(f"{label}, mean", {name: fmean(values) for name, values in columns.items()})


def _show(label: str, row: dict[str, float]) -> None:
    print(f"{label}:", *(f"{name}={value:.5g}" for name, value in row.items()), flush=True)


if __name__ == "__main__":
    main()
