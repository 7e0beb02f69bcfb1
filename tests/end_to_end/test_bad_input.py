"""Bad input gets one message that names the cause, and leaves nothing behind."""

import dataclasses
import socket
import sys

import pytest

from ef21.common.net.tokens import Token


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--set", "method.etaa=0.1"], "did you mean method.eta"),
        (["--set", "eta=0.1"], "did you mean method.eta"),
        (["--set", "method.eta=2"], r"method.eta = 2.* less than or equal to 1"),
        (["--set", "workers=four"], "workers = 'four'.* integer"),
        (["--set", "workers=5000"], "at most 1024"),
        (["--set", "rounds"], "KEY=VALUE"),
        (["--set", "method.value_bits=7"], "4, 8, 16 or 32"),
        (["--set", "method.uplink=topk:0"], "method.uplink"),
        (["--set", "method.downlink=zip"], "method.downlink"),
        (["--set", "method.name=beer"], "ef21 simulate"),
        (["--set", "method.name=ef14-sgd", "--set", "step.rule=adamw"], "must be sgd"),
        (["--set", "method.name=ef14-sgd", "--set", "method.downlink=sign"], "exact or dense"),
        (["absent.toml"], "absent.toml"),
        (["--data", "absent.csv"], "absent.csv"),
        (["--", "no-such-program"], "no such program"),
    ],
)
def test_run_refuses(processes, tmp_path, arguments, cause):
    processes.ef21("run", *arguments).fail(2, cause)
    assert not (tmp_path / "runs").exists()


def test_a_command_that_exits_before_joining_ends_the_run(processes):
    processes.ef21("run", "--", sys.executable, "-c", "raise SystemExit(3)").fail(1, "status 3")
    processes.ef21("run", "--", sys.executable, "-c", "").fail(1, "exited before joining")


def test_a_device_that_is_not_there(processes):
    processes.ef21("run", "--device", "cuda:99").fail(2, "cannot use the device")


def test_a_second_master_on_the_same_port_or_folder(processes):
    master = processes.server({})
    busy = processes.ef21("server", "--listen", master.address, "--out", "other")
    busy.fail(2, "already in use")
    shared = processes.ef21("server", "--listen", "127.0.0.1:0", "--out", master.folder)
    shared.fail(2, "in use by another ef21 process")
    assert master.running


def test_wrong_tokens(processes):
    master, other = processes.server({}), processes.server({}, out="other")
    token = Token.read(master.token)
    forged = dataclasses.replace(token, secret=bytes(16)).reveal()
    for given, cause in [
        (forged, "refused the token"),
        (other.token, "another run's"),
        (token.reveal()[:-4], "damaged"),
        (token.reveal()[3:], "neither a token"),
        ("absent.token", "absent.token"),
    ]:
        worker = processes.ef21("worker", "--server", master.address, "--token", given)
        worker.fail(2, cause)
        assert token.reveal()[10:40] not in worker.output
    assert "joined" not in master.output


def test_a_token_file_as_an_editor_saves_it(processes, tmp_path):
    master = processes.server({})
    copy = tmp_path / "copy.token"
    copy.write_bytes(b"\xef\xbb\xbf " + master.token.read_bytes().strip() + b"\r\n\r\n")
    assert Token.read(copy) == Token.read(master.token)


def test_a_master_that_cannot_be_reached(processes):
    master = processes.server({})
    with socket.socket() as closed, socket.create_server(("127.0.0.1", 0)) as mute:
        closed.bind(("127.0.0.1", 0))
        for end, cause in [(closed, "Connection refused"), (mute, "no answer")]:
            address = f"127.0.0.1:{end.getsockname()[1]}"
            worker = processes.worker(master, "--wait", 0.2, address=address)
            worker.fail(1, f"cannot reach the master at {address}.*{cause}")
    processes.worker(master, address="http://somewhere:1").fail(2, "not an address")


def test_a_worker_is_refused_and_the_master_waits_on(processes):
    master = processes.server({"workers": 2, "rounds": 3})
    first = processes.worker(master, "--name", "site")
    master.expect("site joined")
    processes.worker(master, "--name", "site").fail(2, "already connected")
    processes.worker(master, "--name", "x" * 65).fail(2, "1 to 64 characters")
    processes.worker(master, "--index", 7).fail(2, "7")
    processes.worker(master, settings={"method.eta": 0.5}).fail(2, "set on the master")
    for process in (processes.worker(master), first, master):
        process.succeed()
