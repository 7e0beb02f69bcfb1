"""`ef21.wrap` with a round every step: torch's own steps, and refusing what it cannot honour."""

from functools import partial

import pytest
import torch
from cluster import ThreadCluster
from own_loops import LOSSLESS, assert_same_weights, build, loss_on, mlp, take_steps, train, twins
from torch.optim import SGD, Adam, AdamW, RMSprop, lr_scheduler

import ef21

STEPS = 40


def grouped(kind, model, **settings):
    first, last = model[0].parameters(), model[-1].parameters()
    other = {"params": last, "lr": settings["lr"] / 2, "weight_decay": 0}
    return kind([{"params": first}, other], **settings)


def wrapper(join):
    return partial(ef21.wrap, *join.args, **join.keywords)


def pooled(model, optimizer, scheduler, steps=STEPS):
    for _ in range(steps):
        optimizer.zero_grad()
        ((loss_on(model, 0) + loss_on(model, 1)) / 2).backward()
        optimizer.step()
        scheduler.step()
    return model


def cosine(optimizer):
    return lr_scheduler.CosineAnnealingLR(optimizer, STEPS)


def one_cycle(optimizer):
    rates = [group["lr"] for group in optimizer.param_groups]
    return lr_scheduler.OneCycleLR(optimizer, rates, total_steps=STEPS + 1)


@pytest.mark.parametrize(
    ("kind", "settings", "schedule"),
    [
        (SGD, {"lr": 0.3}, cosine),
        (SGD, {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.02}, cosine),
        (SGD, {"lr": 0.1, "momentum": 0.8, "weight_decay": 0.02, "nesterov": True}, one_cycle),
        (Adam, {"lr": 0.02, "weight_decay": 0.02, "betas": (0.8, 0.99), "eps": 1e-6}, cosine),
        (AdamW, {"lr": 0.02, "weight_decay": 0.1}, one_cycle),
    ],
)
def test_uncompressed_it_takes_torchs_steps_on_the_pooled_batch(tmp_path, kind, settings, schedule):
    def loop(model, index, join):
        with wrapper(join)(grouped(kind, model, **settings), **LOSSLESS) as optimizer:
            assert isinstance(optimizer, ef21.Optimizer)
            take_steps(optimizer, model, index, STEPS, schedule(optimizer))

    train(tmp_path, models := twins(), loop)
    optimizer = grouped(kind, reference := build(mlp), **settings)
    assert_same_weights(models[0], pooled(reference, optimizer, schedule(optimizer)), 1e-5)


def test_adam_counts_the_steps_of_each_parameter_and_none_that_all_skip(tmp_path):
    def steps(optimizer, model, sites):
        for step in range(12):
            optimizer.zero_grad()
            (sum(loss_on(model, site) for site in sites) / len(sites)).backward()
            if step < 5:
                model[0].weight.grad = None
            if step == 0 and len(sites) == 1:
                model[0].bias.grad.fill_(torch.inf)
            if step or len(sites) == 1:
                optimizer.step()

    def loop(model, index, join):
        with wrapper(join)(Adam(model.parameters(), 0.02), **LOSSLESS) as optimizer:
            steps(optimizer, model, [index])

    train(tmp_path, models := twins(), loop)
    reference = build(mlp)
    steps(Adam(reference.parameters(), 0.02), reference, [0, 1])
    assert_same_weights(models[0], reference, 1e-5)


def test_sgd_without_momentum_learns_under_compression(tmp_path):
    def loop(model, index, join):
        with wrapper(join)(SGD(model.parameters(), 0.3), uplink="topk:3%") as optimizer:
            take_steps(optimizer, model, index, 150)
        return loss_on(model, index).item()

    assert max(train(tmp_path, twins(), loop).results) < 0.15


def test_any_other_optimizer_runs_as_itself(tmp_path):
    def loop(model, index, join):
        with wrapper(join)(grouped(RMSprop, model, lr=0.01), **LOSSLESS) as optimizer:
            take_steps(optimizer, model, index, STEPS, cosine(optimizer))

    cluster = train(tmp_path, models := twins(count=1), loop)
    optimizer = grouped(RMSprop, reference := build(mlp), lr=0.01)
    take_steps(optimizer, reference, 0, STEPS, cosine(optimizer))
    assert_same_weights(models[0], reference, 1e-5)
    assert (cluster.summary["method"], cluster.summary["exchanges"]) == ("ef21-local", STEPS)


def stepped(model):
    optimizer = Adam(model.parameters())
    take_steps(optimizer, model, 0, 1)
    return optimizer


def differing(kind, key, first, second):
    return lambda model: kind(
        [
            {"params": model[0].parameters(), key: first},
            {"params": model[2].parameters(), key: second},
        ]
    )


@pytest.mark.parametrize(
    ("make", "keywords", "cause"),
    [
        (lambda model: Adam(model.parameters(), amsgrad=True), {}, "amsgrad"),
        (lambda model: AdamW(model.parameters(), maximize=True), {}, "maximize"),
        (lambda model: SGD(model.parameters(), momentum=0.9, dampening=0.1), {}, "dampening"),
        (differing(Adam, "betas", (0.9, 0.99), (0.8, 0.99)), {}, "betas"),
        (differing(Adam, "eps", 1e-8, 1e-6), {}, "eps"),
        (differing(SGD, "momentum", 0.9, 0.5), {}, "momentum"),
        (stepped, {}, "state of earlier steps"),
        (lambda model: Adam(model.parameters()), {"eta": 0.2}, "no keyword eta"),
        (lambda model: RMSprop(model.parameters()), {"method": "ef21-sgd"}, "leave out method"),
        (lambda model: model.parameters(), {}, "its torch optimizer"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(make, keywords, cause):
    model = mlp()
    with pytest.raises(ef21.InputError, match=cause):
        ef21.wrap(model, make(model), **keywords)


@pytest.mark.parametrize(
    "settings", [{"step.size": 0.5}, {"step.rule": "adam"}, {"method.name": "ef14-sgd"}], ids=str
)
def test_a_job_that_would_change_the_steps_is_refused(tmp_path, settings):
    model = mlp()
    with ThreadCluster(tmp_path, {"workers": 1} | settings) as cluster:
        with pytest.raises(ef21.InputError, match=next(iter(settings))):
            ef21.wrap(model, SGD(model.parameters(), 0.1, 0.9), **cluster.keywords())
        cluster.stop()


def test_a_setting_that_changes_in_mid_run_is_refused(tmp_path):
    def loop(model, _, join):
        with wrapper(join)(own := Adam(model.parameters())) as optimizer:
            take_steps(optimizer, model, 0, 2)
            own.param_groups[0]["eps"] = 0.1
            with pytest.raises(ef21.InputError, match="eps"):
                take_steps(optimizer, model, 0, 1)
            own.add_param_group({"params": torch.zeros(1, requires_grad=True)})
            with pytest.raises(ef21.InputError, match="groups are fixed"):
                optimizer.step()

    assert train(tmp_path, twins(count=1), loop).summary["rounds"] == 2
