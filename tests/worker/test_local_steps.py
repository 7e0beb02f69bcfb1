"""Local steps through users' loops, on real sockets."""

import copy
import threading
import time
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from cluster import PATIENCE, ThreadCluster, assert_replicas_equal, read_ledger
from own_loops import (
    LOSSLESS,
    assert_same_weights,
    assert_saved,
    build,
    loss_on,
    mlp,
    on_thread,
    shard,
    take_steps,
    train,
    train_and_check,
    twins,
)
from torch import nn
from torch.optim import LBFGS, SGD, AdamW, lr_scheduler

import ef21
from ef21.worker.transport.connection import Connection


def wrap(join, optimizer, **keywords):
    return ef21.wrap(*join.args, optimizer, **join.keywords | keywords)


def wide():
    return nn.Sequential(
        nn.Linear(8, 48), nn.Tanh(), nn.Linear(48, 48), nn.Tanh(), nn.Linear(48, 3)
    )


def adamw(model):
    return AdamW(model.parameters(), 0.01)


def decay(optimizer):
    return lr_scheduler.LambdaLR(optimizer, lambda done: np.power(0.97, done))


def run_batches(optimizer, model, index, steps, scheduler=None):
    for _ in optimizer.batches([None], steps=steps):
        take_steps(optimizer, model, index, 1, scheduler)


@pytest.mark.parametrize("lag", [0, 3, 8])
def test_a_lone_site_takes_its_optimizers_own_steps_and_close_sends_the_rest(tmp_path, lag):
    def loop(model, index, join):
        with wrap(join, adamw(model), local_steps=8, lag=lag, **LOSSLESS) as optimizer:
            take_steps(optimizer, model, index, 29, decay(optimizer))

    cluster = train_and_check(tmp_path, models := twins(count=1), loop)
    optimizer = adamw(reference := build(mlp))
    take_steps(optimizer, reference, 0, 29, decay(optimizer))
    assert_same_weights(models[0], reference, 1e-5)
    rows = [row for row in read_ledger(tmp_path) if row["kind"] == "round"]
    assert sorted({int(row["round"]) for row in rows}) == [8, 16, 24, 29]
    assert (cluster.summary["rounds"], cluster.summary["exchanges"]) == (29, 4)


def test_the_first_round_moves_x_by_the_mean_displacement_times_one_plus_mu(tmp_path):
    def loop(model, index, join):
        with wrap(join, adamw(model), local_steps=5, **LOSSLESS) as optimizer:
            run_batches(optimizer, model, index, 5)

    train(tmp_path, models := twins(), loop)
    flat = lambda model: nn.utils.parameters_to_vector(model.parameters()).detach()  # noqa: E731
    start, moves = flat(build(mlp)), []
    for index, model in enumerate(twins()):
        take_steps(adamw(model), model, index, 5)
        moves.append(flat(model) - start)
    mean = sum(moves) / 2
    shrinkage = mean.norm() / (sum(move.square().sum() for move in moves) / 2).sqrt()
    moved = flat(models[0]) - start
    gain = float(moved.norm() / mean.norm())
    torch.testing.assert_close(moved, gain * mean, atol=1e-6, rtol=0)
    assert 1 < gain == pytest.approx(1 + (1 - shrinkage.item() ** 1.3) * (1 - 1 / 5), abs=0.04)


def test_steps_go_on_while_the_broadcast_is_awaited(tmp_path):
    ahead = threading.Event()

    def loop(model, index, join):
        with wrap(join, adamw(model), local_steps=8, lag=4) as optimizer:
            assert index == 0 or ahead.wait(PATIENCE)
            take_steps(optimizer, model, index, 11)
            assert (optimizer.round, optimizer.shared_round) == (11, 0)
            ahead.set()
            take_steps(optimizer, model, index, 1)
            assert optimizer.shared_round == 8

    train(tmp_path, twins(), loop)


def test_timing_changes_no_bit(tmp_path):
    def loop(late, model, index, join):
        with wrap(join, adamw(model), local_steps=8) as optimizer:
            for step in range(40):
                time.sleep(0.003 * (index == late and step % 3))
                take_steps(optimizer, model, index, 1)

    runs = [train(tmp_path / str(late), twins(wide), partial(loop, late)) for late in (0, 1)]
    assert runs[0].summary["model_sha256"] == runs[1].summary["model_sha256"]


