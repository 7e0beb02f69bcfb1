"""A worker in NumPy that follows the comments in protos/ef21/v1, and uses only ef21's stubs."""

import hashlib
import json
import math
import queue
import zlib

import numpy as np

from ef21.v1.master_pb2 import Downstream, Upstream
from ef21.v1.model_pb2 import TensorSpec

F = np.float32
ZERO, ONE = F(0), F(1)


def flush(a, limit):
    return np.where(abs(a) < np.float32(limit), ZERO, a)


def mix(a, b, k, t):
    return flush(k * a + t * b, 2.0**-110)


def power(base, t):
    result = 1.0
    for bit in bin(t)[2:]:
        result *= result
        result *= base ** int(bit)
    return result


def symbols(stream, count):
    bits = iter(np.unpackbits(np.frombuffer(stream, np.uint8), bitorder="little").tolist())

    def number(width):
        return sum(next(bits) << place for place in range(width))

    found, width, unary = [], 0, 0
    while len(found) < count:
        if next(bits):
            width, unary = number(5), next(bits)
        for low in [number(width) for _ in range(min(64, count - len(found)))]:
            high = 0
            while unary and not next(bits):
                high += 1
            found.append(high * 2**width + low)
    return np.array(found)


def add(vector, message, weight):
    for part in message.parts:
        c = np.frombuffer(part.floats, "<f4")
        if part.codes:
            s = symbols(part.codes, part.count)
            magnitudes = part.floor + s // 2 if part.floor else (s + 1) // 2
            c = np.where(s % 2, -magnitudes, magnitudes).astype(np.float32)
        if part.rows:
            rank = part.count // (part.rows + part.columns)
            left, right = (half.reshape(rank, -1) for half in np.split(c, [rank * part.rows]))
            c = sum(map(np.outer, left, right), ZERO).ravel()
        index = np.cumsum(symbols(part.gaps, part.count) + 1) - 1 if part.gaps else range(len(c))
        vector[part.offset + np.array(index)] += c * np.float32(part.scale) * np.float32(weight)


class Replica:
    def __init__(self, job, table, weights):
        self.rule = job["step.rule"]
        self.beta, self.epsilon, self.fade = (
            np.float32(job[f"step.{key}"]) for key in ("beta", "epsilon", "fade")
        )
        self.x = np.concatenate([weights[s.name].ravel() for s in table if is_trained(s)])
        self.estimate, self.second_moment = np.zeros_like(self.x), np.zeros_like(self.x)
        self.trained, end = [], 0
        for spec in filter(is_trained, table):
            self.trained.append((slice(end, end := end + math.prod(spec.shape)), spec.group))
        self.buffers = {i: weights[s.name].copy() for i, s in enumerate(table) if not is_trained(s)}
        self.step_counts = np.zeros(len(self.trained), np.float32)
        more = {"adamw": ["second_moment"], "adam": ["second_moment", "step_counts"]}
        self.tensors = {k: getattr(self, k) for k in ("x", "estimate", *more.get(self.rule, ()))}
        self.tensors |= {f"tensor/{table[i].name}": value for i, value in self.buffers.items()}
        self.round = self.epoch = 0

    def bytes_of(self, span):
        return self.tensors[span.key].view(np.uint8)[span.start : span.end]

    def faded(self, a):
        return flush((ONE - self.fade) * a, 2.0**-110) if self.fade else a

    def apply(self, broadcast):
        assert broadcast.round == self.round + broadcast.HasField("step")
        before = self.estimate.copy()
        if broadcast.from_zero:
            self.estimate[:] = 0
        for term in broadcast.terms:
            add(self.estimate, term.vector, term.weight)
        if broadcast.HasField("step"):
            self.descend(broadcast.step, before)
        self.replace(broadcast.buffers)
        self.round = broadcast.round
        if broadcast.HasField("roster"):
            self.epoch = broadcast.roster.epoch
        if broadcast.HasField("checksum"):
            assert broadcast.checksum == zlib.crc32(self.x), f"x differs in round {self.round}"

    def descend(self, step, before):
        eta, remains = step.eta, (1 - step.eta) / (1 - float(self.fade))
        for index, (at, group) in enumerate(self.trained):
            rate, keep = step.rates[group], step.keeps[group] if step.keeps else 1
            if index in step.idle:
                rate, keep = 0, 1
            x, direction = F(keep) * self.x[at], self.estimate[at]
            if self.rule == "nesterov":
                x, rate = x + F(rate * remains) * before[at], rate * (2 - eta)
            elif self.rule == "adamw":
                direction = self.rescaled(at, direction, step.correction)
            elif self.rule == "adam" and index not in step.idle:
                self.step_counts[index] += 1
                t, s = int(self.step_counts[index]), F(-remains / eta) * before[at]
                correction = 1 / (1 - power(float(self.beta), t))
                direction = self.rescaled(at, s + F(1 / eta) * direction, correction)
                rate /= 1 - power(1 - eta, t)
            self.x[at] = x - F(rate) * direction
        self.estimate[:] = self.faded(self.estimate)

    def rescaled(self, at, s, correction):
        s, m = flush(s, 2.0**-48), self.second_moment[at]
        m[:] = mix(m, s * s, self.beta, ONE - self.beta)
        return flush(self.estimate[at], 2.0**-48) / (np.sqrt(m * F(correction)) + self.epsilon)

    def replace(self, buffers):
        for buffer in buffers:
            shared = self.buffers[buffer.index]
            shared[:] = np.frombuffer(buffer.data, shared.dtype)

    def sha256(self):
        return hashlib.sha256(b"".join([self.x, *self.buffers.values()])).hexdigest()


