"""A step of a real model at a small batch, on loopback, against one process on the pooled batch.

Two workers of one thread each share this machine with their master. The pooled process has two
threads. The clock starts once every process has its optimizer, so the first steps count.
distilgpt2 takes 4 × 64 tokens a worker under bfloat16 autocast and AdamW. It needs `transformers`,
and a text to train on. ResNet-18 takes 8 random images a worker, under SGD with momentum.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

import ef21
from benchmarks import models, processes, report
from benchmarks.report import Row

MODELS = ("distilgpt2", "resnet18")
WAYS = ("pooled", "unconnected", "wrap", "Optimizer", "local")

_WORKERS = 2
_LOCAL_STEPS = 8
_TOKENS = 64
_CHARACTERS = 200_000
"""Of the text. They hold more tokens than a run reads."""
_HEADINGS = {
    "model": "Model",
    "way": "Way",
    "step_ms": "ms a step",
    "ratio": "× the first row's",
    "worker_cpu_ms": "CPU ms a step, worker",
    "master_cpu_ms": "master",
    "closing_seconds": "close(), s",
}


def language_model(data: Path, shares: int) -> tuple[nn.Module, Callable[[], Tensor]]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    model = AutoModelForCausalLM.from_pretrained(name).train()
    tokens = AutoTokenizer.from_pretrained(name)(data.read_text()[:_CHARACTERS])["input_ids"]
    windows = torch.tensor(tokens).unfold(0, _TOKENS, 1)

    def loss() -> Tensor:
        batch = windows[torch.randint(len(windows), (4 * shares,))]
        with torch.autocast("cpu", torch.bfloat16):
            return model(batch, labels=batch).loss

    return model, loss


def optimizer_for(way: str, model: nn.Module, *, adaptive: bool) -> torch.optim.Optimizer:
    """`ef21.Optimizer` gets the converted rate."""
    if way == "Optimizer":
        return ef21.Optimizer(model, 5e-5, rule="adamw") if adaptive else ef21.Optimizer(model, 0.1)
    own: torch.optim.Optimizer
    if adaptive:
        own = torch.optim.AdamW(model.parameters(), 2e-4, fused=True)
    else:
        own = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, fused=True)
    if way == "local":
        return ef21.wrap(model, own, local_steps=_LOCAL_STEPS)
    return ef21.wrap(model, own) if way == "wrap" else own


def take_part(name: str, way: str, index: int, data: Path, steps: int) -> None:
    def pause() -> None:
        print(time.monotonic(), flush=True)
        sys.stdin.readline()

    shares = _WORKERS if way == "pooled" else 1
    torch.set_num_threads(shares)
    if name == "distilgpt2":
        model, loss = language_model(data, shares)
    else:
        workload = models.WORKLOADS[name]
        model = workload.build()
        loss = partial(workload.loss, model, 8 * shares)
    optimizer = optimizer_for(way, model, adaptive=name == "distilgpt2")
    torch.manual_seed(index)
    pause()
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    pause()
    if isinstance(optimizer, ef21.Optimizer):
        optimizer.close()
    pause()


def measure(name: str, way: str, data: Path, steps: int) -> Row:
    count = 1 if way == "pooled" else _WORKERS
    connected = way not in ("pooled", "unconnected")
    with processes.crew() as crew:

        def turn() -> float:
            start = time.monotonic()
            crew.release()
            return max(float(words[0]) for words in crew.gather(count)) - start

        environment: dict[str, object] = {"OMP_NUM_THREADS": _WORKERS // count}
        if connected:
            address, cores = processes.free_address(), len(os.sched_getaffinity(0))
            out = crew.folder / "run"
            command = [processes.EF21, "server", "--listen", address, "--out", out]
            command += processes.assignments({"workers": count})
            crew.start("master", command, None, {"OMP_NUM_THREADS": cores}, speaks=False)
            crew.wait_until((out / "join.token").exists)
            joining = {"server": address, "token": out / "join.token"}
            environment |= processes.ef21_environment(joining)
        command = [sys.executable, "-m", "benchmarks.real_step", "--models", name, "--ways", way]
        for index in range(count):
            arguments = ["--data", data, "--steps", steps, "--as", index]
            crew.start(f"worker{index}", [*command, *arguments], None, environment)
        crew.gather(count)
        before = {each: crew.cpu_seconds(each) for each in crew.processes}
        seconds = turn()
        used = {each: 1e3 * (crew.cpu_seconds(each) - before[each]) / steps for each in before}
        closing = turn()
    report.progress(f"{name}, {way}: {seconds / steps:.3f} s a step")
    return {
        "model": name,
        "way": f"wrap, local_steps={_LOCAL_STEPS}" if way == "local" else way,
        "step_ms": 1e3 * seconds / steps,
        "master_cpu_ms": used.pop("master", None),
        "worker_cpu_ms": sum(used.values()) / count,
        "closing_seconds": closing if connected else None,
    }


def main() -> None:
    parser = report.parser("real_step", __doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="a text, such as tinyshakespeare.txt")
    add("--models", nargs="+", default=MODELS, choices=MODELS)
    add("--ways", nargs="+", default=WAYS, choices=WAYS)
    add("--steps", type=int, default=24)
    add("--as", dest="index", type=int, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.index is not None:
        take_part(*given.models, *given.ways, given.index, given.data, given.steps)
        return
    rows: list[Row] = []
    for name in given.models:
        own = [measure(name, way, given.data, given.steps) for way in given.ways]
        rows += [row | {"ratio": row["step_ms"] / own[0]["step_ms"]} for row in own]
    report.publish(given.json, rows, _HEADINGS)


if __name__ == "__main__":
    main()
