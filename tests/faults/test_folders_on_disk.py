"""Who can read a run's files, and what a killed process leaves among them."""

import errno
import os
import shutil
import signal
import stat
from functools import partial
from pathlib import Path

import fault_commands
import fault_loops
import pytest
import torch
from cluster import ThreadCluster, run_ef21

import ef21
from ef21.common.storage import tensor_files
from ef21.common.storage.run_folder import RunFolder
from ef21.server.storage.fallbacks import Fallbacks

STORED = Path(__file__).parents[1] / "stored/folder-1-state-1"


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def modes(folder):
    return {str(path.relative_to(folder)): mode(path) for path in folder.rglob("*.safetensors")}


def litter(folder):
    hidden = {str(path.relative_to(folder)) for path in folder.rglob(".*")}
    return {name for name in hidden if Path(name).name not in (".lock", ".gitignore")}


def test_weights_and_states_are_their_owners_alone(processes, sites, tmp_path):
    master = processes.server({"workers": 1, "rounds": 10**6}, "--keep-serving")
    worker = sites.start(master, 0, out="site")
    worker.expect("seated")
    joining = ("--server", master.address, "--token", master.token)
    processes.ef21("fetch", *joining, "--out", "copy").succeed()
    master.signal(signal.SIGTERM)
    assert (master.wait(), worker.wait()) == (1, 1)
    ef21.simulate({"task.model": "quadratic", "rounds": 2}, out=tmp_path / "simulated")
    expected = (
        *("master/checkpoint", "master/fallbacks/0", "master/model"),
        *("site/state", "copy/model", "simulated/model"),
    )
    assert modes(tmp_path).keys() >= {f"{name}.safetensors" for name in expected}
    assert set(modes(tmp_path).values()) == {0o600}
    assert mode(master.folder / "summary.json") == 0o644


def test_an_export_is_private_from_its_first_byte(tmp_path, monkeypatch):
    """Whatever mode a new file gets."""
    save, folders = tensor_files.write_file, []

    def save_openly(path, tensors, metadata):
        folders.append(mode(path.parent))
        save(path, tensors, metadata)
        path.chmod(0o644)

    def loop(_, keywords):
        with ef21.Optimizer(torch.nn.Linear(2, 2), lr=0.1, **keywords) as optimizer:
            optimizer.export(tmp_path / "export.safetensors")

    monkeypatch.setattr(tensor_files, "write_file", save_openly)
    with ThreadCluster(tmp_path / "run", {"workers": 1}) as cluster:
        cluster.train(loop)
    assert set(folders) == {0o700}
    assert mode(tmp_path / "export.safetensors") == 0o600
    assert not litter(tmp_path)


def test_a_fallback_that_has_to_be_copied_is_private(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "no hard links here")

    monkeypatch.setattr(os, "link", refuse)
    folder = RunFolder(tmp_path)
    folder.checkpoint.write_text("weights")
    Fallbacks(folder).offer(7)
    assert modes(folder.fallbacks) == {"7.safetensors": 0o600}


def test_an_earlier_releases_folder_is_tightened_and_cleared(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "run")
    for path in folder.rglob("*.safetensors"):
        path.chmod(0o644)
    for name in (".tmpA1b2C3", ".checkpoint.safetensors.partial", ".model.safetensors.0f.partial"):
        (folder / name).write_text("weights")
    (folder / ".notes.partial").write_text("the user's")
    RunFolder.claim(folder).release()
    assert list(modes(folder).values()) == [0o600] * 5
    assert litter(folder) == {".notes.partial"}


def test_a_folder_that_holds_no_run_is_left_as_it_is(tmp_path):
    for name in ("model.safetensors", ".tmpA1b2C3"):
        (tmp_path / name).write_text("another program's")
    RunFolder.claim(tmp_path).release()
    assert (modes(tmp_path), litter(tmp_path)) == ({"model.safetensors": 0o644}, {".tmpA1b2C3"})


def test_a_death_inside_safetensors_leaves_nothing_for_good(processes, sites, tmp_path):
    settings, dying = {"workers": 1, "rounds": 10**6}, fault_commands.dies_in_a_large_file
    master = processes.server(settings, main=partial(dying, run_ef21))
    worker = sites.start(master, 0, width=500)
    assert master.wait() == -signal.SIGXFSZ
    worker.kill()
    master = processes.server(settings)
    connection = {"server": master.address, "token": master.token, "index": 0}
    worker = processes.call(
        dying, fault_loops.train_with, connection, {"width": 500, "out": "site"}
    )
    worker.expect("seated")
    worker.signal(signal.SIGTERM)
    assert worker.wait() == -signal.SIGXFSZ
    assert litter(tmp_path / "site")
    worker = sites.start(master, 0, width=500, out="site")
    worker.expect("seated")
    master.signal(signal.SIGTERM)
    assert (master.wait(), worker.wait()) == (1, 1)
    assert not litter(tmp_path)
