"""The decisions that a container makes before it starts ef21, and the manifests' commands."""

import json
import tomllib
from pathlib import Path

import pytest
import run_numbers
import shaping
import typer
import yaml
from sites import Plan, data_options

from ef21.cli.invitation import invitation, parse_advertised
from ef21.cli.main import app
from ef21.common.errors import InputError
from ef21.common.net.address import Address

KUBERNETES = Path(__file__).parents[2] / "deploy" / "kubernetes"


@pytest.mark.parametrize(
    ("files", "status", "launch", "chosen"),
    [
        (["checkpoint.safetensors"], None, "same", 9),
        (["checkpoint.safetensors"], "stopped", "same", 9),
        (["checkpoint.safetensors"], "stopped", "other", 10),
        (["checkpoint.safetensors"], "done", "same", 10),
        (["checkpoint.safetensors"], "diverged", "other", 10),
        (["state.safetensors"], None, "same", 9),
        (["model.safetensors"], None, "same", 10),
        (["bandwidth.csv"], None, "same", 10),
        ([], None, "other", 9),
    ],
)
def test_an_up_resumes_only_its_own_unfinished_run(tmp_path, files, status, launch, chosen):
    assert run_numbers.choose(tmp_path, "compose", launch).name == "compose-001"
    for name in ("compose-002", "compose-009", "compose-99-copy", "worker-050"):
        (tmp_path / name).mkdir()
    assert run_numbers.choose(tmp_path, "compose", launch).name == "compose-010"
    last = tmp_path / "compose-009"
    run_numbers.mark(last, "same")
    for name in files:
        (last / name).write_text("column\nrow\n")
    if status:
        (last / "summary.json").write_text(json.dumps({"status": status}))
    assert run_numbers.choose(tmp_path, "compose", launch).name == f"compose-{chosen:03}"


@pytest.mark.parametrize("workers", [1, 3, 4, 9])
def test_every_shard_goes_to_one_site_under_a_name_of_its_own(workers):
    plan = Plan.of({"workers": workers}, 4)
    dealt = [pair for site in range(4) for pair in plan.workers_at(site, "abcd"[site]).items()]
    assert sorted(index for index, _ in dealt) == list(range(workers))
    assert len({name for _, name in dealt}) == workers


def test_the_sites_keep_their_own_settings_only_for_the_bundled_task():
    assert Plan.of({"rounds": 9, "cluster.balance": True}, 5) == (5, 5, True)
    assert not Plan.of({"method.name": "sgdm"}, 4).sites_differ
    with pytest.raises(InputError, match="workers = 'many'"):
        Plan.of({"workers": "many"}, 4)


def test_a_worker_takes_a_shard_of_one_file_or_all_of_its_own():
    data = {"EF21_DATA": "./data", "EF21_TEST": "test.csv"}
    shared = ["--index", "2", "--data", "/data/all.csv", "--test-data", "/data/test.csv"]
    assert data_options(data | {"EF21_TRAIN": "all.csv"}, 2) == shared
    assert data_options(data | {"EF21_TRAIN": "{index}.csv"}, 2)[:2] == ["--data", "/data/2.csv"]
    assert data_options({}, None) == []
    with pytest.raises(InputError, match="EF21_DATA, which is not set"):
        data_options({"EF21_TRAIN": "all.csv"}, 0)


@pytest.mark.parametrize("megabits", ["10mbit", "-1", "nan", "1e9"])
def test_a_bad_rate_is_refused_before_any_link_is_touched(monkeypatch, megabits):
    monkeypatch.setattr(shaping, "_run", pytest.fail)
    with pytest.raises(InputError, match="EF21_MBIT"):
        shaping.shape(megabits)


@pytest.mark.parametrize(
    ("listen", "advertise", "expected"),
    [
        ("0.0.0.0:9000", "example.org", "--server example.org:9000 "),
        ("0.0.0.0:9000", "example.org:7021", "--server example.org:7021 "),
        ("[::]:9000", "[2001:db8::1]", "--server '[2001:db8::1]:9000' "),
        ("0.0.0.0:9000", None, "set --advertise"),
        ("127.0.0.1:9000", None, "ssh -N -R 9000:127.0.0.1:9000 "),
    ],
)
def test_the_invitation_names_what_a_worker_can_dial(listen, advertise, expected):
    advertised = advertise and parse_advertised(advertise)
    text = invitation(Address.parse(listen), advertised, Path("my run/token"), insecure=False)
    assert expected in text
    assert "--token 'my run/token'" in text


def test_every_interface_is_no_address_to_advertise():
    with pytest.raises(InputError, match="names no host"):
        parse_advertised(":7021")


def test_the_kubernetes_manifests_agree_with_the_commands_and_with_each_other():
    texts = ((KUBERNETES / name).read_text() for name in ("master.yaml", "workers.yaml"))
    specs = {each["kind"]: each["spec"] for text in texts for each in yaml.safe_load_all(text)}
    commands = typer.main.get_command(app).commands
    for kind in ("Deployment", "Job"):
        (container,) = specs[kind]["template"]["spec"]["containers"]
        name, *arguments = container["args"]
        known = {option for parameter in commands[name].params for option in parameter.opts}
        assert {word for word in arguments if word.startswith("--")} <= known
    assert specs["Service"]["selector"] == specs["Deployment"]["template"]["metadata"]["labels"]
    workers = tomllib.loads((KUBERNETES / "job.toml").read_text())["workers"]
    assert specs["Job"]["completions"] == specs["Job"]["parallelism"] == workers
