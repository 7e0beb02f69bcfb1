"""Workers that die, freeze, come late, crawl or compute nonsense."""

import math
import signal
import sys
import time

import pytest
from cluster import assert_replicas_equal, read_ledger, read_summary, wait_for
from relay import Relay

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs the kernel's byte counts")


def by_name(summary):
    return {worker["name"]: worker for worker in summary["workers"]}


@pytest.mark.parametrize("mid_upload", [False, True])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_frozen_worker_is_named_and_the_rest_train_on(
    processes, sites, patience, number, mid_upload
):
    master = processes.server({"workers": 3, "rounds": 6} | patience)
    options = {"width": 400, "uplink": "dense"} if mid_upload else {}
    with Relay(master.port) as relay:
        workers = [sites.start(master, index, **options) for index in (0, 1)]
        victim = sites.start(master, 2, relay.address, events={3: ("gate", "go")}, **options)
        victim.expect("at the gate")
        if mid_upload:
            # The relay takes the first 300 kB of 640 kB, and then nothing.
            relay.allow("up", 300_000)
            sites.open_gate("go")
            wait_for(lambda: relay.swallowed["up"], "the upload")
        victim.signal(number)
        began = time.monotonic()
        master.expect("worker-2 has not been heard from")
        assert time.monotonic() - began < 30
        for process in (*workers, master):
            process.succeed()
    assert "The data of worker-2 was missing in rounds 4 to 6" in master.output
    summary = read_summary(master.folder)
    assert by_name(summary)["worker-2"]["missing_rounds"] == [[4, 6]]
    for name in ("worker-0", "worker-1"):
        assert by_name(summary)[name]["model_sha256"] == summary["model_sha256"]
    assert (summary["rounds"], summary["resyncs"]) == (6, 0)


@pytest.mark.parametrize("returns", ["thawed", "restarted", "new"])
def test_a_worker_that_returns_or_joins_late_catches_up(processes, sites, patience, returns):
    settings = {"workers": 2, "rounds": 700, "step.schedule": "linear", "step.rule": "adamw"}
    master = processes.server(settings | patience)
    unhurried = {"events": {"always": ("sleep unless", "hurry")}}
    workers = [sites.start(master, index, **unhurried) for index in (0, 1)]
    wait_for(lambda: sum(row["kind"] == "round" for row in read_ledger(master.folder)) > 20)
    if returns == "new":
        workers.append(sites.start(master, 2))
    elif returns == "restarted":
        workers[1].kill()
        workers[1] = sites.start(master, 1)
    else:
        workers[1].signal(signal.SIGSTOP)
        master.expect("worker-1 has not been heard from")
        time.sleep(0.2)
        workers[1].signal(signal.SIGCONT)
    first = int(master.expect(r"from round (\d+), seated: worker-[12]")[1])
    sites.open_gate("hurry")
    for process in (*workers, master):
        process.succeed()
    summary = read_summary(master.folder)
    assert_replicas_equal(summary, len(workers))
    ((_, last),) = (
        summary["workers"][-1]["missing_rounds"] or summary["workers"][0]["missing_rounds"]
    )
    assert last == first - 1


def test_a_joiner_whose_link_can_never_catch_up_is_told_so(processes, sites):
    master = processes.server({"workers": 1, "rounds": 10**6, "cluster.grace": 2.0})
    options = {"width": 100, "downlink": "exact", "uplink": "dense"}
    member = sites.start(master, 0, events={"always": ("sleep", 0.005)}, **options)
    member.expect("seated")
    time.sleep(0.3)
    with Relay(master.port, bytes_per_second=300_000) as relay:
        sites.start(master, 1, relay.address, **options).fail(1, "can never catch up")
    assert member.running
    assert "seated: worker-1" not in master.output


