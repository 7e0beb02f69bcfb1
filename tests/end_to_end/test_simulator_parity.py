"""The simulator against a real cluster, on the same job."""

import pytest
import torch
from cluster import ThreadCluster, assert_replicas_equal
from safetensors.torch import load_file
from torch import nn

import ef21
from ef21.common import methods
from ef21.common.settings.resolve import resolve
from ef21.lab import models, problems, training, tuning
from ef21.lab.task import load_shard
from ef21.worker.core.greeting import Introduction
from ef21.worker.transport.connection import Endpoint
from ef21.worker.transport.link import Link

NETWORKED = [name for name in methods.names() if not methods.lookup(name).simulator_only]

DECAYING = {"step.schedule": "inverse-sqrt", "method.eta_schedule": "inverse-sqrt"}
PAPER = {"preset": "paper", "task.init_batch": 64, **DECAYING}

JOBS = [
    *({"method.name": name, **PAPER} for name in NETWORKED if name != "ef21-local"),
    {"method.local_steps": 8, "task.model": "mlp"},
    {"method.local_steps": 3, "method.lag": 3, "step.rule": "adam", "method.uplink": "topk:5%"},
    {"step.rule": "nesterov", "method.name": "ef21-local", "cluster.weights": "samples"},
    {"method.name": "ef14-sgd", "method.value_bits": 4},
    {"method.name": "ef21-sgdm-abs", "method.uplink": "stochastic-grid:0.5"},
    {"method.uplink": "randk:10%", "cluster.weights": "samples", "task.split": "dirichlet:0.3"},
    {"method.downlink": "dense", "step.rule": "normalized", "step.weight_decay": 0.1},
    {"task.model": "quadratic", "task.dimension": 50, "preset": "paper"},
    {"task.model": "counterexample", "method.name": "ef21-sgd", "preset": "paper"},
    {"task.model": "mlp"},
    {"method.uplink": "sign", "method.init": "gradient"},
    {"method.uplink": "dense", "method.value_bits": 8},
    {"method.uplink": "lowrank:2", "method.downlink": "exact"},
    {"task.model": "mlp", "method.uplink": "auto", "step.rule": "adamw", "step.size": 0.001},
    {"step.fade": 0.1, "step.rule": "adamw", **PAPER},
    {"step.fade": 0.1, "method.downlink": "topk:5%"},
]


def train_on_a_cluster(folder, settings):
    def loop(index, _):
        endpoint = Endpoint(cluster.address, cluster.master.identity.token)
        link = Link(endpoint, Introduction(index=index, built_in=True))
        training.train(link, lambda job, i: load_shard(job, None, None, i), torch.device("cpu"))

    with ThreadCluster(folder, settings) as cluster:
        cluster.train(loop)
    assert_replicas_equal(cluster.summary)
    return cluster.summary, load_file(folder / "model.safetensors")


@pytest.mark.parametrize("job", JOBS, ids=lambda job: "-".join(map(str, list(job.values())[:2])))
def test_the_simulator_follows_the_cluster(tmp_path, job):
    settings = {"workers": 3, "rounds": 20, "seed": 5, "task.model": "logistic"} | job
    if job.get("method.name") == "neolithic":
        settings["method.uplink"] = "topk:20%"
    real, weights = train_on_a_cluster(tmp_path, settings)

    summary = ef21.simulate(settings).summary
    assert summary.model_sha256 == real["model_sha256"]
    assert summary.loss == pytest.approx(real["loss"], abs=1e-5)
    assert byte_counts(summary.model_dump()) == byte_counts(real)

    # With narrow values, one rounding that falls the other way moves x by a whole quantum.
    if settings.get("preset") == "paper":
        batched = ef21.simulate(settings, bit_exact=False)
        torch.testing.assert_close(batched.weights, weights, atol=1e-5, rtol=0)


@pytest.fixture
def small_resnet(monkeypatch):
    """Settings for a job whose `resnet18` is a small model with BatchNorm."""

    def build(shape, classes):
        layers = nn.Conv2d(shape[0], 4, shape[1:]), nn.BatchNorm2d(4, momentum=0.05), nn.ReLU()
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(4, classes))

    monkeypatch.setitem(models._ARCHITECTURES, "resnet18", build)
    return {"workers": 3, "rounds": 104, "task.model": "resnet18", "task.evaluate_every": 30}


@pytest.mark.parametrize(
    ("job", "fixed"),
    [
        ({"task.split": "label"}, True),
        ({"task.split": "dirichlet:0.1", "cluster.weights": "samples"}, True),
        ({"task.split": "label", "method.name": "ef21-storm", "rounds": 53}, True),
        ({"task.split": "label", "cluster.fix_batch_norm": False, "rounds": 53}, False),
        ({"task.split": "iid", "task.batch": 256, "rounds": 53}, False),
        ({"task.split": "iid", "task.batch": 4, "rounds": 53}, False),
    ],
    ids=str,
)
def test_batch_norm_is_shared_and_fixed_as_on_the_cluster(
    tmp_path, small_resnet, caplog, job, fixed
):
    real, _ = train_on_a_cluster(tmp_path, small_resnet | job)
    caplog.clear()
    result = ef21.simulate(small_resnet | job)
    assert result.summary.model_sha256 == real["model_sha256"]
    assert result.summary.test_accuracy == pytest.approx(real["test_accuracy"])
    assert result.weights["1.num_batches_tracked"] == (50 if fixed else 53)
    assert caplog.text.count("BatchNorm statistics differ") == fixed


def test_each_run_of_a_search_fixes_batch_norm_afresh(small_resnet):
    settings = small_resnet | {"task.split": "label", "rounds": 53}
    job, alone = resolve(settings, built_in=True), ef21.simulate(settings).curve[-1]
    problem = problems.build(job)
    for _ in range(2):
        assert tuning.attempt(job, problem, "test_loss").curve[-1].metrics == alone.metrics


def byte_counts(summary):
    return {w["name"]: (w["payload_bytes_up"], w["payload_bytes_down"]) for w in summary["workers"]}
