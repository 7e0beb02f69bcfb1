"""The main job, through the commands that users type."""

import csv
import signal
import stat
import sys
import tomllib

import psutil
import pytest
from cluster import assert_replicas_equal, read_ledger, read_summary, wait_for
from relay import Relay
from safetensors.torch import load_file

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts sockets' bytes")


def test_plain_run_learns_the_digits_and_leaves_its_results(processes, tmp_path):
    output = processes.ef21("run").succeed()
    (folder,) = (tmp_path / "runs").iterdir()
    summary = read_summary(folder)
    assert summary["rounds"] == 500
    assert summary["test_accuracy"] >= 0.95
    assert_replicas_equal(summary, 4)
    assert "fewer bytes than dense" in output
    assert "\x1b" not in output

    job = tomllib.loads((folder / "job.toml").read_text())
    assert (job["method"]["uplink"], job["step"]["size"]) == ("topk:1%", 0.4)
    weights = load_file(folder / "model.safetensors")
    assert sorted(t.shape for t in weights.values() if t.ndim == 2) == [
        (10, 128),
        (128, 256),
        (256, 64),
    ]
    with (folder / "metrics.csv").open() as file:
        final = [r for r in csv.DictReader(file) if (r["round"], r["name"]) == ("500", "loss")]
    assert {row["worker"] for row in final} == {"pooled", *(f"worker-{i}" for i in range(4))}

    secret = (folder / "join.token").read_text().strip()
    assert secret not in output + (folder / "events.log").read_text()
    for name in ("join.token", "master.key"):
        assert stat.S_IMODE((folder / name).stat().st_mode) == 0o600


def test_one_seed_gives_the_same_bits_and_no_run_overwrites_another(processes, tmp_path):
    for seed in (1, 1, 2):
        processes.ef21("run", settings={"rounds": 40, "seed": seed}).succeed()
    first, again, other = map(read_summary, sorted((tmp_path / "runs").iterdir()))
    assert first["model_sha256"] == again["model_sha256"] != other["model_sha256"]

    processes.ef21("run", "--out", "kept", settings={"rounds": 5}).succeed()
    assert (tmp_path / "kept/job.toml").exists()
    before = {path: path.read_bytes() for path in (tmp_path / "kept").glob("*.*")}
    processes.ef21("run", "--out", "kept", settings={"rounds": 5}).fail(2, "finished after 5")
    processes.ef21("run", "--out", "kept", settings={"seed": 3}).fail(2, "with seed = 0")
    assert before == {path: path.read_bytes() for path in before}


def test_a_finished_run_trains_further_when_rounds_is_raised(processes, tmp_path):
    processes.ef21("run", "--out", "run", settings={"rounds": 5}).succeed()
    processes.ef21("run", "--out", "run", settings={"rounds": 12}).succeed()
    summary = read_summary(tmp_path / "run")
    assert summary["rounds"] == 12
    assert_replicas_equal(summary)


def test_a_finished_run_stays_finished_if_its_further_training_is_refused(processes, tmp_path):
    processes.ef21("run", "--out", "run", settings={"rounds": 5}).succeed()
    names = ("summary.json", "status.json", "job.toml", "checkpoint.safetensors")
    before = [(tmp_path / "run" / name).read_bytes() for name in names]
    (tmp_path / "other.csv").write_text("a,label\n" + "".join(f"{i},{i % 4}\n" for i in range(40)))
    arguments = ("run", "--out", "run", "--data", "other.csv")
    processes.ef21(*arguments, settings={"rounds": 12}).fail(2, "other.csv")
    assert [(tmp_path / "run" / name).read_bytes() for name in names] == before


def test_git_is_told_to_ignore_the_secrets(processes, tmp_path):
    processes.server({"workers": 1})
    assert (tmp_path / "master/.gitignore").read_text().split() == ["master.key", "join.token"]


def test_ten_workers_train_the_papers_logistic_regression_on_mnist(processes, shared):
    settings = {"workers": 10, "rounds": 300, "task.model": "logistic", "method.uplink": "topk:10"}
    master = processes.server(settings | {"preset": "paper", "step.size": 2**-4})
    data = shared / "data/mnist"
    workers = [processes.worker(master, "--data", data, "--index", i) for i in range(10)]
    for process in (*workers, master):
        process.succeed()
    summary = read_summary(master.folder)
    assert_replicas_equal(summary, 10)
    assert sum(worker["samples"] for worker in summary["workers"]) == 60_000
    assert summary["test_accuracy"] > 0.6


