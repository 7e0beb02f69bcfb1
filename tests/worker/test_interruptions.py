"""Scripts that exit early or are preempted, and notebooks whose cells are run again."""

import copy
import signal
import threading
from textwrap import indent

import pytest
import torch
from cluster import PATIENCE, ThreadCluster, assert_replicas_equal, wait_for
from own_loops import build, mlp, on_thread, take_steps, twins
from scripts import interact, run_script
from torch import nn

import ef21
from ef21.worker.transport.link import Link

MAKE = """
import multiprocessing, os, pathlib, signal, sys, time
import torch, ef21
torch.manual_seed(0)
model = torch.nn.Linear(8, 3)
optimizer = ef21.Optimizer(model, lr=0.1, out=os.environ.get("OUT"), name=os.environ.get("NAME"))
"""
LOOP = """
for _ in {batches}:
    optimizer.zero_grad()
    model(torch.randn(4, 8)).square().mean().backward()
    optimizer.step()
    if optimizer.round == 5 and not os.path.exists(flag := "once" + os.environ["EF21_INDEX"]):
        pathlib.Path(flag).touch()
        {event}
print("finished after", optimizer.round)
"""


def loop(event="pass", batches="optimizer.batches([None], 12)"):
    return LOOP.format(event=event, batches=batches)


def start(processes, cluster, function, *arguments, index=0, out=None):
    keywords = cluster.keywords(index)
    environment = {
        f"EF21_{key.upper()}": str(keywords[key]) for key in ("server", "token", "index")
    }
    return processes.call(
        function, *arguments, environment=environment | ({"OUT": out} if out else {})
    )


def run(processes, folder, script, workers=1):
    with ThreadCluster(processes.folder / folder, {"workers": workers}) as cluster:
        started = [
            start(processes, cluster, run_script, script, index=index, out=f"{folder}-{index}")
            for index in range(workers)
        ]
        cluster.statuses = [process.wait() for process in started]
        cluster.output = started[0].output
        if not cluster.said("lost its connection"):
            cluster.wait()
    assert "Traceback" not in cluster.output, cluster.output
    return cluster


def test_scripts_that_exit_short_of_their_end_stop_the_run_and_resume_it(processes):
    script = MAKE + loop("sys.exit(1)")
    stopped = run(processes, "run", script, 2)
    assert (stopped.summary["status"], stopped.summary["rounds"]) == ("stopped", 5)
    assert stopped.statuses == [1, 1]
    assert stopped.folder.model.exists()
    resumed, whole = (run(processes, name, script, 2).summary for name in ("run", "whole"))
    assert_replicas_equal(resumed)
    assert (resumed["status"], resumed["model_sha256"]) == ("done", whole["model_sha256"])


@pytest.mark.parametrize(
    "script",
    [loop("break") + "optimizer.close()", loop("break", "range(12)"), loop() + "sys.exit(1)"],
    ids=["closed", "no stated end", "after the end"],
)
def test_other_endings_are_done(processes, script):
    assert run(processes, "run", MAKE + script).summary["status"] == "done"


TERMINATE = "os.kill(os.getpid(), signal.SIGTERM)"
IMPATIENT = "import ef21.worker.adapters.open_sessions as sessions; sessions._STEP_SECONDS = 0.05\n"


def test_sigterm_saves_the_state_and_changes_no_bit(processes, tmp_path):
    script = MAKE + loop(TERMINATE)
    assert run(processes, "run", script).statuses == [1]
    assert (tmp_path / "run-0/state.safetensors").exists()
    resumed, whole = (run(processes, name, script).summary for name in ("run", "whole"))
    assert (resumed["status"], resumed["model_sha256"]) == ("done", whole["model_sha256"])


def finally_closing(script):
    return f"try:{indent(script, '    ')}finally:\n    optimizer.close()\n"


@pytest.mark.parametrize("wrap", [str, finally_closing])
def test_sigterm_does_not_wait_for_a_long_step(processes, tmp_path, wrap):
    script = IMPATIENT + MAKE + wrap(loop(f"{TERMINATE}; time.sleep(1000)"))
    stopped = run(processes, "run", script)
    assert (stopped.statuses, stopped.summary["status"]) == ([1], "stopped")
    assert (tmp_path / "run-0/state.safetensors").exists()


def test_sigterm_just_before_closing_is_no_success(processes):
    script = MAKE + loop(batches="range(3)") + f"{TERMINATE}; optimizer.close()"
    assert run(processes, "run", script).statuses == [1]


def test_sigterm_lets_the_script_clean_up(processes):
    script = (
        IMPATIENT + MAKE + finally_closing(loop(TERMINATE)) + "    time.sleep(0.3); print('tidy')"
    )
    assert "tidy" in run(processes, "run", script).output


@pytest.mark.parametrize(
    ("event", "rounds"),
    [
        ("interrupt_once(ef21.common.algorithm.replica.Replica, 'advance')", 6),
        ("raise KeyboardInterrupt", 5),
    ],
)
def test_closing_after_ctrl_c_does_not_make_the_run_done(processes, event, rounds):
    with ThreadCluster(processes.folder / "run", {"workers": 1}) as cluster:
        script = start(processes, cluster, interact, [MAKE + finally_closing(loop(event))])
        script.wait()
    assert (cluster.summary["status"], cluster.summary["rounds"]) == ("stopped", rounds)
    assert "outside the optimizer" not in script.output


