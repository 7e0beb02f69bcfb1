"""A torch module as the core's `Model`, which ties its parameters to the flat vector x."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

from ef21.common.errors import InputError
from ef21.common.layout import Gradient, OnDemand
from ef21.common.protocol.manifest import BUFFER, FROZEN, TRAINED, Manifest, digest
from ef21.common.protocol.spans import byte_view
from ef21.v1.model_pb2 import TensorSpec
from ef21.worker.adapters.batch_norms import BatchNorms
from ef21.worker.adapters.lookup_tables import lookup_tables
from ef21.worker.adapters.torch_internals import write_counts

_SAMPLED_ENTRIES = 64
_ALIGNMENT = 16
"""The bytes to which cuBLAS's fast kernels and torch.compile's expect a tensor to be aligned."""


class Binding:
    """Contiguous float32 parameters become views of x if that keeps them aligned, else copies."""

    def __init__(self, model: nn.Module, groups: Sequence[dict[str, Any]]) -> None:
        _require_whole(model)
        self.model = model
        group_of = {id(p): index for index, group in enumerate(groups) for p in group["params"]}
        named = _by_identity(model)
        if not group_of.keys() <= named.keys():
            raise InputError("a parameter in `params` is not part of the model")
        tables = lookup_tables(model)
        specs: list[TensorSpec] = []
        self.parameters: list[Tensor] = []
        self._thawable: dict[str, Tensor] = {}
        for key, (names, tensor) in named.items():
            spec = _describe(names, tensor)
            if key in group_of and tensor.requires_grad:
                spec.role, spec.group, spec.embedding = TRAINED, group_of[key], key in tables
                self.parameters.append(tensor)
            elif key in group_of:
                self._thawable[spec.name] = tensor
            specs.append(spec)
        self.batch_norms = BatchNorms(model, dict(zip(named, specs, strict=True)))
        self.manifest = Manifest(specs)
        _require_apart(named.values(), self.parameters)
        for spec, (_, tensor) in zip(specs, named.values(), strict=True):
            spec.digest = digest(tensor.float() if spec.role == TRAINED else tensor)
        self._first_digests = {spec.name: spec.digest for spec in self.manifest.frozen}
        self._samples = {name: self._sample(name) for name in self._first_digests}
        self.x = self.parameters[0].new_empty(self.manifest.layout.size, dtype=torch.float32)
        self._move_into_x()
        self._zeros = self.x.new_empty(0)
        self._versions = write_counts(self.parameters)

    @property
    def accelerators(self) -> list[torch.device]:
        """The devices other than the CPU that hold trained parameters."""
        return list(dict.fromkeys(p.device for p in self.parameters if not p.is_cpu))

    def publish(self) -> None:
        for parameter, view in zip(self.parameters, self._views, strict=True):
            if parameter.data_ptr() != view.data_ptr():
                parameter.detach().copy_(view)
        # The kernels write to x behind autograd's back, which must still refuse a stale graph.
        torch.autograd.graph.increment_version(self.parameters)
        self._versions = write_counts(self.parameters)

    def collect(self) -> None:
        """Take into x what another optimizer has done to the parameters that are copies."""
        for parameter, view in zip(self.parameters, self._views, strict=True):
            if parameter.data_ptr() == view.data_ptr():
                continue
            if parameter.itemsize < view.itemsize:
                # Only the change, so that x keeps the digits that the parameter has no room for.
                view += parameter.detach().to(view) - view.to(parameter.dtype)
            else:
                view.copy_(parameter.detach())
        self.publish()

    @contextmanager
    def holding(self, weights: Tensor) -> Iterator[None]:
        """Lend the model other weights."""
        own = self.x.clone()
        try:
            self.x.copy_(weights)
            self.publish()
            yield
        finally:
            self.x.copy_(own)
            self.publish()

    def edited(self) -> str | None:
        """A trained tensor that has been written to since `publish`, unless through `.data`."""
        if (versions := write_counts(self.parameters)) == self._versions:
            return None
        seen = zip(self.manifest.trained, versions, self._versions, strict=True)
        return next(spec.name for spec, now, before in seen if now != before)

    def changed_frozen(self) -> dict[str, Tensor]:
        tensors = {name: self.tensor(name) for name in self._first_digests}
        return {name: t for name, t in tensors.items() if digest(t) != self._first_digests[name]}

    def moving_frozen(self) -> list[str]:
        return [name for name, sample in self._samples.items() if self._sample(name) != sample]

    def idle(self) -> list[int]:
        """The slots whose parameters have no gradient."""
        return [index for index, parameter in enumerate(self.parameters) if parameter.grad is None]

    def gradient(self, inverse_scale: float = 1.0) -> Gradient:
        """Each parameter's unscaled gradient, or zeros where it has none."""
        for name, parameter in self._thawable.items():
            if parameter.grad is not None:
                raise InputError(
                    f"{name} was frozen when the optimizer was made, and now has a gradient; "
                    "leave it trainable, in a parameter group whose lr starts at 0"
                )
        pieces = []
        for parameter in self.parameters:
            if (gradient := parameter.grad) is None:
                pieces.append(self._piece(parameter))
            elif self._is_flat(gradient):
                pieces.append(_flattened(gradient))
            elif inverse_scale == 1:
                return OnDemand(self.parameters, self._piece)
            else:
                return OnDemand(self.parameters, lambda p: self._piece(p) * inverse_scale)
        return pieces if inverse_scale == 1 else [piece.mul_(inverse_scale) for piece in pieces]

    def tensor(self, name: str) -> Tensor:
        """Looked up each time, since modules may rebind their buffers."""
        owner, _, attribute = name.rpartition(".")
        tensor: Tensor = getattr(self.model.get_submodule(owner), attribute)
        return tensor.detach()

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        for name, value in tensors.items():
            own = self.tensor(name)
            # An expanded tensor cannot be written to, and is in practice a constant.
            if 0 not in own.stride() or not torch.equal(own, value.to(own.device)):
                own.copy_(value)
            if name in self._samples:
                self._samples[name] = self._sample(name)

    def buffers(self) -> dict[str, Tensor]:
        names = (spec.name for spec in self.manifest.buffers.values())
        return {name: self.tensor(name).to("cpu", copy=True).contiguous() for name in names}

    def changed_buffers(self, shared: Mapping[str, Tensor]) -> dict[int, Tensor]:
        self.mend_buffers(shared)
        changed: dict[int, Tensor] = {}
        for index, spec in self.manifest.buffers.items():
            own, theirs = self.tensor(spec.name).cpu(), shared[spec.name]
            if (own.shape, own.dtype) != (theirs.shape, theirs.dtype):
                raise InputError(f"the buffer {spec.name} has changed its shape or type")
            if not torch.equal(byte_view(own), byte_view(theirs)):
                changed[index] = own
        return changed

    def mend_buffers(self, shared: Mapping[str, Tensor]) -> None:
        for spec in self.manifest.buffers.values():
            own = self.tensor(spec.name)
            if own.isnan().any() or (own.isinf().any() and not shared[spec.name].isinf().any()):
                own.copy_(shared[spec.name])

    def _sample(self, name: str) -> bytes:
        return digest(self.tensor(name).flatten()[:_SAMPLED_ENTRIES])

    def _move_into_x(self) -> None:
        self._views: list[Tensor] = []
        # cuDNN wants a recurrent layer's weights in a block of its own making.
        recurrent = (m for m in self.model.modules() if isinstance(m, nn.RNNBase))
        packed = {id(parameter) for module in recurrent for parameter in module.parameters()}
        pieces = self.manifest.layout.split(self.x)
        for parameter, piece in zip(self.parameters, pieces, strict=True):
            view = piece.view(parameter.shape).copy_(parameter.detach())
            movable = not self.x.is_mps and id(parameter) not in packed
            aligned = view.numel() and view.data_ptr() % _ALIGNMENT == 0
            if movable and aligned and self._is_flat(parameter):
                # Through DLPack the view gets a storage of its own size, so that torch.save and
                # safetensors do not take the parameters for parts of one tensor. Only a capsule
                # may come from another CUDA device than the current one.
                parameter.data = from_dlpack(to_dlpack(view))
            self._views.append(view)

    def _piece(self, parameter: Tensor) -> Tensor:
        gradient = parameter.grad
        if gradient is None:
            if len(self._zeros) < parameter.numel():
                self._zeros = self.x.new_zeros(parameter.numel())
            return self._zeros[: parameter.numel()]
        if not self._is_flat(gradient):
            gradient = gradient.to_dense().to(self.x.device, torch.float32).contiguous()
        return _flattened(gradient)

    def _is_flat(self, tensor: Tensor) -> bool:
        """Whether it is laid out as its part of x is."""
        same_kind = tensor.dtype is torch.float32 and tensor.device == self.x.device
        return same_kind and tensor.layout is torch.strided and tensor.is_contiguous()


