"""The forecast, the advice and local steps, on folders whose figures are known by construction."""

import re

import pytest
import torch
from cluster import ThreadCluster, read_summary

from ef21 import wrap
from ef21.cli.report.forecast import Line, forecast
from ef21.cli.report.run import Run
from ef21.common import tally
from ef21.common.storage import ledger
from ef21.common.storage.run_folder import RunFolder
from ef21.common.summary import Summary, WorkerSummary

SEGMENT, PACKET = 1448, 1514


def write_run(
    path, rounds=20, steps=1, compute=0.04, compress=0.006, period=0.05, first=0, **facts
):
    """Two workers, one twice as fast, send 10 segments and get 20. Round 2 stalls for 9 s."""
    path.mkdir()
    folder, lines = RunFolder(path), [",".join(ledger.COLUMNS)]
    for number in range(1, rounds + 1):
        moment = 9 * (number > 1) + period * number
        for name in "ab":
            for way, size in (("up", 10 * SEGMENT), ("down", 20 * SEGMENT)):
                lines.append(f"{moment},{number * steps},{name},{way},round,0,0,{size},{size}")
    lines.append(f"99,{rounds * steps},a,up,control,0,0,0,0")
    folder.bandwidth.write_text("\n".join([*lines, ""]))
    workers = [
        WorkerSummary(
            name=name,
            compute_seconds=first + (computing := share * compute * rounds * steps),
            compress_seconds=compress * rounds,
            waiting_seconds=(period - compress) * rounds - computing,
            rounds_held_up=rounds * (name == "b"),
            message_bytes_up=rounds * 10 * SEGMENT,
            message_bytes_down=rounds * 20 * SEGMENT,
        )
        for name, share in (("a", 0.5), ("b", 1))
    ]
    facts |= {"rounds": rounds * steps, "exchanges": rounds, "local_steps": steps}
    summary = Summary(
        seconds=first + 9 + (rounds - 1) * period,
        parameters=250 * SEGMENT,
        workers=workers,
        **facts,
    )
    folder.write_status(summary.model_dump())
    return folder


@pytest.mark.parametrize("steps", [1, 4])
def test_each_way_of_training_takes_the_time_worked_out_by_hand(tmp_path, steps):
    folder = write_run(tmp_path / "run", steps=steps, period=0.04 * steps + 0.01)
    packets_a_second = 1000
    line = Line(8 * PACKET * packets_a_second / 1e6, rtt_ms=80)
    dense, every, local = forecast(Run.read(folder, "run"), line).outlooks
    assert dense.seconds == pytest.approx(0.044 + 0.08 + 2000 / packets_a_second)
    # TCP paces both messages, beyond their first 4 segments, over 0.45 round trips.
    assert every.seconds == pytest.approx(0.05 + 0.08 + 0.036 * (6 / 10 + 16 / 20))
    # The next steps hide the exchange, and leave the worker's own 8 ms a round.
    assert local.steps >= 6
    assert local.seconds == pytest.approx(0.04 + 0.008 / local.steps)


def test_a_slow_first_step_is_left_out(tmp_path):
    folder = write_run(tmp_path / "run", first=0.5)
    assert forecast(Run.read(folder, "run"), Line(20, 80)).compute == pytest.approx(0.04)


@pytest.mark.parametrize(
    ("mbit", "rtt", "advice"),
    [(20, 80, "method.local_steps = auto"), (1000, 0, "every step"), (1e5, 0, "uplink = dense")],
)
def test_the_terminal_and_the_page_recommend_by_the_link(ef21, tmp_path, mbit, rtt, advice):
    write_run(tmp_path / "run", compute=0.4, period=0.41)
    write_run(tmp_path / "quick")
    run = "run" if rtt == 0 else "quick"
    output = ef21("report", run, "--mbit", mbit, "--rtt", rtt)
    for text in (output, (tmp_path / run / "report.html").read_text()):
        assert re.search(f"Recommended: .*{advice}", text)
        assert f"a round trip of {rtt} ms" in text