def test_sigterm_is_left_to_the_scripts_own_handler_and_still_ends_its_children(processes):
    own = "import signal; signal.signal(signal.SIGTERM, lambda *_: print('mine'))\n"
    assert "mine\nfinished after 12" in run(processes, "own", own + MAKE + loop(TERMINATE)).output
    child = "child = multiprocessing.get_context('fork').Process(target=time.sleep, args=[1000])\n"
    ending = (
        "child.start(); time.sleep(0.3); child.terminate(); child.join(); print(child.exitcode)"
    )
    assert f"{-signal.SIGTERM}\n" in run(processes, "forks", MAKE + child + ending).output


@pytest.mark.parametrize("rerun", ["loop", "cell"])
@pytest.mark.parametrize("where", ["waiting", "applying", "own code"])
@pytest.mark.parametrize("batches", ["optimizer.batches([None], 10**6)", "range(10**6)"])
def test_an_interrupted_cell_trains_on_when_run_again(processes, tmp_path, rerun, where, batches):
    event = {
        "waiting": "pass",
        "applying": "interrupt_once(ef21.common.algorithm.replica.Replica, 'advance')",
        "own code": "raise KeyboardInterrupt",
    }[where]
    ending = "    if optimizer.round >= resumed_at + 5: optimizer.close(); break"
    again = "resumed_at = optimizer.round" + loop(f"pass\n{ending}", batches)
    cells = [MAKE + loop(event, batches), again if rerun == "loop" else MAKE + again]

    def partner(model, index, join):
        with join(lr=0.1) as optimizer:
            while notebook.running:
                if where == "waiting" and optimizer.round == 6:
                    wait_for(lambda: cluster.latest and cluster.latest.waiting_for == ["worker-1"])
                    notebook.signal(signal.SIGINT)
                    notebook.expect("KeyboardInterrupt")
                take_steps(optimizer, model, index, 1)

    with ThreadCluster(tmp_path / "run", {"workers": 2, "cluster.grace": 1000.0}) as cluster:
        notebook = start(processes, cluster, interact, cells, out="site")
        cluster.start(on_thread(partner, twins(lambda: nn.Linear(8, 3))), 1).result(PATIENCE)
        site = cluster.wait()["workers"][0]
    assert notebook.output.count("Traceback") == 1, notebook.output
    assert f"finished after {site['round']}" in notebook.output
    assert site["round"] >= 10
    assert bool(site["missing_rounds"][:-1]) <= (rerun == "cell" or where == "applying")
    assert site["resyncs"] == 0


def test_a_cell_that_names_its_worker_can_be_run_again(processes):
    named = "import os; os.environ['NAME'] = 'ward'" + MAKE
    with ThreadCluster(processes.folder / "run", {"workers": 1}) as cluster:
        cells = [named + loop("raise KeyboardInterrupt"), named + loop()]
        notebook = start(processes, cluster, interact, cells)
        notebook.expect("finished after 12")
        notebook.wait()
        assert [worker["name"] for worker in cluster.wait()["workers"]] == ["ward"]


def test_a_step_after_an_early_close_does_not_call_the_run_ended(tmp_path):
    def loop(model, index, join):
        with join(lr=0.1) as optimizer:
            take_steps(optimizer, model, index, 2)
        with pytest.raises(ef21.RunEnded, match="left the run after 2 rounds; make a new one"):
            optimizer.step()

    with ThreadCluster(tmp_path, {"workers": 1, "rounds": 9}) as cluster:
        cluster.train(on_thread(loop, [build(mlp)]))


def test_a_second_optimizer_on_one_folder_is_told_of_the_first(tmp_path):
    def loop(model, index, join):
        with join(lr=0.1, out=tmp_path / "site"), pytest.raises(ef21.InputError) as refusal:
            join(lr=0.1, out=tmp_path / "site")
        refusal.match("this thread already has an open optimizer")

    with ThreadCluster(tmp_path / "run", {"workers": 1}) as cluster:
        cluster.train(on_thread(loop, [build(mlp)]))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_fault_in_the_stand_in_does_not_block_the_next_step(tmp_path, monkeypatch):
    struck = threading.Event()

    def look_after(_):
        struck.set()
        raise ZeroDivisionError

    def loop(model, index, join):
        with join(lr=0.1) as optimizer:
            assert struck.wait(PATIENCE)
            take_steps(optimizer, model, index, 2)

    monkeypatch.setattr(Link, "mend", look_after)
    with ThreadCluster(tmp_path, {"workers": 1, "cluster.grace": 2.0}) as cluster:
        cluster.train(on_thread(loop, [build(mlp)]))
    assert cluster.summary["rounds"] == 2


def test_batch_norm_obeys_train_again_after_an_exception_and_in_a_copy(tmp_path):
    def loop(model, index, join):
        generator = torch.Generator().manual_seed(index)
        with pytest.raises(KeyboardInterrupt), join(lr=0.01) as optimizer:  # noqa: PT012
            for _ in optimizer.batches([None], 120):
                optimizer.zero_grad()
                model(torch.randn(32, 4, generator=generator) + 3 * index).square().sum().backward()
                optimizer.step()
            held = model.train()[1].training, copy.deepcopy(model).train()[1].training
            raise KeyboardInterrupt
        return *held, model.train()[1].training

    models = twins(lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    with ThreadCluster(tmp_path, {"workers": 2}) as cluster:
        futures = [cluster.start(on_thread(loop, models), index) for index in range(2)]
        assert [future.result(PATIENCE) for future in futures] == [(False, True, True)] * 2
