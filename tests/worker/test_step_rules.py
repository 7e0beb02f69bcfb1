"""The step rules, against values derived by hand and against torch's optimizers."""

import math

import pytest
import torch
from own_loops import LOSSLESS, assert_same_weights, build, loss_on, mlp, plain_loop, train, twins
from own_loops import train_and_check as check
from torch import nn


def path_of_x(folder, gradients, **keywords):
    """Start at x = (1, 2), give the optimizer these gradients, and return x after each."""
    model = nn.ParameterList([torch.tensor([1.0, 2.0])])

    def loop(model, _, join):
        path = []
        with join(**LOSSLESS, **keywords) as optimizer:
            for gradient in gradients:
                model[0].grad = torch.tensor(gradient, dtype=torch.float32)
                optimizer.step()
                path.append(model[0].tolist())
        return path

    return train(folder, [model], loop).results[0]


# With η = ½, the gradients (6, 8) and (−3, 4) give v = (3, 4) and then (0, 4).
@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({}, [[0.7, 1.6], [0.7, 1.2]]),
        # x is first multiplied by 1 − 0.1·2.
        ({"weight_decay": 2}, [[0.5, 1.2], [0.4, 0.56]]),
        ({"rule": "normalized"}, [[0.94, 1.92], [0.94, 1.82]]),
        # m = (4.5, 8) and then (2.25, 12), divided by ½ and ¾. So √m = (3, 4), then (√3, 4).
        ({"rule": "adamw", "beta": 0.5, "epsilon": 1}, [[0.925, 1.92], [0.925, 1.84]]),
        ({"rule": "adamw", "beta": 0.5, "weight_decay": 2}, [[0.7, 1.5], [0.56, 1.1]]),
        # v = (6, 8) and then (1.5, 6).
        ({"init": "gradient"}, [[0.4, 1.2], [0.25, 0.6]]),
    ],
    ids=str,
)
def test_two_steps_by_hand(tmp_path, keywords, expected):
    path = path_of_x(tmp_path, [(6, 8), (-3, 4)], lr=0.1, eta=0.5, **keywords)
    assert path == [pytest.approx(x, abs=1e-6) for x in expected]


@pytest.mark.parametrize(
    ("schedule", "after_warm_up"),
    [
        ("constant", [1, 1, 1]),
        ("linear", [1, 2 / 3, 1 / 3]),
        ("cosine", [1, 3 / 4, 1 / 4]),
        ("inverse-sqrt", [1, 1 / math.sqrt(2), 1 / math.sqrt(3)]),
    ],
)
def test_a_schedule_follows_the_warm_up(tmp_path, schedule, after_warm_up):
    path = path_of_x(tmp_path, [(1, 0)] * 5, lr=1, eta=1, warmup=2, schedule=schedule, rounds=5)
    steps = -torch.tensor([1] + [x[0] for x in path]).diff()
    assert steps.tolist() == pytest.approx([1 / 2, 1, *after_warm_up], abs=1e-6)


def groups_of(model, lr, **extra):
    return [
        {"params": [model[0].weight, model[2].weight], **extra},
        {"params": [model[0].bias, model[2].bias], "lr": lr},
        {"params": []},
    ]


def train_centrally(make_optimizer, rounds):
    model = build(mlp)
    optimizer = make_optimizer(model)
    for _ in range(rounds):
        optimizer.zero_grad()
        ((loss_on(model, 0) + loss_on(model, 1)) / 2).backward()
        optimizer.step()
    return model


def test_sgd_is_torchs_momentum_sgd_at_a_tenth_of_the_lr_in_each_group(tmp_path):
    def loop(model, index, join):
        return plain_loop(12, lr=0.5, params=groups_of(model, 0.1), **LOSSLESS)(model, index, join)

    check(tmp_path, models := twins(), loop)
    reference = train_centrally(lambda m: torch.optim.SGD(groups_of(m, 0.01), 0.05, 0.9), 12)
    assert_same_weights(models[0], reference)


def test_adamw_without_momentum_is_torchs_in_each_group(tmp_path):
    def loop(model, index, join):
        groups = groups_of(model, 0.003, weight_decay=0.3)
        settings = {"lr": 0.01, "rule": "adamw", "eta": 1, "beta": 0.9, "epsilon": 1e-4}
        return plain_loop(12, params=groups, **settings, **LOSSLESS)(model, index, join)

    def adamw(model):
        groups = groups_of(model, 0.003, weight_decay=0.3)
        return torch.optim.AdamW(groups, 0.01, (0.0, 0.9), 1e-4, weight_decay=0)

    check(tmp_path, models := twins(), loop)
    assert_same_weights(models[0], train_centrally(adamw, 12))
