import os

import fault_loops
import pytest
from cluster import read_summary


class Sites:
    """Starts workers that run `fault_loops.train` against a master."""

    def __init__(self, processes):
        self.processes = processes

    def start(self, master, index, address=None, **options):
        connection = {"server": address or master.address, "token": master.token, "index": index}
        return self.processes.call(fault_loops.train_with, connection, options)

    def open_gate(self, name):
        (self.processes.folder / name).touch()

    def undisturbed(self, settings, **options):
        """The hash at which the same job ends when nothing goes wrong."""
        master = self.processes.server(settings, out="undisturbed")
        workers = [self.start(master, index, **options) for index in range(settings["workers"])]
        for process in (*workers, master):
            process.succeed()
        return read_summary(master.folder)["model_sha256"]


@pytest.fixture
def sites(processes):
    return Sites(processes)


@pytest.fixture
def full_length():
    """With EF21_FULL_LENGTH=1, the long waits take their real time, on default settings."""
    return bool(os.environ.get("EF21_FULL_LENGTH"))


@pytest.fixture
def patience(full_length):
    return {} if full_length else {"cluster.grace": 2.0, "cluster.patience": 6.0}