@linux_only
def test_the_ledger_agrees_with_a_relay_that_counts_bytes(processes, tmp_path):
    master = processes.server({"workers": 2, "rounds": 60})
    with Relay(master.port) as first, Relay(master.port) as second:
        relays = {"worker-0": first, "worker-1": second}
        workers = [
            processes.worker(master, "--index", index, "--out", name, address=relay.address)
            for index, (name, relay) in enumerate(relays.items())
        ]
        for process in (*workers, master):
            process.succeed()
        first.drain()
        second.drain()
    ledger = read_ledger(master.folder)
    assert {row["kind"] for row in ledger} == {"setup", "round", "evaluation", "control"}
    for worker in read_summary(master.folder)["workers"]:
        name = worker["name"]
        for direction, counted in relays[name].counted.items():
            assert worker[f"socket_bytes_{direction}"] == pytest.approx(counted, rel=0.002)
            for book in (ledger, read_ledger(tmp_path / name)):
                rows = [r for r in book if (r["worker"], r["direction"]) == (name, direction)]
                assert sum(int(r["socket_bytes"]) for r in rows) == pytest.approx(
                    counted, rel=0.005
                )
                assert [int(r["round"]) for r in rows if r["kind"] == "round"] == [*range(1, 61)]
                payload = sum(int(r["value_bytes"]) + int(r["index_bytes"]) for r in rows)
                assert payload == worker[f"payload_bytes_{direction}"]
                assert payload < sum(int(r["message_bytes"]) for r in rows) < counted


def test_ctrl_c_keeps_the_results_and_the_run_resumes_with_the_same_bits(processes, tmp_path):
    settings = {"rounds": 400, "workers": 3, "method.uplink": "lowrank:2", "step.size": 0.1}
    processes.ef21("run", "--out", "whole", settings=settings).succeed()
    launcher = processes.ef21("run", "--out", "cut", settings=settings)
    wait_for(lambda: any(row["kind"] == "round" for row in read_ledger(tmp_path / "cut")))
    children = psutil.Process(launcher.pid).children(recursive=True)
    launcher.signal(signal.SIGINT)
    launcher.fail(1, "stopped after round")
    assert len(children) == 3
    assert not any(child.is_running() for child in children)
    stopped = read_summary(tmp_path / "cut")
    assert stopped["status"] == "stopped"
    assert 0 < stopped["rounds"] < 400
    assert (tmp_path / "cut/model.safetensors").exists()

    processes.ef21("run", "--out", "cut").succeed()
    resumed = read_summary(tmp_path / "cut")
    assert_replicas_equal(resumed)
    assert resumed["model_sha256"] == read_summary(tmp_path / "whole")["model_sha256"]


@linux_only
def test_run_listens_on_loopback_only_and_its_workers_die_with_it(processes):
    launcher = processes.ef21("run", settings={"rounds": 10**6, "workers": 2})
    launcher.expect("2 of 2")
    process = psutil.Process(launcher.pid)
    listening = [c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"]
    assert [ip.removeprefix("::ffff:") for ip in listening] == ["127.0.0.1"]
    children = process.children()
    launcher.kill()
    wait_for(lambda: all(not c.is_running() or c.status() == "zombie" for c in children))


def test_workers_may_start_first_and_differ_in_their_local_keys(processes):
    master = processes.server({"workers": 2, "rounds": 20})
    master.kill()
    local = {"method.uplink": "sign", "task.batch": 8}
    workers = [processes.worker(master), processes.worker(master, settings=local)]
    workers[0].expect("waiting up to")
    master = processes.server({"workers": 2, "rounds": 20}, port=master.port)
    for process in (*workers, master):
        process.succeed()
    summary = read_summary(master.folder)
    assert_replicas_equal(summary)
    assert {worker["uplink"] for worker in summary["workers"]} == {"sign", "topk:1%"}
    assert {worker["name"] for worker in summary["workers"]} == {"worker-0", "worker-1"}


def test_plain_text_needs_the_flag_on_both_sides(processes):
    master = processes.server({"workers": 1, "rounds": 3}, "--insecure")
    processes.worker(master).fail(2, "does not speak TLS")
    processes.worker(master, "--insecure").succeed()
    master.succeed()
    secure = processes.server({"workers": 1}, out="secure")
    processes.worker(secure, "--insecure", "--wait", 0).fail(1, "without --insecure")


@pytest.mark.parametrize("rule", ["normalized", "adamw"])
def test_each_step_rule_has_a_step_size_that_learns(processes, tmp_path, rule):
    processes.ef21("run", "--out", "run", settings={"step.rule": rule, "rounds": 250}).succeed()
    assert read_summary(tmp_path / "run")["test_accuracy"] > 0.9
