"""Real clusters for tests: on threads, which start at once, or as processes, which can be killed.

Both use real gRPC over loopback, with TLS.
"""

import json
import multiprocessing
import multiprocessing.forkserver
import os
import re
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import psutil

from ef21.common.net.address import Address
from ef21.common.storage.run_folder import RunFolder
from ef21.common.storage.tables import read_rows
from ef21.server.master import Master

PATIENCE = 90
"""Seconds before a wait counts as a hang."""


def wait_for(condition, what="the condition"):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{what} never came"
        time.sleep(0.01)
    return result


def read_summary(folder):
    return json.loads((Path(folder) / "summary.json").read_text())


def read_ledger(folder):
    return list(read_rows(Path(folder) / "bandwidth.csv"))


def assert_replicas_equal(summary, workers=None):
    hashes = [worker["model_sha256"] for worker in summary["workers"]]
    assert hashes == [summary["model_sha256"]] * (workers or summary["planned_workers"])
    assert summary["resyncs"] == 0


class ThreadCluster:
    """A master on a thread of this process. Use it in a `with` block."""

    def __init__(self, folder, settings, means=None):
        self.folder = RunFolder.claim(Path(folder))
        self.notices = []
        self.latest = self.summary = self.error = None
        self.master = Master(settings, self.folder, self, means)
        self.workers = settings.get("workers", 4)
        self.address = self.master.listen(Address("127.0.0.1", 0))
        self._pool = ThreadPoolExecutor(300)
        self._serving = self._pool.submit(self._serve)

    def _serve(self):
        summary, self.error = self.master.run()
        self.summary = summary.model_dump()

    def notice(self, notice):
        self.notices.append(notice.text)

    def progress(self, summary):
        self.latest = summary

    def said(self, pattern):
        return [text for text in self.notices if re.search(pattern, text)]

    def keywords(self, index=None):
        """What `ef21.Optimizer` needs to join."""
        token = self.master.identity.token.reveal()
        return {"server": str(self.address), "token": token, "index": index, "wait": 5}

    def start(self, loop, index):
        """Run `loop(index, keywords)` on a thread, and return its future."""
        return self._pool.submit(loop, index, self.keywords(index))

    def train(self, loop):
        """Run `loop(index, keywords)` for every worker to the run's end, and return the results."""
        futures = [self.start(loop, index) for index in range(self.workers)]
        results = [future.result(PATIENCE) for future in futures]
        self.wait()
        return results

    def wait(self):
        self._serving.result(PATIENCE)
        return self.summary

    def stop(self):
        self.master.stop()
        return self.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            self.stop()
        finally:
            self._pool.shutdown(wait=False)
            self.folder.release()


def run_ef21(*arguments):
    from ef21.__main__ import main

    sys.argv = ["ef21", *arguments]
    main()


def _enter(log, cwd, environment, function, arguments):
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    sys.stdout.reconfigure(line_buffering=True)
    os.chdir(cwd)
    os.environ.update(environment)
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    function(*arguments)


class Process:
    def __init__(self, process, log):
        self._process = process
        self._log = log
        self.pid = process.pid

    @property
    def output(self):
        return self._log.read_text()

    @property
    def running(self):
        return self._process.is_alive()

    def expect(self, pattern):
        """Wait until the process has printed something, and return the match."""

        def found():
            ended = not self.running
            match = re.search(pattern, self.output)
            assert match or not ended, f"no {pattern!r} in:\n{self.output}"
            return match

        return wait_for(found, pattern)

    def signal(self, number):
        os.kill(self.pid, number)

    def kill(self):
        assert self.running, f"the process had already ended:\n{self.output}"
        self.signal(signal.SIGKILL)
        assert self.wait() == -signal.SIGKILL

    def wait(self, seconds=PATIENCE):
        self._process.join(seconds)
        assert not self.running, f"the process hangs:\n{self.output}"
        return self._process.exitcode

    def succeed(self, seconds=PATIENCE):
        assert self.wait(seconds) == 0, self.output
        assert "Traceback" not in self.output, self.output
        return self.output

    def fail(self, status, pattern):
        """Assert that it exits with one message that names the cause."""
        assert self.wait() == status, self.output
        assert "Traceback" not in self.output, self.output
        assert len(re.findall(r"^ef21: ", self.output, re.MULTILINE)) == 1, self.output
        assert re.search(pattern, self.output.rpartition("ef21: ")[2]), self.output


class Processes:
    """Starts processes from one that has already imported torch, and leaves none behind."""

    def __init__(self, folder):
        self.folder = folder
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["preloaded"])
        # The fork server finds its modules through the environment alone.
        with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
            multiprocessing.forkserver.ensure_running()
        self._started = []

    def call(self, function, *arguments, environment=None):
        """Run a function of a helper module, such as tests/loops.py, in a new process."""
        log = self.folder / f"process-{len(self._started)}.log"
        log.touch()
        launch = (log, self.folder, environment or {}, function, arguments)
        process = self._context.Process(target=_enter, args=launch)
        process.start()
        self._started.append(process)
        return Process(process, log)

    def ef21(self, *arguments, settings=None, environment=None, main=run_ef21):
        options = [f"--set={key}={json.dumps(value)}" for key, value in (settings or {}).items()]
        command, *rest = map(str, arguments)
        return self.call(main, command, *options, *rest, environment=environment)

    def server(self, settings, *arguments, out="master", port=0, main=run_ef21):
        """Start `ef21 server`, and return it with `address`, `port`, `token` and `folder` set."""
        options = ("--listen", f"127.0.0.1:{port}", "--out", out, *arguments)
        master = self.ef21("server", *options, settings=settings, main=main)
        master.port = int(master.expect(r"Listening on 127.0.0.1:(\d+)")[1])
        master.address, master.folder = f"127.0.0.1:{master.port}", self.folder / out
        master.token = master.folder / "join.token"
        return master

    def worker(self, master, *arguments, address=None, settings=None):
        options = ("--server", address or master.address, "--token", master.token, *arguments)
        return self.ef21("worker", *options, settings=settings)

    def close(self):
        for process in self._started:
            if process.is_alive():
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
                process.kill()
            process.join()