class Sender:
    """Its C is the identity. `own` is v or e."""

    def __init__(self, job, replica):
        self.job, self.replica = job, replica
        self.own, self.g = np.zeros_like(replica.x), np.zeros_like(replica.x)
        self.keeps_error = job["method.name"] in ("ef14-sgd", "neolithic", "sgd")
        self.sequence, self.outstanding, self.before = 0, None, None

    def complete(self, update, s):
        job, self.before = self.job, self.own.copy()
        self.sequence, self.outstanding = self.sequence + 1, update
        update.epoch, update.sequence = self.replica.epoch, self.sequence
        update.round, update.skipped = self.replica.round + 1, s is None
        eta = job["method.eta"]
        if job["method.eta_schedule"] == "inverse-sqrt":
            eta *= 1 / math.sqrt(update.round)
        update.eta = eta if job["step.rule"] in ("nesterov", "adam") else 0
        if s is None:
            pass
        elif self.keeps_error:
            self.own += s * np.float32(update.step_sizes[0] if "ef14" in job["method.name"] else 1)
        elif update.round == 1 and job["method.init"] == "gradient":
            self.own[:] = s
        else:
            self.own = mix(self.own, s, ONE - np.float32(eta), np.float32(eta))
        c = self.own if self.keeps_error else self.own - self.g
        update.vector.parts.add(count=len(c), scale=1, floats=c.tobytes())
        add(*((self.own, update.vector, -1) if self.keeps_error else (self.g, update.vector, 1)))

    def follow(self, broadcast, member):
        if broadcast.HasField("step"):
            self.g = self.replica.faded(self.g)
            if member not in broadcast.absent and self.outstanding:
                self.outstanding = None
                for at, _ in (self.replica.trained[index] for index in broadcast.step.idle):
                    self.own[at] = self.before[at]
        if broadcast.HasField("roster"):
            if self.outstanding and self.keeps_error:
                add(self.own, self.outstanding.vector, 1)
            self.g, self.sequence, self.outstanding = self.replica.estimate.copy(), 0, None


class Worker:
    """One connection's worth of the conversation, for a model too small to need chunks."""

    def __init__(self, channel, metadata, index, table, weights):
        self.id, self._channel, self._outbox = 1 + index, channel, queue.SimpleQueue()
        train = channel.stream_stream(
            "/ef21.v1.Master/Train", Upstream.SerializeToString, Downstream.FromString
        )
        self._inbox = train(iter(self._outbox.get, None), metadata=metadata, timeout=60)
        self.send(hello={"protocol": 2, "id": self.id, "index": index, "instance": self.id})
        self.job = json.loads(self.receive().welcome.job)
        self.replica = Replica(self.job, table, weights)
        self.sender = Sender(self.job, self.replica)
        self.seated = self.resting = False
        self.send(register={"tensors": table, "uplink": "dense", "value_bits": 32})
        while (message := self.receive()).HasField("upload"):
            for span in message.upload.spans:
                self.send(slice=self.replica.bytes_of(span).tobytes())
        self.snapshot = snapshot = message.admission.snapshot
        for span in snapshot.spans.spans:
            self.replica.bytes_of(span)[:] = np.frombuffer(self.receive().slice, np.uint8)
        self.replica.round, self.replica.epoch = snapshot.position.round, snapshot.position.epoch
        while not self.seated:
            self.send(ready={"round": self.replica.round})
            self.follow(self.receive().broadcast)

    def send(self, **kind):
        self._outbox.put(Upstream(**kind))

    def receive(self):
        message = next(message for message in self._inbox if not message.HasField("heartbeat"))
        assert not message.HasField("failure"), message.failure.message
        return message

    def follow(self, broadcast):
        self.replica.apply(broadcast)
        self.sender.follow(broadcast, self.id)
        if broadcast.HasField("roster"):
            self.seated = self.id in broadcast.roster.members
        self.resting = self.id in broadcast.resting

    def await_turn(self, rounds):
        """Return whether the run still needs an update to complete `rounds`."""
        while self.sender.outstanding or (self.resting and self.replica.round < rounds):
            self.follow(self.receive().broadcast)
        return self.replica.round < rounds

    def leave(self):
        self.send(leave={"round": self.replica.round, "checksum": zlib.crc32(self.replica.x)})
        while (message := self.receive()).HasField("broadcast"):
            self.follow(message.broadcast)
        self.replica.replace(message.finish.buffers)
        self.send(farewell={"round": self.replica.round, "model_sha256": self.replica.sha256()})
        self._outbox.put(None)
        list(self._inbox)
        self._channel.close()


def is_trained(spec):
    return spec.role == TensorSpec.ROLE_TRAINED
