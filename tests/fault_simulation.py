"""A seeded simulation of the real coordinator and participants on a network that misbehaves.

Run `python tests/fault_simulation.py FIRST_SEED COUNT [local]` for more than the tests try.
"""

import copy
import random
import sys
import tempfile
import zlib
from collections import Counter, deque
from pathlib import Path

import torch
from torch import nn

from ef21.common import kernels
from ef21.common.errors import Error, RunStopped, TryAgain
from ef21.common.methods.base import Observation
from ef21.common.protocol import spans, vectors
from ef21.common.settings.resolve import resolve
from ef21.common.storage import tensor_files
from ef21.common.storage.run_folder import RunFolder
from ef21.server.core import actions
from ef21.server.core.coordinator import Coordinator
from ef21.server.core.peers import Stage
from ef21.server.core.training import Phase
from ef21.server.storage import checkpoints
from ef21.server.storage.spool import FileSpool
from ef21.v1.master_pb2 import Downstream, Upstream
from ef21.v1.round_pb2 import Update
from ef21.worker.adapters.binding import Binding
from ef21.worker.core.follower import Weights
from ef21.worker.core.greeting import Greeting, Introduction
from ef21.worker.core.participant import Holdings, Participant
from ef21.worker.core.participant import Stage as WorkerStage
from ef21.worker.storage import saved_state

SIZE, GRACE, FAULTY_ROUNDS = 10, 20.0, 15
END_OF_STREAM = None
DOWNLINKS = ["auto", "exact", "dense", "topk:3", "randk:3", "lowrank:1", "sign", "grid:0.1"]
LOCAL_STEPS = [
    {"method.name": "ef21-local"},
    {"method.local_steps": 3, "method.lag": 2},
    {"method.local_steps": 4},
    {"method.local_steps": "auto"},
]


class Wire:
    """One connection. Each end learns of a cut in its own time."""

    def __init__(self, number, worker):
        self.number, self.worker = number, worker
        self.up, self.down = deque(), deque()
        self.cut = False


