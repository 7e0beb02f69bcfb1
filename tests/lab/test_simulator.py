import csv
import json
import math

import pytest
import torch
from safetensors.torch import load_file

import ef21
from ef21.cli.report.run import Run
from ef21.common import compressors, methods
from ef21.common.compressors.topk import TopK
from ef21.common.settings.resolve import resolve
from ef21.common.storage.run_folder import RunFolder
from ef21.lab import problems
from ef21.lab.predict import predict
from ef21.lab.simulator import results
from ef21.lab.simulator.simulation import Simulation

QUADRATIC = {"task.model": "quadratic", "task.dimension": 40, "task.noise": 0.1, "rounds": 20}
COUNTEREXAMPLE = {"preset": "paper", "task.model": "counterexample"}


def rows_of(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def test_the_papers_preset_is_algorithm_1_with_its_time_varying_parameters():
    settings = QUADRATIC | {"preset": "paper", "task.init_batch": 9, "method.eta": 0.5}
    settings |= {"step.schedule": "inverse-sqrt", "method.eta_schedule": "inverse-sqrt"}
    problem = problems.build(resolve(settings, built_in=True))
    x, gradients = problem.start, torch.empty(4, 40)
    problem.gradients(x, 0, 9, gradients)
    momenta, estimates = gradients.clone(), gradients.clone()
    for done in range(1, 21):
        x = x - 0.125 / math.sqrt(done) * estimates.mean(0)
        problem.gradients(x, done, 1, gradients)
        momenta = momenta.lerp(gradients, 0.5 / math.sqrt(done + 1))
        for momentum, estimate in zip(momenta, estimates, strict=True):
            kept = (momentum - estimate).abs().argsort(descending=True, stable=True)[:2]
            estimate[kept] = momentum[kept]
    result = ef21.simulate(settings, bit_exact=False)
    torch.testing.assert_close(result.weights["x"], x)
    assert result.summary.paper_bits_up == 19 * 2 * 32


VARIANTS = [
    *({"method.name": name} for name in methods.names()),
    {"method.init": "gradient", "method.value_bits": 32},
    {"method.uplink": "randk:3"},
    {"method.uplink": "randk:3", "method.name": "ef21-sgdm-ideal"},
    {"method.downlink": "topk:5", "step.rule": "normalized"},
    {"method.downlink": "dense", "step.rule": "adamw", "step.weight_decay": 0.1},
    {"workers": 30, "method.uplink": "topk:1"},
]


@pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: str(list(variant.values())))
def test_batched_workers_match_workers_played_one_by_one(variant):
    settings = {"task.model": "logistic", "rounds": 6, "method.init": "gradient"} | variant
    if variant.get("method.name") == "ef21-local":
        settings |= {"method.init": "zero", "method.local_steps": 2, "method.uplink": "topk:1%"}
    fast, slow = (ef21.simulate(settings, bit_exact=exact) for exact in (False, True))
    torch.testing.assert_close(fast.weights, slow.weights, atol=1e-5, rtol=0)
    for cost in ("paper_bits_up", "payload_bytes_up", "payload_bytes_down"):
        assert getattr(fast.summary, cost) == pytest.approx(getattr(slow.summary, cost), rel=0.02)
    assert fast.summary.objective < fast.curve[0].metrics["objective"]


def test_a_subclass_of_top_k_is_not_bypassed_by_the_batched_path():
    @compressors.register("mute")
    class Mute(TopK):
        def compress(self, residual):
            return ()

    result = ef21.simulate(QUADRATIC | {"method.uplink": "mute:2"}, bit_exact=False)
    assert result.summary.payload_bytes_up == 0


def test_ef21_sgd_leaves_the_optimum_where_momentum_stays():
    settings = COUNTEREXAMPLE | {"workers": 200, "rounds": 1500, "method.eta": 0.002}
    plain, momentum = (
        ef21.simulate(settings | {"method.name": name, "step.size": 0.002}).summary.objective
        for name in ("ef21-sgd", "ef21-sgdm")
    )
    start = 5e-5
    assert momentum < 2 * start
    assert plain > 5 * start


