"""The innermost loops of matrix products, whose sums stay in vector registers.

The compiler finds no such loop by itself. These are written in LLVM's portable vectors, so the
processor decides only how many sums are held at once.
"""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.extending import intrinsic

from ef21.common.kernels.loops.jit import LINE, fields, has_feature

LANES, VECTORS = (16, 4) if has_feature("avx512f") else (8, 2)
HEIGHT = 6
"""HEIGHT × VECTORS sums of LANES floats fill the registers, and leave enough for the operands."""
WIDTH = LANES * VECTORS
HAS_FAST_HALVES = has_feature("avx512bf16") and has_feature("sse4a")
"""AMD's processors multiply bfloat16 twice as fast as float32. Intel's vector units do not."""

_INDEX, _WORD, _HALF = ir.IntType(64), ir.IntType(32), ir.IntType(16)
_FLOATS, _WORDS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_WORD, LANES)


class _Bfloat16(ir.Type):  # type: ignore[misc]
    def __str__(self) -> str:
        return "bfloat"


_BFLOATS = ir.VectorType(_Bfloat16(), 2 * LANES)


class _Lines:
    """An argument (array, start, stride), which stands for rows of floats."""

    def __init__(self, context: Any, builder: Any, kind: Any, argument: Any) -> None:
        array, start, self._stride = (builder.extract_value(argument, i) for i in range(3))
        self._first = builder.gep(fields(context, builder, kind[0], array).data, [start])
        self._builder = builder

    def at(self, row: Any, column: Any) -> Any:
        row, column = (_INDEX(i) if isinstance(i, int) else i for i in (row, column))
        builder = self._builder
        return builder.gep(self._first, [builder.add(builder.mul(row, self._stride), column)])

    def load(self, row: Any, column: Any) -> Any:
        address = self._builder.bitcast(self.at(row, column), _FLOATS.as_pointer())
        return self._builder.load(address, align=4)

    def store(self, row: int, column: int, vector: Any) -> None:
        address = self._builder.bitcast(self.at(row, column), _FLOATS.as_pointer())
        self._builder.store(vector, address, align=4)

    def prefetch(self, row: Any, lines: int) -> None:
        """Start to bring that many cache lines into the second cache. They need not exist."""
        builder = self._builder
        for address in (self.at(row, line * LINE) for line in range(lines)):
            kind = ir.FunctionType(ir.VoidType(), [address.type, _WORD, _WORD, _WORD])
            function = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind)
            builder.call(function, [address, _WORD(0), _WORD(2), _WORD(1)])


