"""The same methods and compressors as a communication hook for DistributedDataParallel.

There is no master. Every rank sends its message to every other and adds them all in rank order,
so all ranks hold the same bits of g, which the hook leaves in `.grad`.
"""

import json
import math
import struct
import warnings
from collections.abc import Mapping
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from ef21.common import compressors, kernels, methods
from ef21.common.errors import Diverged, InputError
from ef21.common.layout import Gradient, Layout, Slot
from ef21.common.methods.channel import Outbox
from ef21.common.methods.ef21 import Ef21SgdmAbs
from ef21.common.payload import Payload
from ef21.common.settings.choices import flatten
from ef21.common.settings.job import Job
from ef21.common.settings.resolve import check_compressors, resolve
from ef21.common.wire import vectors
from ef21.v1.vector_pb2 import Vector

STATE_VERSION = 1

_LENGTH = struct.Struct("<Q")


def register(
    model: DistributedDataParallel,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    method: str = "ef21-sgdm",
    eta: float | None = None,
    init: str | None = None,
    uplink: str | None = None,
    value_bits: int | None = None,
    seed: int = 0,
    scaler: torch.GradScaler | None = None,
) -> "Hook":
    """Make each backward pass of `model` one round. Every rank calls this, before the first.

    The keywords are those of a job's [method] table. The hook only reads `optimizer`, for its
    kind and its step size, and `scaler`, for the scale of the loss.
    """
    stated = {"name": method, "eta": eta, "init": init, "uplink": uplink, "value_bits": value_bits}
    job = resolve(flatten({"method": stated, "seed": seed}), built_in=False)
    check_compressors(job)
    _check_method(method, optimizer)
    hook = Hook(model, job, optimizer, scaler)
    model.register_comm_hook(hook, Hook.reduce)
    return hook