@pytest.mark.parametrize(
    ("facts", "options", "cause"),
    [
        ({}, ["--mbit", "20"], "needs both --mbit and --rtt"),
        ({}, ["--mbit", "0", "--rtt", "1"], "--mbit takes"),
        ({}, ["--mbit", "nan", "--rtt", "1"], "--mbit takes"),
        ({}, ["--mbit", "1", "--rtt", "-1"], "--rtt takes"),
        ({"rounds": 4}, ["--mbit", "1", "--rtt", "1"], "too short"),
    ],
)
def test_a_forecast_that_cannot_be_made_says_why(ef21, tmp_path, facts, options, cause):
    write_run(tmp_path / "run", **facts)
    assert cause in ef21("report", "run", *options, status=2)


def test_a_workers_folder_has_no_times_to_forecast_from(ef21, tmp_path):
    write_run(tmp_path / "run").status.unlink()
    assert "a worker's folder" in ef21("report", "run", "--mbit", 1, "--rtt", 1, status=2)


@pytest.mark.parametrize("command", ["status", "report"])
def test_idle_workers_are_told_of_local_steps_unless_they_take_them(ef21, tmp_path, command):
    write_run(tmp_path / "idle", period=0.36)
    write_run(tmp_path / "busy")
    write_run(tmp_path / "local", steps=2, period=1)
    assert re.search(r"(?s)idle 90% of the time.*method\.local_steps", ef21(command, "idle"))
    assert "local_steps" not in ef21(command, "busy") + ef21(command, "local")


def test_steps_and_rounds_are_told_apart(ef21, tmp_path):
    write_run(tmp_path / "run", steps=16, compress=0.16, period=0.96, pace_reason="a slow link")
    status, report = ef21("status", "run"), ef21("report", "run")
    assert "step 320  11.7 steps/s  round 20" in status
    assert re.search(r"\n *b .* 40\.0 +10\.0 +10\.0 +100%", status)
    assert "Times are per step" in status
    assert re.search(r"steps +320\s+rounds +20\s+local steps +16", report)
    assert all("16 local steps a round: a slow link" in text for text in (status, report))


def test_a_workers_steps_leave_out_those_that_it_missed():
    worker = WorkerSummary(name="a", missing_rounds=[(1, 32)], rounds_sat_out=3)
    summary = Summary(rounds=160, exchanges=10)
    assert tally.steps_as_member(worker, summary) == 128
    assert tally.steps_contributed(worker, summary) == 80


def test_a_run_with_local_steps_counts_dense_steps_and_sends_what_is_forecast(ef21, tmp_path):
    def loop(index, keywords):
        model, generator = torch.nn.Linear(256, 256), torch.Generator().manual_seed(index)
        with wrap(model, torch.optim.SGD(model.parameters(), lr=0.1), **keywords) as optimizer:
            for _ in optimizer.batches([None], 48):
                optimizer.zero_grad()
                model(torch.randn(64, 256, generator=generator)).square().mean().backward()
                optimizer.step()

    foreseen = []
    for steps in (1, 8):
        folder = tmp_path / str(steps)
        with ThreadCluster(folder, {"workers": 2, "method.local_steps": steps}) as cluster:
            cluster.train(loop)
        summary = read_summary(folder)
        assert (summary["rounds"], summary["exchanges"]) == (48, 48 // steps)
        assert {worker["dense_bytes"] for worker in summary["workers"]} == {8 * 257 * 256 * 48}
        outlooks = forecast(Run.read(RunFolder(folder), "run"), Line(20, 80)).outlooks
        foreseen.append(outlooks[-1].round_bytes)
    assert foreseen[0] == pytest.approx(foreseen[1], rel=0.3)
    assert summary["advice"] == ""
    assert re.search(r"steps +48\s+rounds +6\s+local steps +8", ef21("report", "8"))