@pytest.mark.parametrize("lost", ["up", "down"])
def test_a_cut_connection_changes_no_bit(processes, sites, lost):
    """Losing what goes up cuts before the master has the update; losing what comes down, after."""
    settings = {"workers": 2, "rounds": 12}
    master = processes.server(settings)
    with Relay(master.port) as relay:
        workers = [sites.start(master, 0)]
        workers.append(sites.start(master, 1, relay.address, events={5: ("gate", "go")}))
        workers[1].expect("at the gate")
        relay.allow(lost, 0)
        sites.open_gate("go")
        wait_for(lambda: relay.swallowed[lost] > 100, "the message")
        relay.cut()
        for process in (*workers, master):
            process.succeed()
    assert relay.connections == 2
    summary = read_summary(master.folder)
    assert_replicas_equal(summary)
    assert summary["model_sha256"] == sites.undisturbed(settings)


def test_a_cut_during_a_long_step_costs_no_seat(processes, sites, patience):
    settings = {"workers": 2, "rounds": 8} | patience
    master = processes.server(settings)
    with Relay(master.port) as relay:
        workers = [sites.start(master, 0)]
        workers.append(sites.start(master, 1, relay.address, events={3: ("gate", "go")}))
        workers[1].expect("at the gate")
        relay.cut()
        master.expect("worker-1 is back(.|\n)*for worker-1: alive")
        sites.open_gate("go")
        for process in (*workers, master):
            process.succeed()
    assert read_summary(master.folder)["model_sha256"] == sites.undisturbed(settings)


@pytest.mark.parametrize("lost", ["up", "down"])
def test_a_cut_at_the_very_end_loses_no_result(processes, sites, tmp_path, lost):
    master = processes.server({"workers": 1, "rounds": 3})
    with Relay(master.port) as relay:
        worker = sites.start(master, 0, relay.address, events={"end": ("gate", "go")}, out="site")
        worker.expect("at the gate")
        relay.allow(lost, 0)
        sites.open_gate("go")
        wait_for(lambda: relay.swallowed[lost] > 30, "the message")
        time.sleep(0.3)
        relay.cut()
        for process in (worker, master):
            process.succeed()
    summary = read_summary(master.folder)
    assert_replicas_equal(summary)
    assert summary["metrics"] == {"finished": 1}
    assert (master.folder / "metrics.csv").read_text().count("worker-0") == 1
    assert (tmp_path / "site/model.safetensors").exists()


def test_a_stuck_member_cannot_fill_the_masters_memory(processes, sites):
    master = processes.server({"workers": 2, "rounds": 60, "cluster.deadline": 0.01})
    options = {"width": 1000, "uplink": "topk:1", "downlink": "dense"}
    sites.start(master, 0, **options)
    sites.start(master, 1, events={2: ("gate", "never")}, **options)
    master.expect("refused worker-1: it is too many rounds behind")


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("what", ["sleep", "hold the GIL"])
def test_a_slow_step_is_named_but_not_evicted(processes, sites, patience, full_length, what):
    seconds = {"sleep": 900, "hold the GIL": 60}[what] if full_length else 7
    master = processes.server({"workers": 2, "rounds": 4} | patience)
    workers = [sites.start(master, 0), sites.start(master, 1, events={2: (what, seconds)})]
    for process in (*workers, master):
        process.succeed(seconds + 90)
    assert "for worker-1: alive, but has not finished its step" in master.output
    assert what == "sleep" or f"held the GIL for {seconds} s" in workers[1].output
    assert "is back" not in master.output
    summary = read_summary(master.folder)
    assert summary["seconds"] >= seconds
    assert_replicas_equal(summary)


@pytest.mark.timeout(1200)
def test_a_crawling_transfer_is_not_dropped(processes, sites, patience, full_length):
    """At full length 20 MB go each way at 1 Mbit/s. Scaled down, each still outlasts the grace."""
    width, rate = (2237, 125_000) if full_length else (800, 600_000)
    master = processes.server({"workers": 2, "rounds": 1} | patience)
    options = {"width": width, "uplink": "dense", "downlink": "exact"}
    with Relay(master.port, bytes_per_second=rate) as relay:
        workers = [
            sites.start(master, 0, **options),
            sites.start(master, 1, relay.address, **options),
        ]
        for process in (*workers, master):
            process.succeed(600)
    assert relay.connections == 1
    assert min(relay.counted.values()) > 4 * width**2
    assert_replicas_equal(read_summary(master.folder))