def _on_lines(emit: Callable[..., None]) -> Any:
    """Make an intrinsic (a, b, out, ahead, count) of a function that emits a loop of `count` turns.

    Each turn also prefetches a row of `ahead`, so that memory works while the arithmetic does.
    """

    def define(_context: Any, a: Any, b: Any, out: Any, ahead: Any, _count: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            *operands, count = arguments
            pairs = zip(signature.args, operands, strict=False)
            emit(builder, *(_Lines(context, builder, *pair) for pair in pairs), count)

        return numba.void(a, b, out, ahead, numba.int64), generate

    return intrinsic(define)


def _repeat(builder: Any, count: Any, sums: list[Any], body: Callable[..., list[Any]]) -> list[Any]:
    """Emit `for k in range(count): sums = body(k, sums)`, for a count of at least 1."""
    entry, loop, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.branch(loop)
    builder.position_at_end(loop)
    firsts = [_INDEX(0), *sums]
    k, *held = phis = [builder.phi(first.type) for first in firsts]
    nexts = [builder.add(k, _INDEX(1)), *body(k, held)]
    for phi, first, following in zip(phis, firsts, nexts, strict=True):
        phi.add_incoming(first, entry)
        phi.add_incoming(following, loop)
    builder.cbranch(builder.icmp_signed("<", nexts[0], count), loop, after)
    builder.position_at_end(after)
    return nexts[1:]


def _pick(builder: Any, first: Any, second: Any, places: Any) -> Any:
    return builder.shuffle_vector(first, second, _WORDS(list(places)))


def _even_and_odd(builder: Any, first: Any, second: Any) -> list[Any]:
    return [_pick(builder, first, second, range(odd, 2 * LANES, 2)) for odd in (0, 1)]


def _fused(builder: Any, total: Any, a: Any, b: Any) -> Any:
    flags = ("contract",)
    return builder.fadd(total, builder.fmul(a, b, flags=flags), flags=flags)


def _rounded(builder: Any, total: Any, a: Any, b: Any) -> Any:
    return builder.fadd(total, builder.fmul(a, b))


def _paired(builder: Any, total: Any, a: Any, b: Any) -> Any:
    """x86 does all this in one instruction."""
    halves, words = ir.VectorType(_HALF, 2 * LANES), ir.VectorType(_WORD, 2 * LANES)
    products = builder.mul(*(builder.sext(builder.bitcast(v, halves), words) for v in (a, b)))
    return builder.add(total, builder.add(*_even_and_odd(builder, products, products)))


def _halved(builder: Any, total: Any, a: Any, b: Any) -> Any:
    if not HAS_FAST_HALVES:
        return total
    kind = ir.FunctionType(_FLOATS, [_FLOATS, _BFLOATS, _BFLOATS])
    function = builder.module.declare_intrinsic("llvm.x86.avx512bf16.dpbf16ps.512", fnty=kind)
    return builder.call(function, [total, *(builder.bitcast(v, _BFLOATS) for v in (a, b))])


def _outer(add_product: Callable[..., Any], start: Any = None) -> Any:
    """Define out[i, j] = start + Σₖ a[k, i]·b[k, j], in order of k, for HEIGHT × WIDTH entries."""
    cells = [(i, j) for i in range(HEIGHT) for j in range(0, WIDTH, LANES)]

    def emit(builder: Any, a: _Lines, b: _Lines, out: _Lines, ahead: _Lines, depth: Any) -> None:
        def spread(address: Any) -> Any:
            first = builder.insert_element(_FLOATS(None), builder.load(address), _WORD(0))
            return _pick(builder, first, first, [0] * LANES)

        def body(k: Any, sums: list[Any]) -> list[Any]:
            ahead.prefetch(k, 2 if add_product is _halved else 1)
            terms = zip(sums, cells, strict=True)
            return [
                add_product(builder, s, spread(a.at(k, i)), b.load(k, j)) for s, (i, j) in terms
            ]

        firsts = [out.load(*cell) if start is None else start for cell in cells]
        for cell, total in zip(cells, _repeat(builder, depth, firsts, body), strict=True):
            out.store(*cell, builder.sitofp(total, _FLOATS) if total.type == _WORDS else total)

    return _on_lines(emit)


add_outer = _outer(_fused)
"""Adds to `out`. The bits repeat on one machine only."""
add_halved_outer = _outer(_halved)
"""With HAS_FAST_HALVES only. Each float's place holds two bfloat16, for two values of k."""
exact_outer = _outer(_rounded, _FLOATS(None))
"""Rounds each product and each sum."""
paired_outer = _outer(_paired, _WORDS(None))
"""Each float's place in a and b holds two int16 instead, for two values of k."""


def _dots(add_product: Callable[..., Any]) -> Any:
    """Define out[i·VECTORS + k] = a[i]·b[k], for rows of whole vectors, in 2·LANES floats."""
    cells = [(i, k) for i in range(HEIGHT) for k in range(VECTORS)]

    def emit(builder: Any, a: _Lines, b: _Lines, out: _Lines, ahead: _Lines, vectors: Any) -> None:
        def body(step: Any, sums: list[Any]) -> list[Any]:
            ahead.prefetch(step, 2 if add_product is _halved else 1)
            j, terms = builder.mul(step, _INDEX(LANES)), zip(sums, cells, strict=True)
            return [add_product(builder, s, a.load(i, j), b.load(k, j)) for s, (i, k) in terms]

        sums = _repeat(builder, vectors, [_FLOATS(None)] * len(cells), body)
        # Each level halves the lanes that a sum is spread over.
        for _ in range(LANES.bit_length() - 1):
            pairs = zip(sums[::2], [*sums[1::2], _FLOATS(None)], strict=False)
            sums = [builder.fadd(*_even_and_odd(builder, *pair)) for pair in pairs]
        for index, vector in enumerate(sums):
            out.store(0, index * LANES, vector)

    return _on_lines(emit)


dots = _dots(_fused)
halved_dots = _dots(_halved)