@pytest.mark.parametrize("stop_at", [3, 8, 9, 13])
@pytest.mark.parametrize("own", [True, False])
def test_a_stop_and_a_resume_change_no_bit(tmp_path, stop_at, own):
    def loop(folder, stop, model, index, join):
        keywords = {"local_steps": 8, "lag": 3, "out": folder / f"site-{index}"}
        made = wrap(join, adamw(model), **keywords) if own else join(0.01, rule="adam", **keywords)
        with made as optimizer:
            scheduler = decay(optimizer)
            for _ in optimizer.batches([None], steps=30):
                if stop and optimizer.round + 1 == stop_at:
                    optimizer.stop()
                take_steps(optimizer, model, index, 1, scheduler)

    whole = train(tmp_path / "whole", twins(wide), partial(loop, tmp_path / "a", False))
    with ThreadCluster(tmp_path / "cut", {"workers": 2}) as cluster:
        first = on_thread(partial(loop, tmp_path / "b", True), twins(wide))
        for future in [cluster.start(first, index) for index in range(2)]:
            assert isinstance(future.exception(PATIENCE), ef21.RunStopped)
        cluster.stop()
    resumed = train(tmp_path / "cut", twins(wide), partial(loop, tmp_path / "b", False))
    assert resumed.summary["model_sha256"] == whole.summary["model_sha256"]


def test_batches_ends_on_the_shared_weights_and_shared_weights_shows_them_meanwhile(tmp_path):
    def loop(model, index, join):
        seen = []
        with wrap(join, adamw(model), local_steps=4, lag=0) as optimizer:
            for end in (10, 20):
                run_batches(optimizer, model, index, end)
                seen.append(copy.deepcopy(model))
            take_steps(optimizer, model, index, 6)
            own = copy.deepcopy(model)
            with optimizer.shared_weights():
                seen.append(copy.deepcopy(model))
                with pytest.raises(ef21.InputError, match="shared_weights"):
                    optimizer.step()
            assert_same_weights(model, own, 0)
            assert not torch.equal(own[0].weight, seen[-1][0].weight)
        return seen

    for ours, theirs in zip(*train(tmp_path, twins(wide), loop).results, strict=True):
        assert_same_weights(ours, theirs, 0)


def test_a_gradient_scaler_and_its_overflows_leave_the_steps_as_they_are(tmp_path):
    def steps(optimizer, model):
        scaler = torch.GradScaler("cpu", init_scale=1024)
        for step in range(12):
            optimizer.zero_grad()
            scaler.scale(loss_on(model, 0) * (torch.inf if step == 5 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 512

    def loop(model, _, join):
        with wrap(join, SGD(model.parameters(), 0.1, 0.9), local_steps=4, **LOSSLESS) as optimizer:
            steps(optimizer, model)

    train(tmp_path, models := twins(count=1), loop)
    reference = build(mlp)
    steps(SGD(reference.parameters(), 0.1, 0.9), reference)
    assert_same_weights(models[0], reference, 1e-5)


def test_an_optimizer_may_call_its_closure_many_times(tmp_path):
    def steps(optimizer, model):
        def closure():
            optimizer.zero_grad()
            (loss := loss_on(model, 0)).backward()
            return loss

        return [optimizer.step(closure).item() for _ in range(3)]

    def loop(model, _, join):
        with wrap(join, LBFGS(model.parameters(), 0.1, 3), local_steps=4) as optimizer:
            return steps(optimizer, model)

    (losses,) = train(tmp_path, twins(count=1), loop).results
    reference = build(mlp)
    assert losses == pytest.approx(steps(LBFGS(reference.parameters(), 0.1, 3), reference))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_parameters_that_are_copies_of_x_learn_too(tmp_path, dtype):
    inputs, labels = shard(0)

    def loop(model, _, join):
        with wrap(join, adamw(model), local_steps=4) as optimizer:
            for _ in range(60):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(inputs.to(dtype)), labels).backward()
                optimizer.step()
        return nn.functional.cross_entropy(model(inputs.to(dtype)), labels).item()

    losses = train(tmp_path, twins(lambda: mlp().to(dtype)), loop).results
    assert losses[0] == losses[1] < 0.1


def test_batch_norm_on_unlike_sites_moves_to_shared_statistics(tmp_path):
    def make():
        return nn.Sequential(nn.BatchNorm1d(8), *mlp())

    def loop(model, index, join):
        inputs, labels = shard(index, 64)
        with wrap(join, adamw(model), local_steps=8) as optimizer:
            for _ in optimizer.batches([None], steps=90):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(inputs + 3 * index), labels).backward()
                optimizer.step()
            return model[0].training

    cluster = train_and_check(tmp_path, twins(make), loop, make=make)
    assert cluster.results == [False, False]


def test_weights_loaded_just_before_close_do_not_reach_the_shared_model(tmp_path, caplog):
    def loop(model, index, join):
        with wrap(join, adamw(model), local_steps=8) as optimizer:
            take_steps(optimizer, model, index, 11)
            nn.init.constant_(model[0].weight, 100)

    cluster = train(tmp_path, models := twins(), loop)
    assert assert_saved(cluster.folder.model, mlp, models)[0].weight.abs().max() < 1
    assert "0.weight" in caplog.text