def test_the_run_folder_holds_what_the_clusters_does(tmp_path):
    job = tmp_path / "job.toml"
    job.write_text('rounds = 25\n[task]\nmodel = "logistic"\nevaluate_every = 10\n')
    result = ef21.simulate(job, out=tmp_path / "run")
    folder = RunFolder(tmp_path / "run")
    summary = json.loads(folder.summary.read_text())
    assert (summary["status"], summary["rounds"], summary["resyncs"]) == ("done", 25, 0)
    assert summary["grad_norm_sq"] == result.curve[-1].metrics["grad_norm_sq"] > 0
    torch.testing.assert_close(load_file(folder.model), result.weights)
    assert predict(folder.path, None).accuracy == pytest.approx(summary["test_accuracy"])
    norms = [row["round"] for row in rows_of(folder.metrics) if row["name"] == "grad_norm_sq"]
    assert norms == ["0", "10", "20", "25"]
    assert len(rows_of(folder.bandwidth)) == 25 * 4 * 2
    assert ef21.simulate(folder.job).summary.model_sha256 == summary["model_sha256"]

    with pytest.raises(ef21.InputError, match="another run's"):
        ef21.simulate(job, out=folder.path)
    assert json.loads(folder.summary.read_text()) == summary


def test_a_crowd_keeps_its_files_small_and_its_totals_exact(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "_MOST_LEDGER_ROWS", 5000)
    settings = COUNTEREXAMPLE | {"workers": 10_000, "rounds": 11, "method.init": "zero"}
    summary = ef21.simulate(settings, out=tmp_path).summary
    ledger = rows_of(tmp_path / "bandwidth.csv")
    assert (len(summary.workers), {row["round"] for row in ledger}) == (1024, {"5", "10", "11"})
    sent = [row for row in ledger if (row["worker"], row["direction"]) == ("worker-7", "up")]
    # One float32 and one byte for its index go up, and both entries of the sum come down.
    assert sum(int(row["message_bytes"]) for row in sent) == summary.payload_bytes_up == 11 * 5
    assert summary.payload_bytes_down == 11 * 8


def test_shards_weigh_by_their_size_on_request():
    settings = {"task.model": "logistic", "task.split": "dirichlet:0.1", "rounds": 10}
    equal, weighted = (
        ef21.simulate(settings | {"cluster.weights": weights}).summary
        for weights in ("equal", "samples")
    )
    assert weighted.objective == pytest.approx(weighted.loss, rel=1e-5)
    assert equal.objective != pytest.approx(equal.loss, rel=1e-3)


@pytest.mark.parametrize("bit_exact", [False, True])
def test_divergence_is_one_error_and_leaves_no_model(tmp_path, recwarn, bit_exact):
    with pytest.raises(ef21.Diverged, match=r"diverged after \d+ rounds; try a step.size below"):
        ef21.simulate(
            QUADRATIC | {"step.size": 1e6, "rounds": 200}, out=tmp_path, bit_exact=bit_exact
        )
    assert json.loads((tmp_path / "summary.json").read_text())["status"] == "diverged"
    assert not (tmp_path / "model.safetensors").exists()
    assert not recwarn.list


def test_a_run_in_progress_is_reported_as_such(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "_STATUS_SECONDS", 0)
    job, folder, seen = resolve(QUADRATIC, built_in=True), RunFolder.claim(tmp_path), []
    simulation = Simulation(job, problems.build(job))
    results.record(simulation, folder, lambda _: seen.append(Run.read(folder, "")))
    assert [run.summary.rounds for run in seen] == list(range(1, 21))
    assert [note[:21] for note in seen[0].notes] == [
        "The run has not ended",
        "Simulated: bytes are ",
    ]


def test_an_interrupted_run_keeps_its_model(tmp_path):
    def interrupt(simulation):
        if simulation.done == 7:
            raise KeyboardInterrupt

    job = resolve(QUADRATIC, built_in=True)
    with pytest.raises(KeyboardInterrupt):
        results.record(Simulation(job, problems.build(job)), RunFolder.claim(tmp_path), interrupt)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["status"], summary["rounds"]) == ("stopped", 7)
    shorter = ef21.simulate(QUADRATIC | {"rounds": 7}, bit_exact=False)
    assert load_file(tmp_path / "model.safetensors")["x"].equal(shorter.weights["x"])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"cluster.deadline": 1.0}, "leave out cluster.deadline"),
        ({"cluster.participation": 0.5}, "leave out cluster.participation"),
        ({"method.name": "beer", "step.weight_decay": 0.1}, "no master"),
        ({"method.uplink": "top:3"}, "unknown compressor"),
        ({"workers": 1_000_000, "task.dimension": 1 << 20}, "too many for one process"),
    ],
)
def test_a_job_that_cannot_be_simulated_is_refused(tmp_path, settings, cause):
    with pytest.raises(ef21.InputError, match=cause):
        ef21.simulate(QUADRATIC | settings, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_synthetic_problem_refuses_data():
    with pytest.raises(ef21.InputError, match="makes its own data"):
        ef21.simulate(QUADRATIC, data="rows.csv")
