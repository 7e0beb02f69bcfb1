"""The cores and the device that a master computes on."""

import os

import pytest
import torch
from cluster import ThreadCluster, assert_replicas_equal
from telling_master import telling_its_threads
from torch import nn

import ef21
from ef21.cli.cores import usable_cores
from ef21.server.core.founding import Means

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


@pytest.mark.parametrize(("quota", "cores"), [("max 100000", 8), ("150000 100000", 2), (None, 8)])
def test_a_containers_quota_bounds_the_cores(tmp_path, monkeypatch, quota, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    if quota:
        (tmp_path / "cpu.max").write_text(f"{quota}\n")
    assert usable_cores(tmp_path / "cpu.max") == cores


@pytest.mark.parametrize(("width", "threads"), [(10, 1), (2000, 3)])
def test_the_master_of_a_large_model_takes_all_its_threads(processes, width, threads):
    options = ("--listen", "127.0.0.1:0", "--out", "run", "--set", "workers=1")
    master = processes.ef21(
        "server", *options, environment={"OMP_NUM_THREADS": "3"}, main=telling_its_threads
    )
    address, model = master.expect(r"Listening on (\S+)")[1], nn.Linear(width, 1000, bias=False)
    with ef21.Optimizer(
        model, lr=0.1, server=address, token=processes.folder / "run/join.token"
    ) as o:
        model(torch.ones(width)).sum().backward()
        o.step()
    assert f"a round on {threads} threads" in master.succeed()


def test_an_unusable_device_is_refused_at_once(processes):
    processes.ef21("server", "--device", "cuda:99").fail(2, "cannot use the device 'cuda:99'")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("downlink", ["auto", "topk:10%", "exact", "dense"])
def test_a_master_on_any_device_keeps_its_workers_bits_across_a_resume(tmp_path, device, downlink):
    def loop(index, keywords):
        model, generator = nn.Linear(128, 96), torch.Generator().manual_seed(index)
        with ef21.Optimizer(model, lr=0.01, rule="adamw", **keywords) as optimizer:
            for _ in optimizer.batches([None]):
                optimizer.zero_grad()
                model(torch.randn(4, 128, generator=generator)).square().mean().backward()
                optimizer.step()

    for rounds in (3, 6):
        settings = {"workers": 2, "rounds": rounds, "method.downlink": downlink}
        with ThreadCluster(tmp_path, settings, Means(device=torch.device(device))) as cluster:
            cluster.train(loop)
        run = cluster.master.coordinator.training.run
        vectors = [*run.replica.vectors().values(), run.aggregator.aggregate]
        assert {vector.device.type for vector in vectors} == {device}
        assert cluster.summary["rounds"] == rounds
        assert_replicas_equal(cluster.summary)
