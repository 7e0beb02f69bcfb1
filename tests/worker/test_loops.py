"""Training loops as people really write them."""

import copy
import io
import time

import numpy as np
import pytest
import torch
from cluster import PATIENCE, ThreadCluster, assert_replicas_equal, read_ledger, wait_for
from own_loops import (
    LOSSLESS,
    assert_same_weights,
    assert_saved,
    build,
    loss_on,
    mlp,
    on_thread,
    plain_loop,
    shard,
    take_steps,
    train,
    train_and_check,
    twins,
)
from torch import nn
from torch.optim import optimizer as torch_optimizer
from torch.utils.data import DataLoader, DistributedSampler

import ef21
from ef21.common.storage.tables import read_rows


def test_accumulated_and_clipped_gradients_move_x_as_in_torch(tmp_path):
    def fit(model, optimizer):
        for _ in range(5):
            optimizer.zero_grad(set_to_none=False)
            for index in range(3):
                loss_on(model, index).backward()
            assert nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
            optimizer.step()

    def loop(model, _, join):
        with join(lr=0.5, **LOSSLESS) as optimizer:
            fit(model, optimizer)

    cluster = train_and_check(tmp_path, models := twins(), loop)
    fit(reference := build(mlp), torch.optim.SGD(reference.parameters(), 0.05, 0.9))
    assert cluster.summary["rounds"] == 5
    assert_same_weights(models[0], reference)


def test_step_hooks_and_the_profiler_see_each_step_once(tmp_path):
    def loop(model, _, join):
        calls = []
        with join(lr=0.1) as optimizer:
            registrars = [
                optimizer.register_step_pre_hook,
                optimizer.register_step_post_hook,
                torch_optimizer.register_optimizer_step_pre_hook,
                torch_optimizer.register_optimizer_step_post_hook,
            ]
            for register in registrars:
                with register(lambda seen, *_: calls.append(seen.round)):
                    optimizer.step()
            with torch.autograd.profiler.profile() as profile:
                optimizer.step()
        assert calls == [0, 2, 2, 4]
        names = [event.name for event in profile.function_events]
        assert names.count("Optimizer.step#Optimizer.step") == 1

    assert train_and_check(tmp_path, [build(mlp)], loop).summary["rounds"] == 5


def test_autocast_around_the_whole_step_leaves_the_replicas_equal(tmp_path):
    def make():
        return nn.Sequential(nn.Linear(8, 64), nn.Linear(64, 64), nn.Linear(64, 3))

    def loop(model, index, join):
        with join(lr=0.01, rule="adamw") as optimizer:
            for _ in range(10):
                with torch.autocast("cpu", torch.bfloat16, enabled=index == 1):
                    take_steps(optimizer, model, index, 1)

    train_and_check(tmp_path, models := twins(make), loop, make=make)
    assert loss_on(models[1], 1) < 0.5 * loss_on(build(make), 1)


def test_torchs_random_state_and_default_type_are_the_loops_own(tmp_path):
    def loop(model, index, join):
        before = torch.get_rng_state()
        with join(lr=0.01, rule="adamw") as optimizer:
            model(torch.ones(2, 64)).sum().backward()
            optimizer.step()
        assert torch.equal(torch.get_rng_state(), before)

    torch.set_default_dtype(torch.bfloat16)
    try:
        train(tmp_path, [nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))], loop)
    finally:
        torch.set_default_dtype(torch.float32)


def test_storm_runs_its_closure_at_both_points(tmp_path):
    """f = ½(x − b)² with b = 0, 2, 4, η = γ = ½ and x = 8.

    w = s(x) + ½(w − s(x_old)) is 8 − 4 = 4, then 4 + ½(4 − 6) = 3, then ½ + ½(3 − 2) = 1.
    """

    def loop(model, _, join):
        losses = []
        with join(lr=0.5, eta=0.5, method="ef21-storm", **LOSSLESS) as optimizer:
            with pytest.raises(ef21.InputError, match=r"call step\(closure\)"):
                optimizer.step()
            for target in (0, 2, 4):

                def closure(target=target):
                    optimizer.zero_grad()
                    loss = (model[0] - target).square() / 2
                    loss.backward()
                    return loss

                with torch.no_grad():
                    losses.append(optimizer.step(closure).item())
        return losses

    models = [nn.ParameterList([torch.tensor(8.0)]) for _ in range(2)]
    assert train(tmp_path, models, loop).results == [[32, 8, 0.125]] * 2
    assert models[1][0].item() == 4


