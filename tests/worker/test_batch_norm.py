"""BatchNorm on sites whose data differ, and on sites whose data do not."""

import copy

import pytest
import torch
from cluster import PATIENCE, ThreadCluster, assert_replicas_equal, wait_for
from own_loops import assert_saved, build, on_thread, train, twins
from torch import nn
from torch.nn import functional

from ef21.common.errors import RunStopped

CENTRES = build(lambda: 0.8 * torch.randn(4, 8))


def network(momentum=0.1):
    norm = nn.BatchNorm1d(16, momentum=momentum)
    return nn.Sequential(nn.Linear(8, 16), norm, nn.ReLU(), nn.Linear(16, 4))


def draw(classes, seed, rows=32):
    noise = torch.Generator().manual_seed(seed)
    labels = torch.tensor(classes)[torch.randint(len(classes), (rows,), generator=noise)]
    return CENTRES[labels] + torch.randn(rows, 8, generator=noise), labels


def accuracy(model):
    inputs, labels = draw(range(4), -1, 4000)
    return (model.eval()(inputs).argmax(1) == labels).float().mean().item()


def play(optimizer, model, index, until, *, skewed=True):
    """A plain loop, of which the master knows no length."""
    while optimizer.round < until:
        model.train()
        classes = [index % 2, 2 + index % 2] if skewed else range(4)
        inputs, labels = draw(classes, 1000 * index + optimizer.round)
        optimizer.zero_grad()
        functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()


def run(folder, rounds, settings=None, momentum=0.1, **options):
    def loop(model, index, join):
        with join(lr=0.4) as optimizer:
            play(optimizer, model, index, rounds, **options)
            return copy.deepcopy(model).train()[1].training

    models = twins(lambda: network(momentum))
    cluster = train(folder, models, loop, settings)
    assert all(model[1].training and model[1].momentum == momentum for model in models)
    assert_saved(cluster.folder.model, network, models)
    return cluster, models[0]


def test_a_label_split_ends_as_well_as_shuffled_data(tmp_path):
    shuffled, reference = run(tmp_path / "shuffled", 160, skewed=False)
    assert not shuffled.said("BatchNorm")
    assert shuffled.results == [True, True]

    skewed, model = run(tmp_path / "skewed", 160)
    assert len(skewed.said("BatchNorm")) == 1
    assert skewed.results == [False, False]
    assert accuracy(model) > accuracy(reference) - 0.01

    left_alone, model = run(tmp_path / "alone", 160, {"cluster.fix_batch_norm": False})
    assert not left_alone.said("BatchNorm")
    assert accuracy(model) < accuracy(reference) - 0.02


@pytest.mark.parametrize("momentum", [0.1, 0.01])
def test_the_fixed_statistics_are_those_of_the_pooled_data(tmp_path, momentum):
    _, model = run(tmp_path, 51, momentum=momentum)
    variance, mean = torch.var_mean(model[0](draw(range(4), -1, 4000)[0]), 0)
    assert ((model[1].running_mean - mean) / variance.sqrt()).abs().max() < 0.3
    assert (model[1].running_var / variance).mean().item() == pytest.approx(1, abs=0.1)


def test_a_late_joiner_and_a_resumed_run_keep_them(tmp_path):
    models, optimizers = twins(network, 3), {}

    def until_stopped(model, index, join):
        with join(lr=0.4, out=tmp_path / str(index)) as optimizers[index]:
            play(optimizers[index], model, index, 10**6)

    with ThreadCluster(tmp_path / "master", {"workers": 2}) as cluster:
        workers = [cluster.start(on_thread(until_stopped, models), index) for index in (0, 1)]
        wait_for(lambda: 0 in optimizers and optimizers[0].round > 50)
        fixed = models[0][1].running_mean.clone()
        workers.append(cluster.start(on_thread(until_stopped, models), 2))
        joined = wait_for(lambda: 2 in optimizers and optimizers[2].round)
        wait_for(lambda: optimizers[2].round > joined + 1)
        assert torch.equal(models[2][1].running_mean, fixed)
        end = cluster.stop()["rounds"] + 5
    assert all(isinstance(worker.exception(PATIENCE), RunStopped) for worker in workers)

    def to_the_end(model, index, join):
        with join(lr=0.4, out=tmp_path / str(index)) as optimizer:
            play(optimizer, model, index, end)

    models = twins(network, 3)
    with ThreadCluster(tmp_path / "master", {"workers": 2}) as cluster:
        cluster.workers = 3
        cluster.train(on_thread(to_the_end, models))
    assert_replicas_equal(cluster.summary, 3)
    assert all(torch.equal(model[1].running_mean, fixed) for model in models)
