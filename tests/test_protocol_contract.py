"""The protos' comments suffice: a worker written from them has the bits of ef21's own."""

import hashlib
import threading
from functools import partial

import grpc
import numpy as np
import pytest
import torch
from cluster import PATIENCE, ThreadCluster
from numpy_worker import Worker
from safetensors.numpy import load_file
from torch import nn

import ef21
from ef21.common.net.tokens import MASTER_NAME, Token
from ef21.v1.model_pb2 import TensorSpec
from ef21.v1.round_pb2 import Update

ROUNDS, LR, DECAYS = 54, 0.125, (0.25, 0.0, 0.0)
WEIGHTS = {
    "matrix": np.random.default_rng(0).standard_normal((40, 32), np.float32),
    "fitful": np.ones(8, np.float32),
    "tiny": np.zeros(96, np.float32),
    "buffer": np.zeros(4, np.float32),
}
TRAINED = list(WEIGHTS)[:3]
TABLE = [
    TensorSpec(
        name=name,
        shape=value.shape,
        dtype="float32",
        role=TensorSpec.ROLE_TRAINED if name in TRAINED else TensorSpec.ROLE_BUFFER,
        group=row % len(TRAINED),
        digest=hashlib.sha256(value).digest()[:16],
    )
    for row, (name, value) in enumerate(WEIGHTS.items())
]
JOB = {"workers": 2, "step.size": LR, "method.uplink": "dense", "method.value_bits": 32}
ADAMW = {"step.rule": "adamw", "step.beta": 0.6, "step.epsilon": 1e-20, "step.fade": 0.3}


def gradients(index, number):
    """By name, or None for a skipped batch. Those of `tiny` straddle each threshold, then stop."""
    if number % 11 == 3 + index:
        return None
    noise = np.random.default_rng([index, number])
    found = {name: noise.standard_normal(WEIGHTS[name].shape, np.float32) for name in TRAINED}
    found["tiny"] *= np.float32(2.0 ** -np.arange(30, 126) * (number < 40))
    if number % (3 + 3 * index) == 2:
        del found["fitful"]
    return found


def torch_loop(index, keywords, rounds=10_000, going_on=lambda done: True):
    model = nn.Module()
    for name in TRAINED:
        model.register_parameter(name, nn.Parameter(torch.tensor(WEIGHTS[name])))
    model.register_buffer("buffer", torch.tensor(WEIGHTS["buffer"]))
    groups = [
        {"params": [parameter], "weight_decay": decay}
        for parameter, decay in zip(model.parameters(), DECAYS, strict=True)
    ]
    with ef21.Optimizer(model, params=groups, **keywords) as optimizer:
        for _ in optimizer.batches([None], rounds):
            if not going_on(optimizer.round):
                break
            found = gradients(index, optimizer.round + 1)
            for name, parameter in model.named_parameters():
                gradient = WEIGHTS[name] * np.nan if found is None else found.get(name)
                parameter.grad = None if gradient is None else torch.tensor(gradient)
            model.buffer += not index
            optimizer.step()


def join(index, keywords):
    token = Token.read(keywords["token"])
    credentials = grpc.ssl_channel_credentials(token.trust_anchor())
    options = [("grpc.default_authority", MASTER_NAME), ("grpc.enable_http_proxy", 0)]
    channel = grpc.secure_channel(keywords["server"], credentials, options)
    return Worker(channel, [token.authorization], index, TABLE, WEIGHTS)


def flat(found):
    return np.concatenate([found.get(name, 0 * WEIGHTS[name]).ravel() for name in TRAINED])


def make_update(worker):
    found = gradients(worker.id - 1, worker.replica.round + 1)
    update = Update(step_sizes=[LR] * len(TRAINED), weight_decays=DECAYS, verify=True)
    update.idle.extend(i for i, name in enumerate(TRAINED) if found and name not in found)
    worker.sender.complete(update, found and flat(found))
    return update


def play(worker, rounds):
    while worker.await_turn(rounds):
        worker.send(update=make_update(worker))
    worker.leave()
    return worker.replica


def numpy_loop(index, keywords, rounds):
    return play(join(index, keywords), rounds)


def assert_same_replica(replica, cluster):
    saved = load_file(cluster.folder.checkpoint)
    for key in replica.tensors:
        assert replica.tensors[key].tobytes() == saved[key].tobytes(), key
    assert replica.sha256() == cluster.summary["model_sha256"]


def train(folder, settings, second_loop):
    """The first worker leaves early, which brings a roster, unless resting leaves open when."""
    early = 0 if "cluster.participation" in settings else 3
    with ThreadCluster(folder, JOB | settings) as cluster:
        loops = [(torch_loop, ROUNDS - early), (second_loop, ROUNDS)]
        _, result = cluster.train(lambda i, keywords: loops[i][0](i, keywords, loops[i][1]))
    assert (cluster.error, cluster.summary["rounds"]) == (None, ROUNDS)
    return cluster, result


@pytest.mark.parametrize(
    "settings",
    [
        {"method.downlink": "exact", "method.init": "gradient"},
        {"method.downlink": "sign", "step.fade": 0.1, "cluster.participation": 0.5},
        {"method.downlink": "lowrank:2", "step.rule": "normalized"},
        {"method.downlink": "topk:10%", "method.eta_schedule": "inverse-sqrt"} | ADAMW,
        {"method.downlink": "dense", "method.eta": 0.7} | ADAMW,
        {"method.downlink": "topk:10%", "step.rule": "adam", "step.beta": 0.6},
        {"method.downlink": "sign", "step.rule": "nesterov", "step.fade": 0.1},
        {"method.name": "ef14-sgd"},
    ],
    ids=lambda settings: " ".join(map(str, settings.values())),
)
def test_a_numpy_worker_in_place_of_ours_changes_no_bit(tmp_path, settings):
    ours, _ = train(tmp_path / "ours", settings, torch_loop)
    mixed, replica = train(tmp_path / "mixed", settings, numpy_loop)
    assert_same_replica(replica, mixed)
    assert_same_replica(replica, ours)
    assert replica.tensors["tensor/buffer"].all()


def test_a_numpy_worker_joins_late_from_a_snapshot(tmp_path):
    begun, joined = threading.Event(), threading.Event()

    def until_joined(done):
        if done == 5:
            begun.set()
        return not joined.wait(0.01)

    with ThreadCluster(tmp_path, JOB | ADAMW | {"workers": 1}) as cluster:
        first = cluster.start(partial(torch_loop, going_on=until_joined), 0)
        assert begun.wait(PATIENCE)
        try:
            worker = join(1, cluster.keywords())
        finally:
            joined.set()
        play(worker, worker.replica.round + 5)
        first.result(PATIENCE)
        cluster.wait()
    assert worker.snapshot.position.round >= 5
    assert_same_replica(worker.replica, cluster)


def test_a_discarded_update_is_taken_back(tmp_path):
    settings = {"workers": 3, "method.name": "sgd", "cluster.deadline": 0.05}
    with ThreadCluster(tmp_path, JOB | settings) as cluster:
        joining = [cluster.start(join, index) for index in range(3)]
        prompt, slow, leaver = (future.result(PATIENCE) for future in joining)
        late = make_update(slow)
        leaver.leave()
        prompt.send(update=make_update(prompt))
        for worker in (prompt, slow):
            worker.await_turn(2)
        prompt.leave()
        slow.send(update=late)
        play(slow, 2)
        cluster.wait()
    assert_same_replica(slow.replica, cluster)
    owed = flat(gradients(1, 1)) + flat(gradients(1, 2))
    assert np.array_equal(slow.replica.estimate, owed / 2)
