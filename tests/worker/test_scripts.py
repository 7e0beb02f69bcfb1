"""A user's script as a process of its own, from its start to each way of ending."""

import runpy
import signal
import sys

from cluster import ThreadCluster, assert_replicas_equal, read_summary, wait_for
from own_loops import assert_saved, mlp
from safetensors.torch import load_file

PREAMBLE = """
import os, pathlib, random, time
import numpy, torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
import ef21

index = int(os.environ["EF21_INDEX"])
torch.manual_seed(index), random.seed(index), numpy.random.seed(index)
data = TensorDataset(rows := torch.randn(20, 8), rows[:, :3].argmax(1))
loss_fn = nn.CrossEntropyLoss()
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3))
"""

PLAIN_LOOP = """
optimizer = ef21.Optimizer(model, lr=0.4)      # server= and token= default to the environment
for inputs, labels in loader:
    optimizer.zero_grad()
    loss_fn(model(inputs), labels).backward()
    optimizer.step()                           # one round; the model now holds the shared x
optimizer.close()
"""

KEEP = 'save_file(model.state_dict(), f"worker-{index}.safetensors")\n'


def write(folder, *parts):
    (folder / "train.py").write_text(PREAMBLE + "".join(parts))
    return str(folder / "train.py")


def run_forked(processes, folder, script, workers):
    """Run a script as `ef21 run` would, without the seconds that a new interpreter takes."""
    with ThreadCluster(folder, {"workers": workers}) as cluster:
        join = {f"EF21_{key.upper()}": cluster.keywords()[key] for key in ("server", "token")}
        started = [
            processes.call(runpy.run_path, script, environment=join | {"EF21_INDEX": str(index)})
            for index in range(workers)
        ]
        for process in started:
            process.succeed()
        assert_replicas_equal(cluster.wait())
    return cluster.summary


def kept_model(folder, index):
    model = mlp()
    model.load_state_dict(load_file(folder / f"worker-{index}.safetensors"))
    return model


def test_the_plain_loop_runs_on_a_loader_that_forks(processes, tmp_path):
    loader = "loader = DataLoader(data, 4, shuffle=True, num_workers=2)\n"
    # The fork server's children would otherwise start fork servers of their own.
    forking = "torch.multiprocessing.set_start_method('fork', force=True)\n"
    script = write(tmp_path, forking, loader, PLAIN_LOOP, KEEP)
    assert run_forked(processes, tmp_path / "run", script, 2)["rounds"] == 5
    assert_saved(tmp_path / "run/model.safetensors", mlp, [kept_model(tmp_path, 1)])


def test_one_script_dies_and_the_other_forgets_to_close(processes, tmp_path):
    loop = """
optimizer = ef21.Optimizer(model, lr=0.4)
for inputs, labels in optimizer.batches(DataLoader(data, 4), 6):
    optimizer.zero_grad()
    loss_fn(model(inputs), labels).backward()
    optimizer.step()
    1 / (optimizer.round - 3 * index)
"""
    command = ("--out", "run", "--", sys.executable, write(tmp_path, loop, KEEP))
    # The run would outlast the test if it had to wait out either worker's silence.
    launcher = processes.ef21("run", *command, settings={"workers": 2, "cluster.grace": 1000})
    assert launcher.wait() == 1
    assert "worker-1 failed: ZeroDivisionError\n" in (tmp_path / "run/events.log").read_text()
    assert "the run finished, but worker 1 exited with status 1" in launcher.output
    summary = read_summary(tmp_path / "run")
    hashes = {worker["name"]: worker["model_sha256"] for worker in summary["workers"]}
    assert hashes == {"worker-0": summary["model_sha256"], "worker-1": None}
    assert (summary["status"], summary["rounds"], summary["resyncs"]) == ("done", 6, 0)
    assert_saved(tmp_path / "run/model.safetensors", mlp, [kept_model(tmp_path, 0)])


def test_ctrl_c_and_a_resume_give_the_bits_of_an_unbroken_run(processes, tmp_path):
    loop = """
model[1] = nn.Sequential(nn.Tanh(), nn.Dropout(0.3))
loader = DataLoader(data, 4, shuffle=True)
with ef21.Optimizer(model, lr=0.4) as optimizer:
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.4, total_steps=30)
    for end in (6, 18, 30):
        for inputs, labels in optimizer.batches(loader, end):
            optimizer.zero_grad()
            loss_fn(model(inputs + random.gauss() * numpy.random.randn()), labels).backward()
            optimizer.step()
            scheduler.step()
            while optimizer.round == 12 and os.path.exists("hold"):
                pathlib.Path("held").touch()
                time.sleep(0.01)
"""
    script = write(tmp_path, loop, KEEP)
    whole = run_forked(processes, tmp_path / "whole", script, 1)

    (tmp_path / "hold").touch()
    command = ("run", "--out", "run", "--", sys.executable, script)
    launcher = processes.ef21(*command, settings={"workers": 1})
    wait_for((tmp_path / "held").exists)
    launcher.signal(signal.SIGINT)
    launcher.expect("Stopping")
    (tmp_path / "hold").unlink()
    launcher.fail(1, "stopped after round 12")

    processes.ef21(*command).succeed()
    resumed = read_summary(tmp_path / "run")
    assert_replicas_equal(resumed)
    assert (resumed["rounds"], resumed["model_sha256"]) == (30, whole["model_sha256"])
    assert_saved(tmp_path / "run/model.safetensors", mlp, [kept_model(tmp_path, 0)])
