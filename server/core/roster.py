"""Who holds a seat in the current epoch, and what is known of every site that ever did."""

import math
import random
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, TypeAlias

from ef21.common.machine import Transitions
from ef21.common.names import printable
from ef21.common.protocol.shares import FULL, Shares
from ef21.common.settings.job import Job
from ef21.common.summary import SiteFacts
from ef21.server.core.updates import HeldUpdate
from ef21.v1.master_pb2 import Farewell, Register

Status: TypeAlias = Literal["active", "left", "overdue", "retired"]

TRANSITIONS: Transitions[Status] = {
    "active": {"return": "active", "leave": "left", "time out": "overdue", "retire": "retired"},
    "left": {"return": "active", "retire": "retired"},
    "overdue": {"return": "active", "retire": "retired"},
    "retired": {"retire": "retired"},
}
"""Within an epoch. The next one keeps only the active."""


@dataclass
class Member:
    """A worker whose g_i is part of g in the current epoch."""

    id: int
    samples: int
    status: Status = "active"
    applied: int = 0
    """The sequence number of its last update that was applied."""
    in_step: bool = False
    """It has been in every round, so its scheduler has no excuse to differ."""


@dataclass(kw_only=True)
class Site(SiteFacts):
    missing_since: int | None = 1
    """The first round of the stretch that it is missing now, if it is no member."""

    def seat(self, after_round: int) -> None:
        self.missing_rounds, self.missing_since = self.missing_until(after_round), None

    def unseat(self, after_round: int) -> None:
        self.missing_since = self.missing_since or after_round + 1

    def missing_until(self, last_round: int) -> list[tuple[int, int]]:
        if self.missing_since is None or self.missing_since > last_round:
            return self.missing_rounds
        return [*self.missing_rounds, (self.missing_since, last_round)]


class Roster:
    """Others read its members and sites. Only it changes them."""

    def __init__(
        self, job: Job, members: dict[str, Member], resting: list[int], sites: dict[str, Site]
    ) -> None:
        self._job = job
        self.members = members
        """By name, longest-standing first. Updates are summed in this order."""
        self.resting = resting
        self.sites = sites
        for name in sites:
            self.book_shares(name, FULL)

    def active(self) -> list[str]:
        return [name for name, member in self.members.items() if member.status == "active"]

    def is_active(self, name: str) -> bool:
        return name in self.members and self.members[name].status == "active"

    def weights(self) -> dict[str, float]:
        if self._job.cluster.weights == "equal":
            return dict.fromkeys(self.members, 1 / len(self.members))
        total = sum(member.samples for member in self.members.values())
        return {name: member.samples / total for name, member in self.members.items()}

    def move(self, name: str, event: str) -> None:
        self.members[name].status = TRANSITIONS[self.members[name].status][event]

    def renew(self, joiners: dict[str, Member], after_round: int) -> None:
        """Begin an epoch, with the active members and the joiners."""
        self.members = {name: self.members[name] for name in self.active()} | joiners
        self.mark_present(self.members.keys(), after_round)
        for member in self.members.values():
            member.applied = 0

    def mark_present(self, names: Collection[str], after_round: int) -> None:
        """From here on, the data of all other sites is missing."""
        for name in names:
            self.sites.setdefault(name, Site()).seat(after_round)
        for name in self.sites.keys() - names:
            self.sites[name].unseat(after_round)

    def draw_resting(self, after_round: int) -> None:
        self.resting = []
        if (share := self._job.cluster.participation) < 1:
            ids = [member.id for member in self.members.values()]
            draw = random.Random(f"{self._job.seed} {after_round}")
            self.resting = draw.sample(ids, len(ids) - math.ceil(share * len(ids)))

    def book_round(self, held: dict[str, HeldUpdate], done: int, seconds: float) -> None:
        """The round after `done` has applied these updates, which are in order of arrival."""
        self.sites[next(reversed(held))].rounds_held_up += 1
        for name, member in self.members.items():
            site = self.sites[name]
            if (update := held.get(name)) is None:
                member.in_step = False
                if member.status == "active":
                    site.rounds_sat_out += 1
                else:
                    site.unseat(done)
                continue
            member.applied = update.sequence
            busy = update.compute_seconds + update.compress_seconds
            site.compute_seconds += update.compute_seconds
            site.compress_seconds += update.compress_seconds
            site.waiting_seconds += max(0.0, seconds - busy)
            site.skipped_batches += update.skipped_batches
            if update.compression_error is not None:
                site.compression_error = update.compression_error

    def book_visit(self, name: str, register: Register) -> None:
        site = self.sites.setdefault(name, Site())
        site.samples, site.uplink = register.samples or None, register.uplink
        site.model_sha256 = site.round = None

    def book_resync(self, name: str) -> None:
        self.sites[name].resyncs += 1

    def book_shares(self, name: str, shares: Shares) -> None:
        self.sites[name].batch_share, self.sites[name].bytes_share = shares

    def book_farewell(self, name: str, farewell: Farewell) -> None:
        if site := self.sites.get(name):
            site.round = farewell.round
            site.model_sha256 = printable(farewell.model_sha256[:64]) or None
