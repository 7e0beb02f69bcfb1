"""A master that is given the weights to start from."""

import re

import pytest
import torch
from cluster import ThreadCluster, assert_replicas_equal, read_ledger, read_summary
from safetensors.torch import load_file, save_file
from torch import nn

import ef21
from ef21.common.errors import InputError
from ef21.server.core.founding import Means
from ef21.server.storage.weights_file import WeightsFile

WIDTH = 96
MATRIX_BYTES = 4 * WIDTH * WIDTH


def network(seed=0, classes=WIDTH):
    """A body with a frozen tensor and buffers, whose first and last matrices are tied."""
    generator = torch.Generator().manual_seed(seed)
    layers = [nn.Linear(WIDTH, WIDTH) for _ in range(4)]
    layers[3].weight = layers[0].weight
    layers[1].weight.requires_grad_(False)
    model = nn.Sequential()
    model.body = nn.Sequential(*layers, nn.BatchNorm1d(WIDTH))
    model.head = nn.Linear(WIDTH, classes)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.copy_(torch.rand(tensor.shape, generator=generator))
    return model


def tensors_of(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def assert_holds(model, tensors):
    for name, tensor in tensors.items():
        assert torch.equal(model.state_dict()[name], tensor), name


@pytest.fixture
def serve(tmp_path):
    def start(tensors, workers=2):
        save_file(tensors, tmp_path / "start.safetensors")
        means = Means(WeightsFile(tmp_path / "start.safetensors"))
        return ThreadCluster(tmp_path / "run", {"workers": workers}, means)

    return start


def join(cluster, models):
    """Join and leave. Returns how many matrices went up and down in all."""
    cluster.train(lambda i, keywords: ef21.Optimizer(models[i], lr=0.1, **keywords).close())
    assert_replicas_equal(cluster.summary)
    rows = read_ledger(cluster.folder.path)
    sent = (
        sum(int(r["message_bytes"]) for r in rows if r["direction"] == w) for w in ("up", "down")
    )
    return tuple(size // MATRIX_BYTES for size in sent)


@pytest.mark.parametrize("stored", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("held", [torch.float32, torch.bfloat16])
def test_nothing_travels_when_all_have_loaded_the_file(serve, stored, held):
    tensors, models = tensors_of(network().to(stored)), [network(i).to(held) for i in (1, 2)]
    for model in models:
        model.load_state_dict(tensors)
    loaded = tensors_of(models[0])
    with serve(tensors) as cluster:
        assert join(cluster, models) == (0, 0)
    assert_holds(models[1], loaded)
    assert not cluster.said("uploads|differ")


def test_a_founder_with_other_weights_gets_the_files_and_is_told(serve, caplog):
    models = [network(1), network()]
    with serve(tensors_of(network())) as cluster:
        assert join(cluster, models) == (0, 4)
    assert_holds(models[0], tensors_of(network()))
    assert cluster.said("the weights of worker-0 differ from start.safetensors")
    assert "were replaced by those of the master's start.safetensors, which" in caplog.text


def test_a_hubs_file_lacks_the_prefix_the_head_and_a_tied_name_and_has_a_stale_buffer(serve):
    body = tensors_of(network().body)
    models = [network(1), network(2)]
    head = tensors_of(models[0].head)
    stored = {name: tensor for name, tensor in body.items() if name != "0.weight"}
    with serve(stored | {"0.mask": torch.ones(3)}) as cluster:
        assert join(cluster, models) == (1, 3 + 4)
    assert_holds(models[1].body, body)
    assert_holds(models[1].head, head)
    assert cluster.said("its names lack the prefix 'body.'; the model lacks 0.mask$")
    assert cluster.said("worker-0 uploads .*: the file lacks head.weight, head.bias$")


def test_a_file_with_a_prefix_and_a_head_of_another_shape(serve):
    stored = {f"module.{name}": t for name, t in tensors_of(network(classes=5)).items()}
    models = [network(), network()]
    with serve(stored) as cluster:
        assert join(cluster, models) == (1, 0)
    assert_holds(models[1], tensors_of(network()))
    assert cluster.said(re.escape("head.weight is [5, 96] in the file and [96, 96] in the model"))


def test_tensors_under_other_names_are_found_by_their_digests(serve):
    stored = {f"t{i}": tensor for i, tensor in enumerate(tensors_of(network()).values())}
    with serve(stored) as cluster:
        assert join(cluster, [network(), network()]) == (0, 0)
    assert cluster.said("it has body.0.weight, .* under other names")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _: {"w": torch.ones(2)}, "another model: the file lacks body.0.weight.* lacks w$"),
        (
            lambda tensors: {n: t[:, :50].clone() if t.ndim > 1 else t for n, t in tensors.items()},
            r"another model: body.0.weight is \[96, 50\] in the file and \[96, 96\] in the model",
        ),
        (
            lambda tensors: {name: tensor.to(torch.int8) for name, tensor in tensors.items()},
            "body.0.weight is int8 in the file and float32 in the model",
        ),
        (
            lambda tensors: tensors | {"head.bias": torch.full([WIDTH], torch.nan)},
            "head.bias starts with NaN or infinity in start.safetensors",
        ),
    ],
)
def test_an_unfit_file_is_named_to_the_founders(serve, change, message):
    with serve(change(tensors_of(network())), 1) as cluster:
        with pytest.raises(InputError, match=message):
            ef21.Optimizer(network(), lr=0.1, **cluster.keywords(0))
        assert not cluster.folder.checkpoint.exists()


