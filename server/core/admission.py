"""The rules of admission: a worker's name, its shard, and the job and model it must agree on."""

import itertools
import json
from weakref import WeakKeyDictionary

from ef21.common import methods
from ef21.common.errors import Error, InputError, ProtocolError, TryAgain
from ef21.common.limits import MAX_NAME_LENGTH, MAX_WORKERS, PROTOCOL_VERSION
from ef21.common.names import POOLED, check_name, printable
from ef21.common.protocol.manifest import FROZEN, Manifest
from ef21.common.protocol.shared_state import SharedState
from ef21.common.settings.choices import Choices, split_local
from ef21.common.settings.job import Job
from ef21.common.settings.resolve import as_choices, check_downlink, resolve, validate
from ef21.server.core.peers import Peer, Peers
from ef21.server.core.run import Charter
from ef21.v1.master_pb2 import Downstream, Hello, Profiles, Register, Welcome


class Lobby:
    def __init__(
        self, choices: Choices, run_id: int, peers: Peers, charter: Charter | None
    ) -> None:
        self._choices, self._peers, self.run_id = choices, peers, run_id
        self.stated = charter.job if charter else validate(choices)
        """The master's own settings. Its `workers` and [cluster] are final."""
        self.job = charter.job if charter else None
        """Fixed by the first worker, whose keywords fill in what the master left open."""
        self.profiles = charter.profiles if charter else {}
        self._described: WeakKeyDictionary[Peer, str] = WeakKeyDictionary()
        self.awaiting_profiles: list[Peer] = []
        self._contested: WeakKeyDictionary[Peer, float] = WeakKeyDictionary()

    def start_over(self) -> None:
        """Forget what workers have agreed, when none is left and no run was founded."""
        self.job, self.profiles = None, {}

    def welcome(self, connection: int, hello: Hello, now: float) -> Peer:
        if hello.protocol != PROTOCOL_VERSION:
            raise InputError(
                f"the worker speaks protocol version {hello.protocol} and the master "
                f"{PROTOCOL_VERSION}; install the same ef21 on both"
            )
        if not hello.id:
            raise ProtocolError("a worker's id cannot be zero")
        if len(self._peers) >= MAX_WORKERS:
            raise InputError(f"the run has {MAX_WORKERS} workers, which is the limit")
        job = self._agree(hello)
        index = self._index(hello, job)
        peer = Peer(connection, hello, self._name(hello, index, now), index, now)
        self.job = job
        self._peers.add(peer)
        text = json.dumps(as_choices(job), separators=(",", ":"))
        welcome = Welcome(name=peer.name, index=index, job=text, run=self.run_id)
        self._peers.send(peer, Downstream(welcome=welcome))
        return peer

    def contest(self, holder: Peer, now: float) -> Error:
        """The answer to a second process with the holder's id: its heir, or else a copy of it."""
        since = self._contested.setdefault(holder, now)
        if holder.heard - since <= self.stated.cluster.grace / 4:
            return TryAgain(f"another process with the saved state of {holder.name} is connected")
        return InputError(
            f"{holder.name} is already connected, and this worker's folder is a copy of its own; "
            "give each worker an out folder of its own, empty at first"
        )

    def register(self, peer: Peer, register: Register, state: SharedState | None) -> None:
        """Check a worker's model against the run's or, before there is one, the other workers'."""
        manifest = Manifest(register.tensors)
        others = [other for other in self._peers if other.manifest is not None]
        if state is not None:
            state.manifest.require_same(manifest)
            require_frozen_available(state, register)
        elif others and others[0].manifest is not None:
            others[0].manifest.require_same(manifest)
        if self.stated.cluster.weights == "samples" and not register.samples:
            raise InputError("cluster.weights = samples needs samples= on every optimizer")
        if register.value_bits not in (0, 2, 4, 8, 16, 32):
            raise ProtocolError(f"values cannot have {register.value_bits} bits")
        register.uplink = printable(register.uplink[:MAX_NAME_LENGTH])
        for other in others:
            if register.shard and register.shard == other.register.shard:
                self._peers.warn(f"{peer.name} and {other.name} hold identical data")
                break
        peer.enrol(register, manifest)

    def take_profile(self, peer: Peer, text: str) -> None:
        if peer in self._described:
            raise ProtocolError("profile is out of order")
        self._described[peer] = text
        self.awaiting_profiles.append(peer)

    def share_profiles(self, *, founded: bool) -> None:
        """Relay the founders' profiles, once they are all known, to each worker that gave one."""
        if not self.profiles:
            known = [p for p in self._peers if p in self._described or not p.hello.built_in]
            if len(known) < self.stated.workers and not founded:
                return
            known.sort(key=lambda peer: peer.rank)
            self.profiles = {p.name: self._described[p] for p in known if p in self._described}
        for peer in self.awaiting_profiles:
            if peer.connection in self._peers.by_connection:
                self._peers.send(peer, Downstream(profiles=Profiles(texts=self.profiles)))
        self.awaiting_profiles.clear()

    def _agree(self, hello: Hello) -> Job:
        try:
            _, stated = split_local(dict(json.loads(hello.settings or "{}")))
        except (ValueError, TypeError, RecursionError):
            raise ProtocolError("the worker's settings are not a JSON object") from None
        validate(stated)
        fixed = self._choices if self.job is None else as_choices(self.job)
        for key, value in stated.items():
            if key in ("workers", "seed") or key.startswith(("cluster.", "task.")):
                raise InputError(f"{key} is set on the master, not on a worker")
            if (key in fixed or self.job is not None) and fixed.get(key) != value:
                source = "the master's job" if key in self._choices else "the run"
                raise InputError(
                    f"this worker sets {key} = {value!r}, but {source} has "
                    f"{fixed.get(key, 'no value')!r}; all workers must agree on it"
                )
        if self.job is not None:
            return self.job
        if not hello.built_in and "step.size" not in stated | fixed:
            raise InputError("no step size is set; pass lr= to the optimizer")
        return resolve_for_cluster(fixed | stated, built_in=hello.built_in)

    def _index(self, hello: Hello, job: Job) -> int | None:
        if hello.HasField("index"):
            return hello.index
        if not hello.wants_index:
            return None
        taken = [peer.index for peer in self._peers]
        return min(range(job.workers), key=taken.count)

    def _name(self, hello: Hello, index: int | None, now: float) -> str:
        name = hello.name or ("worker" if index is None else f"worker-{index}")
        check_name(name, "a worker's name")
        if name == POOLED:
            raise InputError(f"the name {POOLED} is taken by the mean over all workers")
        if hello.name_is_free:
            numbered = (f"{name[: MAX_NAME_LENGTH - 5]}-{n}" for n in itertools.count(2))
            free = (n for n in itertools.chain([name], numbered) if n not in self._peers.by_name)
            return next(free)
        if holder := self._peers.by_name.get(name):
            # A host that crashed leaves its connection open, and silent, until it is evicted.
            if now - holder.heard > self.stated.cluster.grace / 3:
                raise TryAgain(f"the name {name} is held by a worker that has fallen silent")
            raise InputError(f"a worker named {name} is already connected; choose another name")
        return name


def require_frozen_available(state: SharedState, register: Register) -> None:
    for ours, theirs in zip(state.manifest.specs, register.tensors, strict=True):
        if ours.role == FROZEN and ours.digest != theirs.digest and ours.name not in state.extras:
            raise InputError(
                f"the frozen tensor {ours.name} differs from the other workers', and the master "
                "has no copy to send; start this worker from the same weights"
            )


def resolve_for_cluster(choices: Choices, *, built_in: bool) -> Job:
    job = resolve(choices, built_in=built_in)
    require_networked(job)
    check_downlink(job)
    return job


def require_networked(job: Job) -> None:
    if methods.lookup(job.method.name).simulator_only:
        raise InputError(f"{job.method.name} cannot run on a cluster; use ef21 simulate")
    if job.workers > MAX_WORKERS:
        raise InputError(f"workers = {job.workers}: a cluster has at most {MAX_WORKERS}")
