"""torch's LR schedulers, on founders and on workers that have missed rounds."""

import threading

import pytest
import torch
from cluster import PATIENCE, ThreadCluster, assert_replicas_equal, wait_for
from own_loops import (
    LOSSLESS,
    assert_same_weights,
    assert_saved,
    build,
    loss_on,
    mlp,
    on_thread,
    take_steps,
    train_and_check,
    twins,
)
from torch.optim import lr_scheduler as schedulers

import ef21

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SCHEDULERS = {
    "lambda": lambda o: schedulers.LambdaLR(o, lambda step: 1 / (1 + step)),
    "sequential": lambda o: schedulers.SequentialLR(
        o, [schedulers.LinearLR(o, 0.1, 1, 3), schedulers.CosineAnnealingLR(o, 900)], [3]
    ),
    "one cycle": lambda o: schedulers.OneCycleLR(o, 0.3, total_steps=1000, pct_start=0.005),
    "chained": lambda o: schedulers.ChainedScheduler(
        [schedulers.ConstantLR(o, 0.5, 4), schedulers.ExponentialLR(o, 0.9)]
    ),
}
each_scheduler = pytest.mark.parametrize("schedule", SCHEDULERS.values(), ids=SCHEDULERS)


def train_centrally(schedule, rounds, skipped=()):
    """Algorithm 1 for two workers, with lr and momentum from a scheduler on torch's own SGD."""
    model = build(mlp)
    dummy = torch.optim.SGD([torch.zeros(1)], 0.2, 0.9)
    scheduler, group = schedule(dummy), dummy.param_groups[0]
    momenta = [[torch.zeros_like(p) for p in model.parameters()] for _ in range(2)]
    for number in range(rounds):
        for index in (i for i in range(2) if (i, number) not in skipped):
            gradients = torch.autograd.grad(loss_on(model, index), model.parameters())
            for momentum, gradient in zip(momenta[index], gradients, strict=True):
                momentum.lerp_(gradient, 1 - group["momentum"])
        for parameter, first, second in zip(model.parameters(), *momenta, strict=True):
            parameter.data -= group["lr"] * (first + second) / 2
        dummy.step()
        scheduler.step()
    return model


@each_scheduler
def test_a_scheduler_sets_each_rounds_step(tmp_path, schedule):
    def loop(model, index, join):
        with join(lr=0.2, **LOSSLESS) as optimizer:
            take_steps(optimizer, model, index, 8, schedule(optimizer))

    train_and_check(tmp_path, models := twins(), loop)
    assert_same_weights(models[0], train_centrally(schedule, 8))


@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize("skips_scheduler", [False, True])
def test_one_workers_overflow_neither_hangs_nor_shifts_the_schedule(
    tmp_path, unscale_first, skips_scheduler
):
    overflows, schedule = {(0, 0), (1, 1), (0, 3), (0, 4)}, SCHEDULERS["lambda"]

    def loop(model, index, join):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0 ** (10 + index))
        with join(lr=0.2, **LOSSLESS) as optimizer:
            scheduler = schedule(optimizer)
            for number in range(8):
                optimizer.zero_grad()
                spike = 1e38 if (index, number) in overflows else 1
                scaler.scale(spike * loss_on(model, index)).backward()
                if unscale_first:
                    scaler.unscale_(optimizer)
                scale = scaler.get_scale()
                scaler.step(optimizer)
                scaler.update()
                if scaler.get_scale() >= scale or not skips_scheduler:
                    scheduler.step()
        return scaler.get_scale(), scheduler.last_epoch

    cluster = train_and_check(tmp_path, models := twins(), loop)
    assert cluster.results == [(2**7, 8), (2**10, 8)]
    skipped = {worker["name"]: worker["skipped_batches"] for worker in cluster.summary["workers"]}
    assert skipped == {"worker-0": 3, "worker-1": 1}
    assert_same_weights(models[0], train_centrally(schedule, 8, overflows))


@each_scheduler
def test_a_late_joiners_scheduler_is_advanced(tmp_path, schedule):
    joined, models = threading.Event(), [build(mlp, seed) for seed in (0, 1)]

    def loop(model, index, join):
        rates = {}
        with join(lr=0.2) as optimizer:
            scheduler, first = schedule(optimizer), optimizer.round
            if index:
                joined.set()
            while optimizer.round < (60 if index or joined.is_set() else 900):
                take_steps(optimizer, model, index, 1, scheduler)
                rates[optimizer.round] = {
                    k: optimizer.param_groups[0][k] for k in ("lr", "momentum")
                }
                if optimizer.round == 6 and not index:
                    futures.append(cluster.start(on_thread(loop, models), 1))
                if optimizer.round >= 6:
                    joined.wait(0.1)
        return first, rates

    with ThreadCluster(tmp_path, {"workers": 1}) as cluster:
        futures = []
        _, founders = cluster.start(on_thread(loop, models), 0).result(PATIENCE)
        first, joiners = futures[0].result(PATIENCE)
        assert_replicas_equal(cluster.wait(), 2)
    assert first > 6
    assert joiners == {number: founders[number] for number in range(first + 1, 61)}
    assert_saved(cluster.folder.model, mlp, models)


def test_workers_that_rest_keep_the_schedule_across_several_loops(tmp_path):
    def loop(model, index, join):
        with join(lr=0.2) as optimizer:
            scheduler = SCHEDULERS["lambda"](optimizer)
            for end in range(3, 19, 3):
                for _ in optimizer.batches([None], end):
                    take_steps(optimizer, model, index, 1, scheduler)
                    assert scheduler.last_epoch == optimizer.round

    cluster = train_and_check(tmp_path, twins(count=3), loop, {"cluster.participation": 0.5})
    assert cluster.summary["rounds"] == 18


def test_schedules_that_follow_unequal_epochs_stop_the_run_and_name_the_cause(tmp_path):
    def loop(model, index, join):
        with join(lr=0.2) as optimizer:
            scheduler = schedulers.ExponentialLR(optimizer, 0.5)
            for _ in range(4):
                take_steps(optimizer, model, index, 3 + index)
                scheduler.step()

    cause = (
        "the schedules disagree in round 4: worker-1 has lr 0.2 after 0 scheduler steps, "
        "but worker-0 has lr 0.1 after 1 .* local epochs"
    )
    models = twins()
    with ThreadCluster(tmp_path, {"workers": 2}) as cluster:
        for worker in [cluster.start(on_thread(loop, models), index) for index in range(2)]:
            with pytest.raises(ef21.InputError, match=cause):
                worker.result(PATIENCE)
        assert (cluster.wait()["status"], cluster.summary["rounds"]) == ("failed", 3)
    assert_saved(cluster.folder.model, mlp, models)


def test_a_late_joiner_with_another_schedule_is_refused_alone(tmp_path):
    models, futures = twins(), []

    def loop(model, index, join):
        with join(lr=0.2) as optimizer:
            scheduler = schedulers.ExponentialLR(optimizer, 0.5 if index else 0.99)
            take_steps(optimizer, model, index, 3, scheduler)
            futures.append(cluster.start(on_thread(loop, models), 1))
            wait_for(lambda: take_steps(optimizer, model, 0, 1, scheduler) or futures[0].done())

    with ThreadCluster(tmp_path, {"workers": 1}) as cluster:
        cluster.train(on_thread(loop, models))
    with pytest.raises(ef21.InputError, match="the schedules disagree"):
        futures[0].result()
    assert (cluster.summary["status"], cluster.summary["resyncs"]) == ("done", 0)
    assert_saved(cluster.folder.model, mlp, models[:1])