def test_a_file_that_is_replaced_before_the_run_begins_is_not_misread(serve, tmp_path):
    with serve(tensors_of(network()), 1) as cluster:
        save_file({"w": torch.ones(2)}, tmp_path / "start.safetensors")
        with pytest.raises(InputError, match="has changed since it started"):
            ef21.Optimizer(network(), lr=0.1, **cluster.keywords(0))


def test_a_large_upload_is_priced(tmp_path):
    with ThreadCluster(tmp_path / "run", {"workers": 1}) as cluster:
        join(cluster, [nn.Linear(2500, 1000, bias=False)])
    assert cluster.said("worker-0 uploads 10 MB .* 4 s at 20 Mbit/s; .* --weights")


def test_what_is_no_model_is_refused_at_once(tmp_path):
    good = tmp_path / "good"
    save_file(tensors_of(network()), good)
    (tmp_path / "cut").write_bytes(good.read_bytes()[:-1])
    (tmp_path / "empty").touch()
    torch.save(network().state_dict(), tmp_path / "pickle")
    save_file({}, tmp_path / "bare")
    save_file({"x": torch.ones(1)}, tmp_path / "state", {"ef21.record": "{}"})
    messages = dict.fromkeys(("cut", "empty", "pickle"), "damaged, or not a safetensors file")
    messages |= {"bare": "no tensors", "state": "saved state", "": "folder", "gone": "No such file"}
    for name, message in messages.items():
        with pytest.raises(InputError, match=message):
            WeightsFile(tmp_path / name)


def test_a_run_starts_from_an_earlier_runs_model_and_resumes_from_its_own(processes, tmp_path):
    def run(out, *options, **settings):
        settings = {"workers": 1, "rounds": 20} | settings
        return processes.ef21("run", "--out", out, *options, settings=settings).succeed()

    run("first")
    start = ("--weights", tmp_path / "first/model.safetensors")
    run("second", *start, rounds=1, seed=1, **{"step.size": 1e-30})
    first, second = (load_file(tmp_path / out / "model.safetensors") for out in ("first", "second"))
    torch.testing.assert_close(second, first, rtol=0, atol=1e-20)
    assert "resuming from the checkpoint" in run("second", *start, rounds=3, seed=1)
    assert read_summary(tmp_path / "second")["rounds"] == 3
