"""A master as a process: its folder, its signals and what it prints."""

import asyncio
import gc
import shlex
import signal
from collections.abc import Awaitable, Callable
from pathlib import Path

import torch

from ef21.cli import serving
from ef21.cli.invitation import invitation
from ef21.cli.progress import Display
from ef21.common.errors import Error
from ef21.common.net.address import Address
from ef21.common.run_folder import RunFolder
from ef21.common.settings.choices import Choices
from ef21.common.settings.job import Job
from ef21.common.settings.resolve import as_choices
from ef21.server import checkpoints, listener
from ef21.server.lobby import resolve_for_cluster
from ef21.server.master import Master

Companion = Callable[[Master, Address], Awaitable[None]]
"""Runs beside a master from the moment it listens, and is cancelled when it ends."""


def expected_job(choices: Choices, out: Path | None) -> Job:
    """Check the settings before anything starts, and return the job of built-in workers."""
    stored = checkpoints.stored_job(RunFolder(out)) if out else None
    return resolve_for_cluster((as_choices(stored) if stored else {}) | choices, built_in=True)


def serve(
    choices: Choices,
    out: Path | None,
    address: Address,
    advertised: Address | None,
    *,
    insecure: bool,
    stay: bool = False,
) -> None:
    expected_job(choices, out)
    listener.require_free(address)
    display = Display()
    folder = RunFolder.claim(out)
    if stay and serving.serve_if_finished(folder, choices, address, display, insecure=insecure):
        return
    master = Master(choices, folder, display)

    async def invite(master: Master, bound: Address) -> None:
        workers = master.coordinator.lobby.stated.workers
        display.say(
            f"Listening on {bound} {'in plain text' if insecure else 'with TLS'}, for {workers} "
            f"workers. Results go to {folder.path}.\n"
            + invitation(bound, advertised, folder.token, insecure=insecure)
        )

    host(master, address, display, invite, insecure=insecure, stay=stay)


def host(
    master: Master,
    address: Address,
    display: Display,
    companion: Companion,
    *,
    insecure: bool,
    stay: bool = False,
) -> None:
    """Run a master to its end, print the closing table, and raise unless the run is done."""

    async def until_ended() -> Error | None:
        loop = asyncio.get_running_loop()

        def stop(number: int) -> None:
            signal.signal(number, signal.SIG_DFL)
            display.say("Stopping. Press Ctrl-C again to quit without saving.")
            master.stop()

        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, stop, number)
        bound = await master.listen(address, insecure=insecure)
        beside = asyncio.ensure_future(companion(master, bound))
        try:
            summary, error = await master.run()
        finally:
            beside.cancel()
            display.close()
        if summary.rounds:
            display.conclude(summary, master.folder)
        if summary.status == "stopped":
            return Error(
                f"stopped after round {summary.rounds}; to resume, run the same command with "
                f"--out {shlex.quote(str(master.folder.path))}"
            )
        if stay:
            await serving.keep_serving(master.folder, summary, bound, display, insecure=insecure)
        return error

    # Its work comes in short bursts, between which spinning threads would starve local workers.
    torch.set_num_threads(1)
    # Otherwise each full collection walks all of torch, and stalls a round.
    gc.freeze()
    with serving.prometheus(master.folder, display):
        if error := asyncio.run(until_ended()):
            raise error