def test_a_state_dict_carries_the_momentum_and_the_lr_into_another_run(tmp_path):
    saved = [io.BytesIO(), io.BytesIO()]

    def first(model, index, join):
        with join(lr=0.2, **LOSSLESS) as optimizer:
            take_steps(optimizer, model, index, 4)
            optimizer.param_groups[0]["lr"] = 0.1
            torch.save([model.state_dict(), optimizer.state_dict()], saved[index])
            take_steps(optimizer, model, index, 4)

    def second(model, index, join):
        weights, state = torch.load(io.BytesIO(saved[index].getvalue()))
        model.load_state_dict(weights)
        with join(lr=0.2, **LOSSLESS) as optimizer:
            optimizer.load_state_dict(state)
            take_steps(optimizer, model, index, 2)
            optimizer.load_state_dict(optimizer.state_dict())
            take_steps(optimizer, model, index, 2)

    train_and_check(tmp_path / "first", whole := twins(), first)
    train_and_check(tmp_path / "second", continued := twins(), second)
    assert_same_weights(continued[0], whole[0])


def test_misuse_is_refused_and_the_loop_can_go_on(tmp_path):
    def loop(model, index, join):
        with join(lr=0.2) as optimizer:
            take_steps(optimizer, model, index, 2)
            state = copy.deepcopy(optimizer.state_dict())
            foreign = torch.optim.AdamW(model.parameters()).state_dict()
            misuses = {
                "must come from ef21": lambda: optimizer.load_state_dict(foreign),
                "groups are fixed": lambda: optimizer.add_param_group({"params": []}),
                "already has an open optimizer": lambda: join(lr=0.2),
                "needs steps": lambda: next(optimizer.batches([1])),
                "gave no batch": lambda: next(optimizer.batches([], 9)),
                "cannot start again": lambda: list(optimizer.batches(iter([1]), 9)),
                "loss must be a single number": lambda: optimizer.log(loss=torch.ones(2)),
                "count is a number of samples": lambda: optimizer.log(loss=1, count=0.5),
            }
            for cause, misuse in misuses.items():
                with pytest.raises(ef21.InputError, match=cause):
                    misuse()
            torch.testing.assert_close(optimizer.state_dict()["state"], state["state"])
            stale = loss_on(model, index)
            take_steps(optimizer, model, index, 2)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                stale.backward()

    assert train_and_check(tmp_path, [mlp()], loop).summary["rounds"] == 4


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"momentum": 0.9}, "no keyword momentum; use eta"),
        ({"uplnk": "sign"}, "use uplink"),
        ({"uplink": "topk:"}, "method.uplink"),
        ({"lr": "fast"}, "step.size = 'fast'"),
        ({"lr": float("nan")}, "step.size = nan"),
        ({"size": 0.3}, "lr and size are one setting"),
        ({"samples": 0}, "samples is the size"),
        ({"server": None}, "has no server"),
        ({"params": [torch.zeros(1)]}, "not part of the model"),
        ({"params": [{"params": [], "betas": (0.9, 0.99)}]}, "betas cannot differ"),
    ],
)
def test_a_bad_keyword_is_named(tmp_path, keywords, cause):
    with ThreadCluster(tmp_path, {}) as cluster, pytest.raises(ef21.InputError, match=cause):
        ef21.Optimizer(mlp(), **cluster.keywords() | {"lr": 0.1} | keywords)


def test_a_keyword_never_overrides_the_job_or_another_worker(tmp_path):
    conflicts = {
        "method.eta = 0.5, but the master's job has 0.25": {"eta": 0.5},
        "step.size = 0.1, but the run has 0.25": {"lr": 0.1},
        "step.rule = 'sgd', but the run has 'normalized'": {"rule": "sgd"},
        "rounds = 5, but the run has 'no value'": {"rounds": 5},
    }
    models = twins()
    with ThreadCluster(tmp_path, {"workers": 2, "method.eta": 0.25}) as cluster:
        with pytest.raises(ef21.InputError, match="pass lr="):
            ef21.Optimizer(mlp(), **cluster.keywords())
        loop = plain_loop(3, lr=np.float32(0.25), rule="normalized")
        founder = cluster.start(on_thread(loop, models), 0)
        wait_for(lambda: cluster.said("worker-0 joined"))
        for cause, keywords in conflicts.items():
            with pytest.raises(ef21.InputError, match=cause):
                ef21.Optimizer(mlp(), **cluster.keywords(), **keywords)
        local = plain_loop(3, lr=None, uplink="sign", value_bits=16)
        job = cluster.start(on_thread(local, models), 1).result(PATIENCE).job
        assert founder.result(PATIENCE).job.method.uplink == "auto"
        assert_replicas_equal(cluster.wait())
    assert (job.step.rule, job.step.size, job.method.uplink) == ("normalized", 0.25, "sign")
    assert_saved(cluster.folder.model, mlp, models)


def test_batches_keeps_unequal_sites_to_one_end_and_continues_its_pass(tmp_path):
    def loop(model, index, join):
        rows, seen = (2, 6, 20)[index], []
        loader = DataLoader(range(rows), 2)
        with join(lr=0.2, samples=rows) as optimizer:
            for end in (4, 8, 12):
                for batch in optimizer.batches(loader, end):
                    seen += batch.tolist()
                    take_steps(optimizer, model, index, 1)
        assert seen == [number % rows for number in range(24)]

    cluster = train_and_check(tmp_path, twins(count=3), loop)
    assert sorted((w["samples"], w["round"]) for w in cluster.summary["workers"]) == [
        (rows, 12) for rows in (2, 6, 20)
    ]
    assert not cluster.folder.all_sites_model.exists()