class Worker:
    """The real participant, driven as a session would, but one event at a time."""

    def __init__(self, world, name):
        self.world, self.name, self.wire = world, name, None
        self.folder = RunFolder(world.folder / name)
        self.frozen = self.finished = self.edits_at_end = self.exits = self.absurd = False
        self.ended_edited, self.last_round = False, float("inf")
        self.snapshot_round = self.saved_snapshot_round = None
        self.target = torch.arange(SIZE) * (zlib.crc32(name.encode()) % 5 - 2.0)
        self.restart()

    def restart(self):
        """Come back from the last saved state, however old, or with none."""
        self.hang_up()
        self.saved = saved_state.read_record(self.folder)
        introduction = Introduction(name=self.name)
        self.participant = Participant(Greeting(introduction, "", self.saved, self.world.random))
        self.has_model = self.edited = False
        self.played = self.recorded = None

    def attach(self):
        """A model may depend on the job, so it is made once the master has sent that."""
        model, start = nn.Module(), float(self.world.random.randrange(2))
        model.weight = nn.Parameter(torch.full((2, SIZE // 2 - 1), start))
        model.bias = nn.Parameter(torch.full((2,), start))
        self.participant.attach(Binding(model, [{"params": list(model.parameters())}]), Holdings())
        self.has_model = True
        if self.saved:
            saved_state.restore(self.folder, self.participant)
            self.snapshot_round = self.saved_snapshot_round
            self.recorded = self.participant.contributor.pending
        self.wire.up.extend(self.participant.register())

    @property
    def sound(self):
        return (
            self.has_model and not self.edited and self.participant.follower.stage is Weights.SOUND
        )

    def save(self):
        if self.sound:
            self.folder.path.mkdir(exist_ok=True)
            saved_state.save(self.folder, self.participant, {})
            self.saved_snapshot_round = self.snapshot_round

    def hang_up(self):
        if self.wire:
            self.wire.cut, self.wire = True, None
            self.participant.disconnect()

    def act(self):
        """Take one step of a worker's life. Returns whether there was one to take."""
        participant, wire = self.participant, self.wire
        if self.frozen or self.finished:
            return False
        if wire is None:
            self.world.dial(self).up.extend(participant.connect())
        elif participant.stage is WorkerStage.WELCOMED:
            self.attach()
        elif participant.departure is None and self.act_alone():
            pass
        elif participant.may_contribute and participant.departure is None:
            if self.ends:
                self.leave()
            else:
                self.contribute()
        elif wire.down:
            self.receive(wire.down.popleft())
        elif wire.cut:
            self.hang_up()
        else:
            return False
        return True

    @property
    def ends(self):
        return self.exits or self.participant.step >= min(self.last_round, self.world.last_round)

    def act_alone(self):
        """Do what a worker may without a message from the master, and say if there was any."""
        return False

    def leave(self):
        if self.edits_at_end:
            self.participant.follower.model.x += 1
            self.edited, self.edits_at_end = True, False
        self.left_at = self.participant.round
        self.wire.up.extend(self.participant.leave(unfinished=self.exits))
        self.exits = False

    def contribute(self):
        participant, model = self.participant, self.participant.follower.model
        # A discarded update is made good by the participant, and costs the loop no batch.
        assert self.played != participant.round, "the loop played a round twice"
        self.played = participant.round
        self.world.batches.add((participant.greeting.id, participant.round + 1))
        # It only claims to be out of scale, since the master cannot always tell, as with one site.
        update = Update(step_sizes=[0.1], gradient_norm=1e9 if self.absurd else 1.0)
        pieces, self.absurd = model.manifest.layout.split(model.x - self.target), False
        if self.world.random.random() < 0.5:
            update.idle.append(1)
            pieces[1].zero_()
        observation, message = Observation(pieces, 0.5, 0.1), Upstream(update=update)
        self.wire.up.extend(participant.submit(observation, message, self.world.now, last=False))
        participant.contributor.outbox.deliver()
        self.record_estimate()

    def record_estimate(self):
        """Note g_i as of each new update. Returns whether there was one."""
        contributor = self.participant.contributor
        if (update := contributor.pending) is None or update is self.recorded:
            return False
        key, self.recorded = (update.epoch, self.participant.greeting.id, update.sequence), update
        assert (key[1], update.round) in self.world.batches, "an update has no batch"
        self.world.estimates[key] = update.round - 1, contributor.sender.method.estimate.clone()
        return True

    def receive(self, message):
        participant = self.participant
        try:
            if message is END_OF_STREAM:
                raise TryAgain
            if message.admission.HasField("snapshot"):
                self.snapshot_round = message.admission.snapshot.position.round
                self.world.fired["mend"] += self.edited
                self.edited, self.played = False, None
            self.wire.up.extend(participant.receive(copy.deepcopy(message)))
        except RunStopped:
            self.restart()
        except Error as error:
            self.take_refusal(error)
        if self.participant is not participant or not self.has_model:
            return
        self.world.fired["resend"] += self.record_estimate()
        if self.sound:
            self.world.check_replica(participant.follower.state)
        finish, departure = participant.finish, participant.departure
        if finish is not None:
            self.ended_edited = self.edited
        if finish is not None and (finish.stopped or (departure and departure.unfinished)):
            self.save()
            self.restart()
        self.finished = self.participant.finish is not None

    def take_refusal(self, error):
        expected = ("already connected", "run ended", "master stopped", "has stopped", "is gone")
        if "the gradient of" in str(error):
            self.world.fired["refuse"] += 1
            self.restart()
        elif isinstance(error, TryAgain) or any(text in str(error) for text in expected):
            self.hang_up()
        else:
            raise error


class LocalWorker(Worker):
    """It takes local steps, and books where each of them goes: none may be lost or sent twice."""

    def attach(self):
        super().attach()
        self.local, self.started = self.participant.local, False
        self.unconfirmed = self.owed()

    def owed(self):
        contributor = self.participant.contributor
        return contributor.sender.method.error + numbers_in(contributor.pending)

    def act_alone(self):
        participant = self.participant
        if not self.has_model or not (self.started or participant.may_contribute):
            return False
        self.started, local, place = True, self.local, self.local.place
        if local.rejoin_due or (self.ends and place.away):
            if not participant.may_contribute:
                return False
            local.rejoin()
        elif place.taken and (self.ends or local.update_due(None)):
            self.send()
        elif self.ends:
            return False
        else:
            weights = participant.follower.model.x
            weights -= 0.1 * (weights - self.target)
            facts, self.absurd = Update(gradient_norm=1e9 if self.absurd else 1.0), False
            local.count(facts, None, elastic=True)
        return True

    def send(self):
        participant, message = self.participant, Upstream()
        state, place = participant.contributor.sender.method.state, self.local.place
        self.unconfirmed += (state["anchor"] - state["weights"]) * place.covered / place.taken
        self.local.leave(update := message.update)
        update.elastic = True
        update.compute_microseconds = update.steps * self.world.random.choice([30_000, 200_000])
        observation = Observation(None, 1.0, 0.0)
        self.wire.up.extend(participant.submit(observation, message, self.world.now, last=False))
        participant.contributor.outbox.deliver()
        self.record_estimate()

    def leave(self):
        self.edits_at_end = False
        super().leave()

    def record_estimate(self):
        pending, last = self.participant.contributor.pending, self.recorded
        self.recorded = pending
        return pending is not None and pending is not last

    def receive(self, message):
        participant = self.participant
        pending = participant.contributor.pending if self.has_model else None
        super().receive(message)
        if self.participant is not participant or not self.has_model:
            return
        if pending and message and message.admission.HasField("snapshot"):
            self.unconfirmed -= numbers_in(pending)
        elif pending and message and message.broadcast.HasField("step"):
            key = pending.epoch, participant.greeting.id, pending.sequence
            if key in self.world.applied[message.broadcast.SerializeToString()]:
                self.unconfirmed -= numbers_in(pending)
        assert (self.owed() - self.unconfirmed).abs().max() < 1e-3, "steps were lost or repeated"


def numbers_in(update):
    numbers = torch.zeros(SIZE)
    kernels.add(numbers, vectors.decode(update.vector, SIZE) if update else ())
    return numbers


class World:
    def __init__(self, seed, folder, local):
        self.random, self.folder, self.now = random.Random(seed), folder, 0.0
        pick = self.random.choice
        self.choices = {
            "workers": pick([1, 2, 3, 3]),
            "step.size": 0.1,
            "step.rule": pick(["sgd", "normalized", "adamw"]),
            "method.uplink": pick(["topk:2", "randk:2", "sign"]),
            "method.downlink": pick(DOWNLINKS),
            "cluster.participation": pick([1.0, 1.0, 0.6]),
            "cluster.checkpoint_seconds": pick([0.5, 30.0]),
        } | pick([{}, {}, {"cluster.deadline": 0.3}])
        if local:
            self.choices |= pick(LOCAL_STEPS)
        self.kind = LocalWorker if local else Worker
        self.applied = {}
        """The updates that each broadcast of local steps was made from."""
        self.job = resolve(self.choices, built_in=False)
        self.last_round = float("inf")
        self.wires, self.connections = {}, 0
        self.replicas, self.estimates, self.timeline = {}, {}, set()
        self.draft, self.checkpoint, self.disk = folder / "draft", folder / "checkpoint", deque()
        self.fired, self.batches = Counter(), set()
        self.end = None
        self.start_master()
        self.workers = [self.kind(self, f"site-{i}") for i in range(self.job.workers)]

    def start_master(self):
        start = checkpoints.load(self.checkpoint) if self.checkpoint.exists() else None
        self.checkpoint_round = start.run.state.round if start else 0
        self.master = Coordinator(self.choices, start, self.random, FileSpool(None), self.now)
        self.recovering, self.watched = start is not None, None
        for wire in self.wires.values():
            wire.cut = True
        self.wires, self.end = {}, None
        self.disk.clear()

    def dial(self, worker):
        self.connections += 1
        worker.wire = self.wires[self.connections] = Wire(self.connections, worker)
        return worker.wire

    def deliver(self, wire):
        if wire.up:
            message = Upstream.FromString(wire.up.popleft().SerializeToString())
            self.perform(self.master.receive(wire.number, message, self.now))
        elif wire.cut:
            del self.wires[wire.number]
            self.perform(self.master.disconnected(wire.number, self.now))
        else:
            return False
        return True

    def turn_disk(self):
        if not self.disk:
            return False
        if self.disk.popleft() == "write":
            # Read only now, which catches any change made while the write was under way.
            tensor_files.write_state(self.draft, *self.writing)
            self.disk.append("sync")
            self.perform(self.master.checkpoint_written(self.now))
        else:
            self.draft.replace(self.checkpoint)
            self.perform(self.master.checkpoint_durable(self.now))
        return True

    def pass_time(self, seconds):
        self.now += seconds
        for wire in self.wires.values():
            if not (wire.cut or wire.worker.frozen):
                self.master.heard(wire.number, self.now)
        self.perform(self.master.tick(self.now))

    def perform(self, due):
        for action in due:
            match action:
                case actions.Send(connections, message):
                    self.send(connections, [message])
                case actions.SendEach(connection, messages):
                    self.send([connection], list(messages))
                case actions.Download(connection, wanted):
                    path = self.draft if self.draft.exists() and self.disk else self.checkpoint
                    with tensor_files.open_state(path) as file:
                        data = spans.slices(wanted, file.group(""))
                        self.send([connection], [Downstream(slice=piece) for piece in data])
                case actions.Refuse(connection, message):
                    assert "out of order" not in message.failure.message, message
                    self.send([connection], [message])
                    self.wires.pop(connection, None)
                case actions.Close(connection):
                    self.send([connection], [END_OF_STREAM])
                    self.wires.pop(connection, None)
                case actions.Save(run, record):
                    self.writing = record, checkpoints.tensors_of(run)
                    self.disk.append("write")
                case actions.End():
                    self.end = action
        if self.master.training is not None:
            self.check_master(self.master.training)

    def send(self, connections, messages):
        for wire in filter(None, map(self.wires.get, connections)):
            if not wire.cut:
                wire.down.extend(messages)

    def watch(self, rounds):
        """Note which updates go into each broadcast, and that the master loses none of them."""
        close, run, self.watched = rounds.close, self.master.training.run, rounds

        def watched_close(adopted, joiners, into, now):
            roster, epoch = self.master.training.roster, run.state.position.epoch
            keys = {(epoch, roster.members[n].id, u.sequence) for n, u in rounds.held.items()}
            unsent = run.aggregator.aggregate.clone()
            for name, update in rounds.held.items():
                kernels.add(unsent, update.payload, roster.weights()[name])
            close(adopted, joiners, into, now)
            self.applied[into.SerializeToString()] = keys
            if run.aggregator.compressor is not None:
                unsent -= numbers_in(into.terms[0])
                assert (run.aggregator.aggregate - unsent).abs().max() < 1e-3, (
                    "the master lost steps"
                )

        rounds.close = watched_close

    def check_replica(self, state):
        vectors = state.replica.vectors().values()
        bits = b"".join(vector.numpy().tobytes() for vector in vectors)
        if state.position.epoch:
            assert self.replicas.setdefault(state.position, bits) == bits, "replicas differ"

    def check_master(self, training):
        run, state = training.run, training.run.state
        self.check_replica(state)
        if self.recovering and training.stage in (Phase.GATHERING, Phase.TRAINING):
            self.recovering = False
            self.check_nothing_lost(training)
        self.timeline.add(state.position)
        members = training.roster.members.values()
        if self.job.local and training.rounds is not self.watched:
            self.watch(training.rounds)
        if training.stage is not Phase.TRAINING or not members or self.job.local:
            return
        epoch = state.position.epoch
        start = self.estimates.setdefault(epoch, (run.state.round, state.replica.estimate.clone()))
        keys = [(epoch, member.id, member.applied) for member in members if member.applied]
        assert all(key in self.estimates for key in keys), "g is not the mean of any g_i"
        known = [self.estimates[epoch, m.id, m.applied] if m.applied else start for m in members]
        each = [g_i * (1 - self.job.step.fade) ** (run.state.round - since) for since, g_i in known]
        run.replica.finish_step()
        g = run.aggregator.aggregate
        assert (g - sum(each) / len(each)).abs().max() < 1e-4, "g is not the mean of the g_i"

    def check_nothing_lost(self, training):
        """No returning worker is ahead of the master on the history that the master had."""
        for peer in self.master.peers:
            if peer.stage is not Stage.WELCOMED and peer.position in self.timeline:
                worker = self.wires[peer.connection].worker
                if (worker.snapshot_round or 0) < self.checkpoint_round:
                    assert peer.position.round <= training.run.state.round, "a round was lost"
        self.fired["replay"] += training.recovery.replayed > 0
        self.timeline = {p for p in self.timeline if p.round <= training.run.state.round}

    def inject_fault(self):
        worker = self.random.choice(self.workers)
        wire = worker.wire
        fault = self.random.choice(FAULTS)
        if fault == "cut" and wire:
            wire.cut = True
            for queue in (wire.up, wire.down):
                for _ in range(self.random.randint(0, len(queue))):
                    queue.pop()
        elif fault == "duplicate" and wire and wire.up and wire.up[-1].HasField("update"):
            wire.up.append(wire.up[-1])
        elif fault == "freeze":
            worker.frozen = not worker.frozen
        elif fault == "delay":
            self.pass_time(self.random.uniform(0, 1.5 * GRACE))
        elif fault == "kill":
            worker.restart()
        elif fault == "stop worker":
            worker.save()
            worker.restart()
        else:
            return self.inject_cluster_fault(fault, worker)
        self.fired[fault] += 1
        return None

    def inject_cluster_fault(self, fault, worker):
        founded = self.checkpoint.exists()
        if fault == "join" and len(self.workers) < 5:
            self.workers.append(self.kind(self, f"site-{self.connections}-{len(self.workers)}"))
        elif fault == "leave":
            worker.last_round = 0
        elif fault == "edit":
            worker.edits_at_end = True
        elif fault == "exit":
            for each in self.workers:
                each.exits = True
        elif fault == "outlier":
            worker.absurd = True
        elif fault == "crash master":
            self.start_master()
        elif fault == "stop master" and founded:
            self.perform(self.master.stop(self.now))
        else:
            return
        self.fired[fault] += 1

    def step(self):
        """Let one party act, chosen at random, or let time pass if none can."""
        parties = [worker.act for worker in self.workers] + [self.turn_disk]
        parties += [lambda wire=wire: self.deliver(wire) for wire in self.wires.values()]
        self.random.shuffle(parties)
        if not any(party() for party in parties):
            self.pass_time(GRACE / 4)
        elif self.random.random() < 0.1:
            self.pass_time(0.2)

    @property
    def round(self):
        return self.master.training.run.state.round if self.master.training else 0

    @property
    def resumable(self):
        return self.end.status == "stopped" or "every worker is gone" in str(self.end.error)

    def run(self):
        for _ in range(600):
            if self.end is not None and self.end.status == "done":
                return self.fired
            if self.end is not None:
                assert self.resumable, self.end
                self.start_master()
            if self.master.training and self.master.training.rounds.exchanges >= FAULTY_ROUNDS:
                break
            if self.random.random() < 0.07:
                self.inject_fault()
            self.step()
        return self.calm_down()

    def has_left(self, worker):
        member = self.master.training.roster.members.get(worker.name)
        return member is not None and member.status == "left" and worker.left_at == self.round

    def calm_down(self):
        """Without further faults, the run must get on and end with everyone at one model."""
        for worker in self.workers:
            worker.frozen = worker.exits = worker.absurd = False
        while sum(bool(w.last_round) and not w.finished for w in self.workers) < self.job.workers:
            self.workers.append(self.kind(self, f"late-{len(self.workers)}"))
        self.last_round = max(self.round, *(w.participant.step for w in self.workers)) + 3
        for _ in range(3000):
            if self.end is not None and self.resumable:
                self.start_master()
            elif self.end is not None:
                break
            self.step()
        assert self.end is not None, "the run hangs"
        assert self.end.status == "done", self.end
        training = self.master.training
        run = training.run
        # An edit goes unmended only if the master did not hear the worker leave in that round.
        unheard = {w.name for w in self.workers if w.ended_edited and not self.has_left(w)}
        sites = (site for name, site in training.roster.sites.items() if name not in unheard)
        last = [site for site in sites if site.round == run.state.round]
        assert {site.model_sha256 for site in last} <= {run.state.sha256()}
        self.fired["discard"] += training.rounds.discarded_updates > 0
        self.fired["ended level"] += bool(last) and run.state.round >= self.last_round
        return self.fired


FAULTS = [
    *("cut", "cut", "duplicate", "duplicate", "freeze", "delay", "kill", "stop worker"),
    *("join", "leave", "crash master", "crash master", "stop master"),
    *("edit", "exit", "outlier"),
]


def simulate(seeds, *, local=False):
    fired = Counter()
    memory = Path("/dev/shm")
    for seed in seeds:
        with tempfile.TemporaryDirectory(dir=memory if memory.is_dir() else None) as folder:
            try:
                fired += World(seed, Path(folder), local).run()
            except Exception as error:
                error.add_note(f"in the schedule of seed {seed}")
                raise
    return fired


if __name__ == "__main__":
    torch.set_num_threads(1)
    first, count = map(int, sys.argv[1:3])
    fired = simulate(range(first, first + count), local=sys.argv[3:] == ["local"])
    print(count, "schedules passed:", dict(fired))
