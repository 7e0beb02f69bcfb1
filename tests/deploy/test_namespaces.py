"""Separate hosts without Docker, on links that the kernel shapes and counts."""

import re
import shlex
from pathlib import Path

import pytest
from cluster import assert_replicas_equal, read_ledger, read_summary
from link_rates import peak_megabits

from benchmarks.network import INTERFACE, Link, Network, NetworkError
from benchmarks.processes import EF21, Crew

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

MEGABITS = {"near": 20, "far": 0.5}
HEADER_BYTES = 14 + 20 + 32
"""Ethernet, IPv4, and TCP with timestamps."""


@pytest.fixture
def network():
    try:
        made = Network().__enter__()
    except (NetworkError, OSError) as error:
        pytest.skip(str(error))
    yield made
    made.__exit__()


def carried(host):
    """The bytes that its interface has sent and received, less each packet's headers."""
    line = Path(f"/proc/{host.pid}/net/dev").read_text().partition(f"{INTERFACE}:")[2].split()
    return [int(line[at]) - HEADER_BYTES * int(line[at + 1]) for at in (8, 0)]


def test_hosts_train_by_the_printed_command_and_the_ledger_agrees_with_the_links(network, tmp_path):
    crew, master = Crew(tmp_path), network.add_host()
    hosts = {name: network.add_host(Link(megabits)) for name, megabits in MEGABITS.items()}
    run, log = tmp_path / "run", tmp_path / "master.log"
    job = ["--set", "workers=2", "--set", "rounds=200", "--out", run]
    crew.start(
        "master", [EF21, "server", *job, "--advertise", master.address], master, speaks=False
    )
    crew.wait_until(lambda: "ef21 worker" in log.read_text())
    printed = shlex.split(re.search("ef21 (worker .*)", log.read_text())[1])
    for name, host in hosts.items():
        crew.start(name, [EF21, *printed, "--name", name], host, speaks=False)
    crew.wait_until(lambda: all(process.poll() == 0 for process in crew.processes.values()))

    summary, ledger = read_summary(run), read_ledger(run)
    assert summary["test_accuracy"] >= 0.93
    assert_replicas_equal(summary, 2)
    for worker in summary["workers"]:
        name = worker["name"]
        for way, counted in zip(("up", "down"), carried(hosts[name]), strict=True):
            logged, peak = worker[f"socket_bytes_{way}"], peak_megabits(ledger, name, way)
            print(f"{name} {way}: logged {logged}, counted {counted}, peak {peak:.3f} Mbit/s")
            assert logged == pytest.approx(counted, rel=0.02)
            assert peak <= MEGABITS[name]
    assert peak_megabits(ledger, "far", "down") > MEGABITS["far"] / 4