def test_batches_counts_rounds_not_batches_and_reshuffles_a_distributed_sampler(tmp_path):
    def loop(model, index, join):
        loader = DataLoader(range(12), 6, sampler=DistributedSampler(range(12), 2, index))
        with join(lr=0.2) as optimizer:
            seen = []
            for batch in optimizer.batches(loader):
                seen.append(tuple(batch.tolist()))
                take_steps(optimizer, model, index, len(seen) % 2 == 0)
        return len(set(seen))

    assert train_and_check(tmp_path, twins(), loop, {"rounds": 3}).results == [6, 6]


def test_a_with_block_ends_quietly_at_the_jobs_last_round(tmp_path):
    cluster = train_and_check(tmp_path, twins(), plain_loop(100), {"rounds": 4})
    assert [optimizer.round for optimizer in cluster.results] == [4, 4]
    with pytest.raises(ef21.RunEnded, match="after 4 rounds"):
        cluster.results[0].step()


def test_when_a_plain_loop_ends_early_the_others_finish_and_both_models_are_kept(tmp_path):
    def loop(model, index, join):
        plain_loop(3 if index == 0 else 9)(model, index, join)

    models = twins(count=3)
    with ThreadCluster(tmp_path, {"workers": 3}) as cluster:
        cluster.train(on_thread(loop, models))
    hashes = {worker["name"]: worker["model_sha256"] for worker in cluster.summary["workers"]}
    assert hashes["worker-1"] == hashes["worker-2"] == cluster.summary["model_sha256"]
    assert (cluster.summary["rounds"], cluster.summary["resyncs"]) == (9, 0)
    assert cluster.said("worker-0 ended its loop after round 3.*model.all-sites.safetensors")
    assert_saved(cluster.folder.all_sites_model, mlp, models[:1])
    assert_saved(cluster.folder.model, mlp, models[1:])


def test_a_worker_may_pause_for_longer_than_any_timeout(tmp_path):
    def loop(model, index, join):
        with join(lr=0.2, **LOSSLESS) as optimizer:
            take_steps(optimizer, model, index, 2)
            # The master gives up on silence after one grace period, and a worker after three.
            time.sleep(index * 6.5)
            take_steps(optimizer, model, index, 2)

    cluster = train_and_check(tmp_path, twins(), loop, {"cluster.grace": 2})
    assert cluster.said("for worker-1: alive, but has not finished its step")
    assert not cluster.said("silent|lost its connection|is back")
    assert not any(worker["missing_rounds"] for worker in cluster.summary["workers"])


def test_metrics_are_pooled_by_their_counts(tmp_path):
    def loop(model, index, join):
        with join(lr=0.2) as optimizer:
            take_steps(optimizer, model, index, 2)
            optimizer.log(loss=torch.tensor(1.0 + 4 * index, requires_grad=True), count=1)
            optimizer.log(loss=np.float32(3 + 2 * index), count=torch.tensor(1 + 4 * index))
            optimizer.log(test_accuracy=0.5 if index else float("nan"), count=index)

    summary = train_and_check(tmp_path, twins(), loop).summary
    assert (summary["loss"], summary["test_accuracy"]) == ((2 * 2 + 6 * 5) / 8, 0.5)
    rows = [row for row in read_rows(tmp_path / "metrics.csv") if row["name"] == "loss"]
    assert {(row["round"], row["worker"], row["value"], row["count"]) for row in rows} == {
        ("2", "worker-0", "2", "2"),
        ("2", "worker-1", "5", "6"),
        ("2", "pooled", "4.25", "8"),
    }


def test_out_keeps_the_workers_own_model_and_ledger(tmp_path):
    def loop(model, index, join):
        plain_loop(3, out=tmp_path / str(index), name=f"site-{index}")(model, index, join)

    train_and_check(tmp_path / "run", models := twins(), loop)
    assert_saved(tmp_path / "1/model.safetensors", mlp, models)
    rows = [row for row in read_ledger(tmp_path / "1") if row["kind"] == "round"]
    assert sorted((row["worker"], row["round"]) for row in rows) == [
        ("site-1", n) for n in "112233"
    ]


def test_a_batch_of_nan_is_skipped_and_spoils_no_statistics(tmp_path):
    def make():
        return nn.Sequential(nn.Linear(8, 3), nn.BatchNorm1d(3))

    def loop(model, index, join):
        with join(lr=0.2) as optimizer:
            (model(shard(0)[0] * (torch.nan if index else 1)).sum()).backward()
            optimizer.step()
            take_steps(optimizer, model, index, 2)

    cluster = train_and_check(tmp_path, twins(make), loop, make=make)
    assert cluster.said("worker-1 skipped a batch")