def test_a_loop_that_clamps_after_every_step_loses_none_at_close(tmp_path, caplog):
    def steps(optimizer, model):
        for _ in range(11):
            take_steps(optimizer, model, 0, 1)
            with torch.no_grad():
                model[0].weight.clamp_(-0.2, 0.2)

    def loop(model, _, join):
        with wrap(join, adamw(model), local_steps=64, **LOSSLESS) as optimizer:
            steps(optimizer, model)

    train(tmp_path, models := twins(count=1), loop)
    steps(adamw(reference := build(mlp)), reference)
    assert_same_weights(models[0], reference)
    assert len(caplog.records) == 1


def test_an_interrupted_wait_loses_no_step(tmp_path, monkeypatch):
    def loop(model, index, join):
        with wrap(join, adamw(model), local_steps=4, lag=2, **LOSSLESS) as optimizer:
            take_steps(optimizer, model, index, 5)
            with monkeypatch.context() as patch:
                patch.setattr(Connection, "receive", Mock(side_effect=KeyboardInterrupt))
                with pytest.raises(KeyboardInterrupt):
                    take_steps(optimizer, model, index, 1)
            run_batches(optimizer, model, index, 12)

    train(tmp_path, models := twins(count=1), loop)
    take_steps(adamw(reference := build(mlp)), reference, 0, 12)
    assert_same_weights(models[0], reference)


def test_a_batch_of_nan_is_counted_and_leaves_the_statistics_whole(tmp_path):
    def loop(model, _, join):
        inputs, labels = shard(0)
        with wrap(join, adamw(model), local_steps=8) as optimizer:
            for step in range(16):
                optimizer.zero_grad()
                outputs = model(inputs * (1 if step % 4 else torch.nan))
                nn.functional.cross_entropy(outputs, labels).backward()
                optimizer.step()
                assert model[0].running_mean.isfinite().all()

    cluster = train(tmp_path, [nn.Sequential(nn.BatchNorm1d(8), *mlp())], loop)
    assert cluster.summary["workers"][0]["skipped_batches"] == 4


def test_a_straggler_ends_each_loop_on_the_shared_weights(tmp_path):
    def loop(model, index, join):
        with wrap(join, adamw(model), local_steps=4, lag=2) as optimizer:
            for end in (22, 44):
                for _ in optimizer.batches([None], steps=end):
                    time.sleep(0.03 * index)
                    take_steps(optimizer, model, index, 1)
                own = copy.deepcopy(model)
                with optimizer.shared_weights():
                    assert_same_weights(model, own, 0)

    train(tmp_path, twins(), loop, {"cluster.deadline": 0.02, "rounds": 44})


def test_a_late_joiner_takes_up_the_runs_step_and_schedule(tmp_path):
    begun, joined, rates = threading.Event(), threading.Event(), [{}, {}]

    def loop(model, index, join):
        assert index == 0 or begun.wait(PATIENCE)
        with wrap(join, adamw(model)) as optimizer:
            scheduler = lr_scheduler.ExponentialLR(optimizer, 0.999)
            if index:
                joined.set()
            for _ in optimizer.batches([None]):
                if optimizer.round > 10:
                    begun.set()
                    joined.wait(0.1)
                take_steps(optimizer, model, index, 1, scheduler)
                rates[index][optimizer.round] = scheduler.get_last_lr()[0]

    with ThreadCluster(tmp_path, {"workers": 1, "method.local_steps": 4, "rounds": 400}) as cluster:
        both = on_thread(loop, twins())
        for future in [cluster.start(both, index) for index in range(2)]:
            future.result(PATIENCE)
        cluster.wait()
    assert_replicas_equal(cluster.summary, 2)
    assert min(rates[1]) > 10
    assert rates[1] == pytest.approx({step: rates[0][step] for step in rates[1]})


@pytest.mark.parametrize("elastic", [True, False])
def test_auto_lets_a_slow_site_take_fewer_steps_only_under_batches(tmp_path, monkeypatch, elastic):
    # The timings are real, but the choice that rests on their finer points is fixed.
    pace = ef21.common.algorithm.pacing.Pace(8, 2)
    monkeypatch.setattr("ef21.common.algorithm.pacing.fastest", lambda *_: pace)

    def loop(model, index, join):
        taken = 0
        with wrap(join, adamw(model), local_steps="auto") as optimizer:
            scheduler = decay(optimizer)
            for _ in optimizer.batches([None], steps=48) if elastic else range(48):
                time.sleep(0.05 * index)
                take_steps(optimizer, model, index, 1, scheduler)
                taken += 1
        return taken, scheduler.last_epoch

    cluster = train(tmp_path, twins(), loop)
    (fast, _), (slow, scheduled) = cluster.results
    assert (fast, cluster.summary["rounds"], slow < 48) == (48, 48, elastic)
    assert scheduled > 40
    assert "a step takes" in cluster.summary["pace_reason"]