def _flattened(gradient: Tensor) -> Tensor:
    gradient = gradient.detach() if gradient.requires_grad else gradient
    return gradient if gradient.ndim == 1 else gradient.view(-1)


def _by_identity(model: nn.Module) -> dict[int, tuple[list[str], Tensor]]:
    """The tensors that a `state_dict` holds, each once, with all its names."""
    saved = model.state_dict(keep_vars=True)
    kept = {id(tensor) for tensor in saved.values()}
    buffers = (item for item in model.named_buffers(remove_duplicate=False) if id(item[1]) in kept)
    tensors: Iterable[tuple[str, Tensor]] = model.named_parameters(remove_duplicate=False)
    named: dict[int, tuple[list[str], Tensor]] = {}
    for name, tensor in (*tensors, *buffers):
        named.setdefault(id(tensor), ([], tensor))[0].append(name)
    return named


def _require_whole(model: nn.Module) -> None:
    # Importing these takes a second, and a script that shards its model has done so.
    fsdp, tensors = (sys.modules.get(f"torch.distributed.{name}") for name in ("fsdp", "tensor"))
    wrapped = fsdp and any(isinstance(m, fsdp.FullyShardedDataParallel) for m in model.modules())
    if wrapped or (tensors and any(isinstance(p, tensors.DTensor) for p in model.parameters())):
        raise InputError(
            "the model is sharded, by FSDP or tensor parallelism, and a worker needs all of each "
            "tensor; pass it unsharded"
        )


def _require_apart(named: Iterable[tuple[list[str], Tensor]], trained: list[Tensor]) -> None:
    """Two tensors over one memory would come untied, without a word, as x takes them in."""
    trained_ids = {id(parameter) for parameter in trained}
    first: dict[int, tuple[str, Tensor]] = {}
    for (name, *_), tensor in named:
        if tensor.numel():
            other_name, other = first.setdefault(tensor.data_ptr(), (name, tensor))
            if other is not tensor and trained_ids & {id(other), id(tensor)}:
                raise InputError(
                    f"{other_name} and {name} share their memory but are two tensors; "
                    "tie weights by assigning the one Parameter to both modules"
                )


def _describe(names: list[str], tensor: Tensor) -> TensorSpec:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise InputError(f"{names[0]} has no values yet; run or load the model first")
    if tensor.layout is not torch.strided:
        raise InputError(f"{names[0]} is a sparse tensor; only gradients may be sparse")
    return TensorSpec(
        name=names[0],
        aliases=names[1:],
        shape=tensor.shape,
        dtype=str(tensor.dtype).removeprefix("torch."),
        role=FROZEN if isinstance(tensor, nn.Parameter) else BUFFER,
    )