class Exchange:
    """An all-gather of byte strings of any length, usually in a single collective.

    All ranks expect of each rank a little more than it has sent lately, and a second collective
    carries any excess. Both are all-to-all, which takes one hop where a ring takes n − 1.
    """

    def __init__(self, group: distributed.ProcessGroup, device: torch.device) -> None:
        self.rank, self.size = group.rank(), group.size()
        self.bytes_sent = self.bytes_received = self.collectives = 0
        self._group = group
        has_cpu = "cpu:" in distributed.get_backend_config(group)
        self._device = torch.device("cpu") if has_cpu else device
        self._expected = [_LENGTH.size] * self.size

    def gather(self, message: bytes) -> list[bytes]:
        frame, expected = _LENGTH.pack(len(message)) + message, self._expected
        frames = self._spread(frame, expected)
        lengths = [_LENGTH.size + _LENGTH.unpack_from(frame)[0] for frame in frames]
        excess = [max(0, length - sent) for length, sent in zip(lengths, expected, strict=True)]
        if any(excess):
            tails = self._spread(frame[expected[self.rank] :], excess)
            frames = [head + tail for head, tail in zip(frames, tails, strict=True)]
        # Entropy-coded messages vary by several percent, so a recent peak fades slowly.
        self._expected = [
            max(length + length // 16, min(old - old // 256, 2 * length))
            for length, old in zip(lengths, expected, strict=True)
        ]
        return [frame[_LENGTH.size : end] for frame, end in zip(frames, lengths, strict=True)]

    def _spread(self, data: bytes, sizes: list[int]) -> list[bytes]:
        """Send `data`, cut or padded to this rank's size, to every rank."""
        own = sizes[self.rank]
        copies = bytearray(data[:own].ljust(own, b"\0")) * self.size
        sent = torch.frombuffer(copies or bytearray(1), dtype=torch.uint8)[: len(copies)]
        received = torch.empty(sum(sizes), dtype=torch.uint8, device=self._device)
        distributed.all_to_all_single(
            received, sent.to(self._device), sizes, [own] * self.size, self._group
        )
        self.collectives += 1
        self.bytes_sent += own * (self.size - 1)
        self.bytes_received += sum(sizes) - own
        return [part.numpy().tobytes() for part in received.cpu().split(sizes)]


class _Batch(IntEnum):
    """The first byte of a rank's message."""

    USED = 0
    SKIPPED = 1
    DIVERGED = 2


class Hook:
    """One rank's state. `register` makes it."""

    def __init__(
        self,
        model: DistributedDataParallel,
        job: Job,
        optimizer: torch.optim.Optimizer | None,
        scaler: torch.GradScaler | None,
    ) -> None:
        self._parameters, layout = _lay_out(model)
        device = self._parameters[0].device
        self.round = 0
        self.skipped = 0
        """The batches of all ranks that were left out because their gradient was not finite."""
        self.exchange = Exchange(model.process_group, device)
        self._model, self._optimizer, self._settings = model, optimizer, job.method
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self._estimate = torch.zeros(layout.size, dtype=torch.float32, device=device)
        self._method = methods.lookup(job.method.name)(
            layout, lambda: torch.zeros_like(self._estimate)
        )
        compressor = compressors.create(
            job.method.uplink,
            layout,
            value_bits=job.method.value_bits,
            seed=job.seed * self.exchange.size + self.exchange.rank,
            adaptive_step=not isinstance(optimizer, torch.optim.SGD | None),
        )
        self._outbox = Outbox(compressor)
        self._waiting: list[tuple[Future[Tensor], Tensor]] = []
        self._views: dict[Tensor, Tensor] = {}
        shared = job.method.model_dump(include={"name", "eta", "init"})
        self._require_agreement(shared | {"scaler": self._scaler is not None})

    def reduce(self, bucket: distributed.GradBucket) -> Future[Tensor]:  # type: ignore[name-defined]
        """Hold every bucket until the last, then play one round on the whole gradient.

        DDP regroups its buckets after the first pass, so all state goes by parameter.
        """
        flat = bucket.buffer()
        future: Future[Tensor] = Future(devices=None if flat.is_cpu else [flat.device])
        self._waiting.append((future, flat))
        for parameter, view in zip(bucket.parameters(), bucket.gradients(), strict=True):
            self._views[parameter] = _strided_like(parameter, view)
        if bucket.is_last():
            waiting, self._waiting = self._waiting, []
            with torch.no_grad(), torch.autocast(flat.device.type, enabled=False):
                self._play([self._views.pop(parameter) for parameter in self._parameters])
            for held, buffer in waiting:
                held.set_result(buffer)
        return future

    def state_dict(self) -> dict[str, Tensor]:
        """This rank's state, as references. Tensors alone, so that safetensors can hold it."""
        place = (STATE_VERSION, self.round, self.exchange.rank, self.exchange.size)
        learned = {f"compressor.{k}": v for k, v in self._outbox.compressor.state().items()}
        return {"place": torch.tensor(place), **self._vectors(), **learned}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Every rank calls this, with its own state or with any one rank's of the same round."""
        own = self.state_dict()
        for key in sorted(own.keys() | state.keys()):
            if key not in own or key not in state or own[key].shape != state[key].shape:
                raise InputError(f"the state is for another model, method or uplink: see {key!r}")
        version, done, *place = state["place"].tolist()
        if version != STATE_VERSION:
            raise InputError(f"the state has version {version}; this ef21 reads {STATE_VERSION}")
        self._require_agreement({"the saved round": done})
        self.round = done
        for key, vector in self._vectors().items():
            vector.copy_(state[key])
        learned = {k.partition(".")[2]: state[k] for k in own if k.startswith("compressor.")}
        self._outbox.compressor.load_state(learned)
        # g is the mean of the g_i only if every rank has its own g_i back.
        if not all(self._gather_json(place == [self.exchange.rank, self.exchange.size])):
            self._method.rebase(self._estimate, ())

    def _vectors(self) -> dict[str, Tensor]:
        own = {f"method.{name}": vector for name, vector in self._method.state.items()}
        return {"estimate": self._estimate, **own}

    def _play(self, views: list[Tensor]) -> None:
        scale = self._scaler.get_scale() if self._scaler else 1.0
        step_size = float(self._optimizer.param_groups[0]["lr"]) if self._optimizer else 1.0
        gradient = [view.float().reshape(-1) for view in views]
        if scale != 1:
            torch._foreach_div_(gradient, scale)
        skipped = self._share(*self._compress(gradient, step_size))
        if skipped == self.exchange.size or (skipped and self._scaler):
            # As under plain DDP, so that every rank's scaler skips the step and backs off.
            scale = math.nan
        elif skipped:
            warnings.warn("ef21 left out a batch whose gradient was not finite", stacklevel=1)
        if self._method.carries_step:
            scale *= 1 / step_size if step_size else 0
        estimate = self._estimate if scale == 1 else self._estimate * scale
        for view, piece in zip(views, self._method.layout.split(estimate), strict=True):
            view.copy_(piece.view(view.shape))
        if self._model.find_unused_parameters or self._model.static_graph:
            self._deliver_unused(views)

    def _compress(self, gradient: Gradient, step_size: float) -> tuple[_Batch, Payload]:
        finite = kernels.all_finite(gradient)
        observation = methods.Observation(
            gradient if finite else None, self._settings.eta, step_size
        )
        starting = self.round == 0 and self._settings.init == "gradient"
        try:
            (self._method.start if starting else self._method.update)(observation, self._outbox)
        except Diverged:
            # The other ranks are waiting for this one's message.
            return _Batch.DIVERGED, ()
        return _Batch.USED if finite else _Batch.SKIPPED, self._outbox.take()

    def _share(self, batch: _Batch, payload: Payload) -> int:
        """Add all ranks' messages to g, and return how many ranks skipped their batch."""
        vector = Vector()
        vectors.encode(payload, vector)
        messages = self.exchange.gather(bytes([batch]) + vector.SerializeToString())
        batches = [message[0] for message in messages]
        if _Batch.DIVERGED in batches:
            rank = batches.index(_Batch.DIVERGED)
            raise Diverged(f"the gradient of rank {rank} overflowed float32; lower the step size")
        if not self._method.cumulative:
            self._estimate.zero_()
        for rank, message in enumerate(messages):
            term = payload
            if rank != self.exchange.rank:
                term = vectors.decode(Vector.FromString(message[1:]), len(self._estimate))
            kernels.add(self._estimate, term, 1 / len(messages))
        self.round += 1
        self.skipped += (skipped := batches.count(_Batch.SKIPPED))
        return skipped

    def _deliver_unused(self, views: list[Tensor]) -> None:
        """DDP leaves `.grad` alone where no rank used a parameter, but its momentum is due."""
        for parameter, view in zip(self._parameters, views, strict=True):
            if parameter.grad is not None:
                parameter.grad.copy_(view)
            else:
                parameter.grad = view if self._model.gradient_as_bucket_view else view.clone()

    def _gather_json(self, value: object) -> list[Any]:
        return [json.loads(text) for text in self.exchange.gather(json.dumps(value).encode())]

    def _require_agreement(self, facts: dict[str, Any]) -> None:
        first, *others = self._gather_json(facts)
        for rank, theirs in enumerate(others, 1):
            for key, value in theirs.items():
                if value != first[key]:
                    raise InputError(
                        f"the ranks disagree on {key}: {first[key]!r} on rank 0, "
                        f"{value!r} on rank {rank}"
                    )


def _check_method(name: str, optimizer: torch.optim.Optimizer | None) -> None:
    method = methods.lookup(name)
    if method.simulator_only:
        cause = "exact gradients" if method.needs_exact_gradient else "a model for each worker"
        raise InputError(f"{name} needs {cause}, so only the simulator runs it")
    if method.needs_previous_gradient:
        raise InputError(
            f"{name} needs two gradients of each batch, and a DDP hook sees one; use ef21.Optimizer"
        )
    if optimizer is None and (method.carries_step or issubclass(method, Ef21SgdmAbs)):
        raise InputError(f"{name} needs the step size; call register(model, optimizer, ...)")


def _lay_out(model: DistributedDataParallel) -> tuple[list[Tensor], Layout]:
    """The parameters that DDP reduces, in the module's order."""
    if not isinstance(model, DistributedDataParallel):
        raise InputError(f"wrap the {type(model).__name__} in DistributedDataParallel first")
    if getattr(model, "skip_all_reduce_unused_params", False):
        raise InputError("skip_all_reduce_unused_params hides buckets from the hook; turn it off")
    tables = [m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
    sparse = {table.weight: table.sparse for table in tables}
    parameters: list[Tensor] = []
    slots: list[Slot] = []
    for name, parameter in model.module.named_parameters():
        if not parameter.requires_grad or name in model.parameters_to_ignore:
            continue
        if sparse.get(parameter):
            raise InputError(f"{name} has a sparse gradient; make its table with sparse=False")
        if parameter.is_complex():
            raise InputError(f"{name} is complex, and ef21 compresses real numbers")
        if parameters and parameter.device != parameters[0].device:
            raise InputError(f"{name} is on another device than {slots[0].name}; use one per rank")
        offset = slots[-1].end if slots else 0
        slots.append(Slot(name, tuple(parameter.shape), offset, embedding=parameter in sparse))
        parameters.append(parameter)
    return parameters, Layout(tuple(slots))


def _strided_like(parameter: Tensor, view: Tensor) -> Tensor:
    """A bucket stores a gradient with its parameter's strides, unless those leave gaps."""
    strides = parameter.stride()
    if strides == view.stride() or strides != torch.empty_like(parameter, device="meta").stride():
        return view
    return view.as_strided(parameter.shape, strides)
