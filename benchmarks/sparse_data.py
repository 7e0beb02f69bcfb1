"""Time and memory to load and train on a random LIBSVM file of real-sim's shape, and ten times it.

Run: python benchmarks/sparse_data.py
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

ROWS, FEATURES, ENTRIES_PER_ROW = 72_309, 20_958, 52
ROUNDS, BATCH = 200, 128


def write_rows(path: Path) -> None:
    random = np.random.default_rng(0)
    with path.open("w") as stream:
        for row in range(ROWS):
            indices = np.sort(random.choice(FEATURES, ENTRIES_PER_ROW, replace=False)) + 1
            pairs = zip(indices.tolist(), random.random(ENTRIES_PER_ROW).tolist(), strict=True)
            print(row % 2 * 2 - 1, *(f"{index}:{value:.6f}" for index, value in pairs), file=stream)


def peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def measure(path: Path) -> None:
    import sklearn.datasets  # noqa: F401  Imported here, so that it is not timed as loading.
    import torch

    from ef21.common.settings.resolve import resolve
    from ef21.lab.task import Task, agree, load_shard

    torch.set_num_threads(1)
    job = resolve({"task.model": "logistic"}, built_in=True)
    libraries, start = peak_megabytes(), time.process_time()
    shard = load_shard(job, path, None, None)
    task = Task(job, shard, agree(job, {"site": shard.profile}))
    loaded = time.process_time()
    for number in range(ROUNDS):
        task.loss(*task.batch(number, BATCH)).backward()
    trained = time.process_time()
    task.evaluate(final=True)
    print(
        f"{shard.samples:,} rows: loaded in {loaded - start:.1f} s of CPU, "
        f"{(trained - loaded) / ROUNDS * 1e3:.2f} ms a gradient, "
        f"peak {peak_megabytes():.0f} MB of which libraries {libraries:.0f} MB"
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        once, tenfold = Path(folder, "once.libsvm"), Path(folder, "tenfold.libsvm")
        write_rows(once)
        with tenfold.open("wb") as stream:
            stream.writelines(once.read_bytes() for _ in range(10))
        for path in (once, tenfold):
            subprocess.run([sys.executable, __file__, path], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file", nargs="?", type=Path, help="measure this file instead")
    if file := parser.parse_args().file:
        measure(file)
    else:
        main()