def test_a_bad_gradient_is_skipped_and_counted(processes, sites):
    settings, hashes = {"workers": 2, "rounds": 8}, []
    for poison in (math.nan, math.inf):
        master = processes.server(settings, out=str(poison))
        events = {2: ("poison", poison), 5: ("poison", -poison)}
        for process in (sites.start(master, 0), sites.start(master, 1, events=events), master):
            process.succeed()
        summary = read_summary(master.folder)
        assert_replicas_equal(summary)
        assert by_name(summary)["worker-1"]["skipped_batches"] == 2
        assert "worker-1 skipped 2 batches" in master.output
        hashes.append(summary["model_sha256"])
    assert hashes[0] == hashes[1] != sites.undisturbed(settings)


def test_a_replica_that_drifts_is_caught_and_mended(processes, sites):
    master = processes.server({"workers": 2, "rounds": 400})
    workers = [sites.start(master, 0), sites.start(master, 1, events={50: ("tamper",)})]
    for process in (*workers, master):
        process.succeed()
    summary = read_summary(master.folder)
    assert summary["resyncs"] == by_name(summary)["worker-1"]["resyncs"] == 1
    assert {worker["model_sha256"] for worker in summary["workers"]} == {summary["model_sha256"]}
    assert any(row["kind"] == "resync" for row in read_ledger(master.folder))


def test_a_loop_that_raises_is_named_at_once(processes, sites):
    master = processes.server({"workers": 2, "rounds": 6, "cluster.grace": 1000.0})
    healthy, broken = sites.start(master, 0), sites.start(master, 1, events={2: ("a bug",)})
    healthy.succeed()
    assert "worker-1 failed: ValueError" in master.succeed()
    assert broken.wait() == 1


@pytest.mark.parametrize("events", [{}, {3: ("gate", "open")}], ids=["busy", "waiting"])
def test_ctrl_c_in_a_step_frees_the_seat_at_once(processes, sites, events):
    master = processes.server({"workers": 2, "rounds": 10**6, "cluster.grace": 1000.0})
    other, interrupted = sites.start(master, 0, events=events), sites.start(master, 1)
    other.expect("at the gate" if events else "seated")
    time.sleep(0.2)
    interrupted.signal(signal.SIGINT)
    assert interrupted.wait() != 0
    master.expect("worker-1 failed: KeyboardInterrupt")


@pytest.mark.parametrize("method", ["ef21-sgdm", "ef14-sgd"])
def test_a_deadline_closes_rounds_without_a_straggler(processes, sites, method):
    master = processes.server({"workers": 3, "rounds": 30, "cluster.deadline": 0.05})
    options = {"method": method, "downlink": "exact"}
    workers = [sites.start(master, index, **options) for index in (0, 1)]
    workers.append(sites.start(master, 2, events={3: ("sleep", 0.6)}, **options))
    for process in (*workers, master):
        process.succeed()
    summary = read_summary(master.folder)
    assert_replicas_equal(summary)
    assert 0 < by_name(summary)["worker-2"]["rounds_sat_out"] < 30
    assert summary["discarded_updates"] == 0


def test_partial_participation_draws_the_same_workers_from_one_seed(processes, sites):
    settings = {"workers": 4, "rounds": 40, "cluster.participation": 0.5}
    master = processes.server(settings)
    for process in (*(sites.start(master, index) for index in range(4)), master):
        process.succeed()
    summary = read_summary(master.folder)
    assert_replicas_equal(summary)
    sent = [
        row
        for row in read_ledger(master.folder)
        if (row["kind"], row["direction"]) == ("round", "up")
    ]
    assert len(sent) == sum(worker["rounds_sat_out"] for worker in summary["workers"]) == 80
    assert summary["model_sha256"] == sites.undisturbed(settings)
