"""Peak memory of the master and of a worker, against the matching torch optimizer. Linux only.

Run: python benchmarks/memory.py --megabytes 500 --rule adamw --workers 1 3 [--uplink dense]

"Size" is 4 bytes a parameter. The bounds are 5 sizes for the master and 4 sizes over torch's own
optimizer for a worker, each with 512 MB on top. The exit status is 1 if one is exceeded.
"""

import argparse
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WIDTH = 2048
LAYER_BYTES = 4 * WIDTH * (WIDTH + 1)
SLACK_BYTES = 512e6
MASTER_SIZES, WORKER_SIZES = 5, 4


def train(options: argparse.Namespace) -> None:
    import torch
    from torch import nn

    import ef21

    torch.manual_seed(0)
    dtype = getattr(torch, options.dtype)
    layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, dtype=dtype) for _ in range(options.layers))
    if options.role == "worker":
        optimizer = ef21.Optimizer(layers, lr=1e-4, rule=options.rule, uplink=options.uplink)
    elif options.rule == "adamw":
        optimizer = torch.optim.AdamW(layers.parameters(), lr=1e-4)
    else:
        optimizer = torch.optim.SGD(layers.parameters(), lr=1e-4, momentum=0.9)
    for _ in range(options.rounds):
        optimizer.zero_grad()
        activations = torch.randn(2, WIDTH, dtype=dtype)
        for layer in layers:
            activations = activations + 0.1 * layer(activations).tanh()
        activations.square().mean().backward()
        optimizer.step()
    if options.role == "worker":
        optimizer.close()


def start_loop(role: str, **environment: str) -> subprocess.Popen:
    command = [sys.executable, __file__, *sys.argv[1:], "--role", role]
    return subprocess.Popen(command, env=os.environ | environment)


def peak_bytes(processes: list[subprocess.Popen]) -> list[int]:
    """Wait for the processes, and return the most memory that each held, in RAM or in swap."""
    peaks = dict.fromkeys(processes, 0)
    while running := [process for process in processes if process.returncode is None]:
        time.sleep(0.1)
        for process in running:
            status = Path(f"/proc/{process.pid}/status").read_text()
            kibibytes = sum(map(int, re.findall(r"Vm(?:RSS|Swap):\s+(\d+)", status)))
            ended, code, usage = os.wait4(process.pid, os.WNOHANG)
            if ended:
                process.returncode, kibibytes = os.waitstatus_to_exitcode(code), usage.ru_maxrss
            if process.returncode:
                sys.exit(f"{' '.join(process.args)} exited with status {process.returncode}")
            peaks[process] = max(peaks[process], 1024 * kibibytes)
    return list(peaks.values())


def measure_cluster(workers: int, rounds: int) -> tuple[int, int]:
    """The peaks of the master and of its largest worker."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "ef21", "server"]
        command += ["--listen", address, "--out", folder, "--set", f"workers={workers}"]
        processes = [subprocess.Popen(command, stdout=subprocess.DEVNULL)]
        try:
            token = Path(folder, "join.token")
            while not token.exists() and processes[0].poll() is None:
                time.sleep(0.1)
            join = {"EF21_SERVER": address, "EF21_TOKEN": str(token)}
            processes += [start_loop("worker", **join) for _ in range(workers)]
            master, *others = peak_bytes(processes)
        finally:
            for process in processes:
                process.kill()
        summary = json.loads(Path(folder, "summary.json").read_text())
    hashes = {summary["model_sha256"], *(site["model_sha256"] for site in summary["workers"])}
    if (summary["rounds"], summary["resyncs"], len(hashes)) != (rounds, 0, 1):
        sys.exit(f"the run did not end with equal replicas: {summary}")
    return master, max(others)


def compare(options: argparse.Namespace) -> bool:
    size = options.layers * LAYER_BYTES
    (plain,) = peak_bytes([start_loop("torch")])
    print(f"size {size / 1e6:,.0f} MB, {options.dtype}, {options.rule}, uplink {options.uplink}")
    print(f"torch alone: {plain / 1e6:,.0f} MB", flush=True)
    master_bound = MASTER_SIZES * size + SLACK_BYTES
    worker_bound = plain + WORKER_SIZES * size + SLACK_BYTES
    within = True
    for workers in options.workers:
        master, worker = measure_cluster(workers, options.rounds)
        within &= master <= master_bound and worker <= worker_bound
        print(
            f"workers {workers}: master {master / 1e6:,.0f} MB (bound {master_bound / 1e6:,.0f}), "
            f"worker {worker / 1e6:,.0f} MB (bound {worker_bound / 1e6:,.0f}), "
            f"{(worker - plain) / size:.2f} sizes over torch",
            flush=True,
        )
    return within


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=float, default=500)
    parser.add_argument("--rule", choices=["adamw", "sgd"], default="adamw")
    parser.add_argument("--uplink", default="auto")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--workers", type=int, nargs="+", default=[1])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--role", choices=["torch", "worker"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.layers = max(2, round(options.megabytes * 1e6 / LAYER_BYTES))
    if options.role:
        train(options)
    elif not compare(options):
        sys.exit("a bound is exceeded")


if __name__ == "__main__":
    main()
