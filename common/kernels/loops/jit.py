"""How loops are compiled, and the machine instructions that numba does not expose.

Every undocumented name of numba that ef21 uses is here. tests/common/test_jit.py pins each.
"""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
from llvmlite import binding, ir
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float32]
Codes: TypeAlias = NDArray[np.int16]
AnyCodes: TypeAlias = NDArray[Any]
"""Of int8, int16 or float32. A loop is compiled for each type that it meets."""
Indices: TypeAlias = NDArray[np.uint32]
Scalar: TypeAlias = Any
"""A number of a fixed width. Inside a loop, NumPy's scalar types are casts."""

_Function = TypeVar("_Function", bound=Callable[..., Any])

MASK_WIDTH = 64
LINE = 16
"""Floats in a cache line."""


@cache
def _sources_digest() -> str:
    folder = Path(__file__).parent
    sources = [*sorted(folder.glob("*.py")), *folder.parent.glob("backend.py")]
    return f"{zlib.crc32(b''.join(path.read_bytes() for path in sources)):08x}"


@contextmanager
def _cache_outside_the_package() -> Iterator[None]:
    """Files that pip did not install survive an uninstall, and then shadow the next install.

    numba reads the setting as it decorates, so the user's own functions never see ours.
    """
    config: Any = numba.config
    stated = config.CACHE_LOCATOR_CLASSES
    config.CACHE_LOCATOR_CLASSES = stated or "UserProvidedCacheLocator,UserWideCacheLocator"
    try:
        yield
    finally:
        config.CACHE_LOCATOR_CLASSES = stated


def _compile(function: _Function, **options: Any) -> _Function:
    # numba's cache notices changes to a function's own file only, not to the files of its callees.
    function.__qualname__ += f"_{_sources_digest()}"
    # Without numba's runtime (`_nrt`), a slice costs no atomic reference count. Each wrapper that
    # is left out, here and in `inlined`, shortens the first start.
    settings: dict[str, Any] = {"nogil": True, "error_model": "numpy", "_nrt": False}
    settings |= {"cache": True, "fastmath": False, "no_cfunc_wrapper": True, **options}
    try:
        with _cache_outside_the_package():
            return cast(_Function, numba.njit(**settings)(function))
    except RuntimeError:  # Neither NUMBA_CACHE_DIR nor the user's cache folder can be written.
        settings["cache"] = False
        return cast(_Function, numba.njit(**settings)(function))


def exact(function: _Function) -> _Function:
    """Compile with every operation rounded as written, for the same bits on every machine."""
    return _compile(function)


def reordered(function: _Function) -> _Function:
    """Compile with sums reordered and fused. The bits repeat on one machine only."""
    return _compile(function, fastmath={"reassoc", "contract"})


def inlined(function: _Function) -> _Function:
    """Compile an exact step of other loops, which Python cannot call."""
    return _compile(function, cache=False, forceinline=True, no_cpython_wrapper=True)


def has_feature(name: str) -> bool:
    """Whether the processor that numba compiles for has a feature, as LLVM names it."""
    config: Any = numba.config
    if (features := config.CPU_FEATURES) is None:
        with suppress(RuntimeError):  # LLVM cannot tell on every system.
            features = binding.get_host_cpu_features().flatten()
    return f"+{name}" in (features or "").split(",")


@inlined
def padded(count: Scalar, multiple: Scalar) -> Scalar:
    """A stride for rows of `count` floats. An odd number of lines spreads them over the cache."""
    return -(-count // max(multiple, LINE)) * max(multiple, LINE) | LINE


@inlined
def to_line(room: Floats) -> Scalar:
    """How many floats precede the first cache line. A vector load that spans two costs double."""
    return -np.int64(room.ctypes.data // 4) % LINE


def fields(context: Any, builder: Any, kind: Any, array: Any = None) -> Any:
    """An array's `data`, `nitems` and `itemsize`, which an intrinsic has no public way to reach."""
    return context.make_array(kind)(context, builder, array)


def _array_at(context: Any, builder: Any, kind: Any, data: Any, count: Any) -> Any:
    """numba's own carray, reshape and frombuffer need its runtime."""
    array, width = fields(context, builder, kind), count.type(kind.dtype.bitwidth // 8)
    populate_array(array, builder.bitcast(data, array.data.type), [count], [width], width, None)
    return array._getvalue()


def _view_as(element: Any) -> Any:
    line = numba.types.Array(element, 1, "C")

    def define(_context: Any, memory: Any) -> Any:
        def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            source = fields(context, builder, memory, arguments[0])
            width = source.itemsize.type(element.bitwidth // 8)
            count = builder.udiv(builder.mul(source.nitems, source.itemsize), width)
            return _array_at(context, builder, line, source.data, count)

        return (line(memory), generate) if memory.layout == "C" else None

    return intrinsic(define)


flat = _view_as(numba.float32)
as_bits = _view_as(numba.uint32)
as_words = _view_as(numba.uint64)


def on_stack(length: int) -> Any:
    """Define a way to get that many uint32, which last until the function that asks returns."""
    line = numba.types.Array(numba.uint32, 1, "C")

    def define(_context: Any) -> Any:
        def generate(context: Any, builder: Any, _signature: Any, _arguments: Any) -> Any:
            with builder.goto_entry_block():
                data = builder.alloca(ir.IntType(32), length)
                data.align = 4 * LINE
            return _array_at(context, builder, line, data, ir.IntType(64)(length))

        return line(), generate

    return intrinsic(define)


def _count_zeros(instruction: str) -> Any:
    def define(_context: Any, _word: Any) -> Any:
        def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            return getattr(builder, instruction)(arguments[0], ir.IntType(1)(0))

        return numba.int64(numba.uint64), generate

    return intrinsic(define)


trailing_zeros = _count_zeros("cttz")
leading_zeros = _count_zeros("ctlz")


def _define_magnitude(_context: Any, _value: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        word = ir.IntType(32)
        return builder.and_(builder.bitcast(arguments[0], word), word(0x7FFFFFFF))

    return numba.int32(numba.float32), generate


magnitude: Any = intrinsic(_define_magnitude)
"""A float32's bits without the sign. They sort as |value| does, with NaN above infinity."""

INFINITE = 0x7F800000
"""The least magnitude that is not finite."""


def _define_mask(_context: Any, values: Any, _start: Any, _threshold: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        word = ir.IntType(32)
        lanes = ir.VectorType(word, MASK_WIDTH)
        data = fields(context, builder, values, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), lanes.as_pointer())
        magnitudes = builder.and_(builder.load(address, align=4), lanes([0x7FFFFFFF] * MASK_WIDTH))
        first = builder.insert_element(lanes(None), arguments[2], word(0))
        reached = builder.icmp_signed(
            ">=", magnitudes, builder.shuffle_vector(first, first, lanes(None))
        )
        return builder.bitcast(reached, ir.IntType(MASK_WIDTH))

    return numba.uint64(values, numba.int64, numba.int32), generate


reaching_mask: Any = intrinsic(_define_mask)
"""(values, start, threshold): bit j says that magnitude(values[start + j]) >= threshold."""
