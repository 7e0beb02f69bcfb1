"""`ef21 status`: following a run through its folder or its master."""

import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.live import Live

from ef21.cli import status_table
from ef21.cli.runs import FETCH_RECORD, StoredSummary, find_run, parse_summary, read_summary
from ef21.cli.status_table import Reading
from ef21.cli.terminal import plain_console
from ef21.cli.units import format_duration
from ef21.common.errors import InputError, ProtocolError, Unreachable

if TYPE_CHECKING:
    from ef21.cli.remote import Remote

_POLL_SECONDS = 1.0
_WINDOW_READINGS = 6
_STALE_SECONDS = 5.0
_ANSWER_SECONDS = 10.0
_MOST_STATUS_BYTES = 64 << 20


def of_folder(path: Path, *, once: bool) -> None:
    folder = find_run(path)

    def read() -> Reading:
        if (summary := read_summary(folder)) is None:
            raise InputError(
                f"{folder.path} has no status.json, which only a master writes; "
                "ef21 report reads a worker's ledger"
            )
        age = max(0.0, time.time() - summary.time)
        if summary.ended:
            return Reading(summary)
        if (folder.path / FETCH_RECORD).exists():
            return Reading(summary, f"This is a copy, fetched {format_duration(age)} ago.")
        if age > _STALE_SECONDS:
            alarm = f"The master stopped writing {format_duration(age)} ago: it is down or frozen."
            return Reading(summary, alarm)
        return Reading(summary)

    _show(str(folder.path), read, once=once)


def of_master(remote: "Remote", *, once: bool) -> None:
    from ef21.cli.remote import AFTER_THE_END
    from ef21.v1.inspect_pb2 import ITEM_STATUS, ReadRequest

    def read() -> Reading:
        data = bytearray()
        for piece in remote.read(ReadRequest(item=ITEM_STATUS), _ANSWER_SECONDS):
            data += piece.data
            if len(data) > _MOST_STATUS_BYTES:
                raise ProtocolError(f"the status from {remote.address} is too large")
        if not data:
            return Reading(StoredSummary(status="waiting"))
        return Reading(parse_summary(bytes(data), f"the status from {remote.address}"))

    try:
        _show(str(remote.address), read, once=once)
    except Unreachable as error:
        raise Unreachable(f"{error}\n{AFTER_THE_END}") from None


def _show(title: str, read: Callable[[], Reading], *, once: bool) -> None:
    console, reading = plain_console(), read()
    if console.is_terminal and not once and not reading.summary.ended:
        _follow(console, title, read, reading)
        return
    earlier = None
    if reading.summary.status == "training" and not reading.alarm:
        # A rate takes two readings.
        time.sleep(_POLL_SECONDS)
        earlier, reading = reading.summary, _read_again(read, reading)
    console.print(status_table.draw(console, title, reading, earlier))


def _follow(console: Console, title: str, read: Callable[[], Reading], reading: Reading) -> None:
    """Redraw until the run ends. A master that is away may come back, so that is no end."""
    window = deque([reading.summary], _WINDOW_READINGS)
    with Live(console=console, auto_refresh=False) as live:
        while True:
            view = status_table.draw(console, title, reading, window[0], height=console.height)
            live.update(view, refresh=True)
            if reading.summary.ended:
                return
            time.sleep(_POLL_SECONDS)
            reading = _read_again(read, reading)
            if reading.alarm:
                window.clear()
            window.append(reading.summary)


def _read_again(read: Callable[[], Reading], last: Reading) -> Reading:
    try:
        return read()
    except Unreachable:
        alarm = "The master no longer answers: its run has ended, or it is down or cut off."
        return Reading(last.summary, alarm)
