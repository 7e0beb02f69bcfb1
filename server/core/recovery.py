"""After a restart: taking back from the workers the rounds that the checkpoint lacks."""

from ef21.common.errors import ProtocolError
from ef21.server.core.peers import Peer, Peers, Stage
from ef21.server.core.roster import Roster
from ef21.server.core.run import Start
from ef21.v1.master_pb2 import Downstream
from ef21.v1.round_pb2 import Broadcast


class Recovery:
    """A crash in mid-broadcast leaves workers on different rounds of one history.

    Each that is ahead replays what the master lacks, so the master ends at the longest.
    """

    def __init__(self, start: Start, roster: Roster, peers: Peers) -> None:
        self._state, self._roster, self._peers = start.run.state, roster, peers
        self._aggregator = start.run.aggregator
        known = {name: m.id for name, m in roster.members.items()} | start.record.exited
        left = {m.id for m in roster.members.values() if m.status == "left"}
        self.expected = set(known.values()) - left
        self._names = {member: name for name, member in known.items()}
        self._rosters: list[tuple[int, set[int]]] = []
        self._asked: set[int] = set()
        self._replaying: Peer | None = None
        self._last_arrival: float | None = None
        self.replayed = self.replayed_rounds = 0
        cluster = start.run.job.cluster
        # After a stop, people start each host by hand. After a crash, workers dial by themselves.
        self._crashed = not start.record.stopped
        self._wait = cluster.grace if self._crashed else cluster.patience

    def arrived(self, now: float) -> None:
        self._last_arrival = now

    def take(self, peer: Peer, broadcast: Broadcast | None) -> None:
        """Apply the next broadcast of a replay, or with None end it."""
        if peer is not self._replaying:
            raise ProtocolError("a replay was not asked for")
        if broadcast is None:
            self._replaying = None
            return
        self._state.apply(broadcast)
        if not self.replayed:
            self._aggregator.forget()
        self.replayed += 1
        self.replayed_rounds += broadcast.HasField("step")
        if broadcast.HasField("roster"):
            self.expected = set(broadcast.roster.members)
            self._rosters.append((broadcast.round, self.expected))

    def finished(self, now: float) -> bool:
        """Ask for the next replay, if one is needed, and say whether the run can go on."""
        returned, ours = self._peers.at(Stage.REGISTERED), self._state.position
        if self._replaying in returned or not returned or self._last_arrival is None:
            return False
        for peer in returned:
            theirs = peer.position
            ahead = theirs is not None and theirs.round >= ours.round and theirs != ours
            if ahead and peer.connection not in self._asked:
                self._asked.add(peer.connection)
                self._replaying = peer
                self._peers.send(peer, Downstream(replay=ours.encode()))
                return False
        return not self._missing() or now - self._last_arrival >= self._wait

    def awaited(self) -> list[str]:
        """The worker that owes a replay, or else the members that have not returned."""
        if self._replaying is not None and self._replaying in self._peers.at(Stage.REGISTERED):
            return [self._replaying.name]
        missing = self._missing()
        return [name for member, name in self._names.items() if member in missing]

    def conclude(self) -> None:
        """Bring the roster level with what was replayed, and give up on who has not returned."""
        roster, number = self._roster, self._state.round
        returned = {peer.hello.id: peer.name for peer in self._peers.at(Stage.REGISTERED)}
        names, back = self._names | returned, set(returned.values())
        for start, ids in self._rosters:
            roster.mark_present({names[member] for member in ids if member in names}, start)
        left = {name for name, member in roster.members.items() if member.status == "left"}
        present = {name for name, site in roster.sites.items() if site.missing_since is None}
        for name in sorted(present - left - back):
            self._peers.warn(f"{name} did not return; its data is missing after round {number}")
        roster.mark_present(present & (left | back), number)
        for name in roster.members:
            # A replay restores ĝ but not g. And even without one, a crash may have lost rounds,
            # whose positions must not be given to other states. Either way the epoch is over.
            if self.replayed or self._crashed or name not in back:
                roster.move(name, "retire")
        taken_back = f", {self.replayed} broadcasts past the checkpoint" if self.replayed else ""
        self._peers.note(f"resuming after round {number}{taken_back}")

    def _missing(self) -> set[int]:
        returned = self._peers.at(Stage.REGISTERED)
        ids, names = {peer.hello.id for peer in returned}, {peer.name for peer in returned}
        return {member for member in self.expected - ids if self._names.get(member) not in names}
