"""Loads and stores of `simd` vectors. Positions count elements from the start of a contiguous array.

An array of uint16 holds float16 and one of int16 holds bfloat16; both are float32 in a vector.
"""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from pathsum.kernels.common.cpu.simd import I32, WIDTH, Vector, as_vector, broadcast, call, constant, suffix

AHEAD = 1024
"""How many elements ahead a streaming read prefetches."""

F32 = ir.FloatType()
_WORDS, _FLOATS, _SHORTS = (ir.VectorType(element, WIDTH) for element in (I32, F32, ir.IntType(16)))
_OPAQUE_POINTERS = binding.llvm_version_info[0] >= 17
_HAS_F16C = "+f16c" in cpu_target.target_context.codegen().magic_tuple()[2]


def _word(value: int) -> Any:
    return constant(I32, value)


def _vector_of(array: Any) -> Vector:
    return Vector(types.float32 if array.dtype in (types.uint16, types.int16) else array.dtype)


def _widen(builder: Any, stored: Any, dtype: Any) -> Any:
    """Half floats to float32: by one instruction, or with integer steps that every processor has."""
    if dtype not in (types.uint16, types.int16):
        return stored
    if dtype == types.uint16 and _HAS_F16C:
        return builder.fpext(builder.bitcast(stored, ir.VectorType(ir.HalfType(), WIDTH)), _FLOATS)
    high = builder.shl(builder.zext(stored, _WORDS), _word(16))
    if dtype == types.int16:
        return builder.bitcast(high, _FLOATS)
    size = builder.lshr(builder.and_(high, _word(0x7FFF0000)), _word(3))
    normal = builder.add(size, _word(112 << 23))
    special = builder.or_(size, _word(255 << 23))
    tiny = builder.fsub(builder.bitcast(builder.add(size, _word(113 << 23)), _FLOATS), constant(F32, 2.0**-14))
    bits = builder.select(builder.icmp_signed(">=", size, _word(31 << 23)), special, normal)
    bits = builder.select(builder.icmp_signed("<", size, _word(1 << 23)), builder.bitcast(tiny, _WORDS), bits)
    return builder.bitcast(builder.or_(bits, builder.and_(high, _word(-(1 << 31)))), _FLOATS)


def _round_off(builder: Any, bits: Any, count: int) -> Any:
    """Drop `count` low bits, to nearest and to even on a tie."""
    odd = builder.and_(builder.lshr(bits, _word(count)), _word(1))
    return builder.lshr(builder.add(builder.add(bits, odd), _word((1 << count - 1) - 1)), _word(count))


def _narrow(builder: Any, value: Any, dtype: Any) -> Any:
    if dtype not in (types.uint16, types.int16):
        return value
    bits = builder.bitcast(value, _WORDS)
    if dtype == types.int16:
        half = _round_off(builder, bits, 16)
    else:
        size = builder.and_(bits, _word(0x7FFFFFFF))
        half = _round_off(builder, builder.sub(size, _word(112 << 23)), 13)
        # Adding 0.5 leaves a subnormal's rounded multiple of 2**-24 in the low bits.
        tiny = builder.bitcast(builder.fadd(builder.bitcast(size, _FLOATS), constant(F32, 0.5)), _WORDS)
        half = builder.select(
            builder.icmp_signed("<", size, _word(113 << 23)), builder.sub(tiny, _word(126 << 23)), half
        )
        half = builder.select(builder.icmp_signed(">=", size, _word(143 << 23)), _word(0x7C00), half)
        half = builder.or_(half, builder.and_(builder.lshr(bits, _word(16)), _word(0x8000)))
    return builder.trunc(builder.select(builder.fcmp_unordered("uno", value, value), _word(0x7FFF), half), _SHORTS)


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """A pointer to the element that a call's first two arguments name."""
    data = context.make_array(signature.args[0])(context, builder, values[0]).data
    return builder.gep(data, [context.cast(builder, values[1], signature.args[1], types.intp)])


def _vector_address(context: Any, builder: Any, signature: Any, values: Any) -> tuple[Any, Any]:
    stored = ir.VectorType(context.get_data_type(signature.args[0].dtype), WIDTH)
    return builder.bitcast(_address(context, builder, signature, values), stored.as_pointer()), stored


def _masked(operation: str, stored: Any) -> str:
    return f"llvm.masked.{operation}.{suffix(stored)}.p0{'' if _OPAQUE_POINTERS else suffix(stored)}"


def _first_lanes(builder: Any, count: Any) -> Any:
    lanes = ir.Constant(_WORDS, list(range(WIDTH)))
    return builder.icmp_signed("<", lanes, broadcast(builder, builder.trunc(count, I32)))


@intrinsic
def load(_: Any, array: Any, at: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer, _ = _vector_address(context, builder, signature, values)
        return _widen(builder, builder.load(pointer, align=1), array.dtype)

    return _vector_of(array)(array, at), generate


@intrinsic
def load_masked(_: Any, array: Any, at: Any, count: Any, fill: Any) -> Any:
    """Read the first `count` lanes, and no memory past them; the others hold `fill`."""
    vector = _vector_of(array)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer, stored = _vector_address(context, builder, signature, values)
        mask = _first_lanes(builder, values[2])
        raw = call(builder, _masked("load", stored), stored, pointer, I32(1), mask, ir.Constant(stored, None))
        filler = as_vector(context, builder, values[3], fill, vector)
        return builder.select(mask, _widen(builder, raw, array.dtype), filler)

    return vector(array, at, types.int64, fill), generate


@intrinsic
def load_ints(_: Any, array: Any, at: Any, count: Any) -> Any:
    """Read `count` whole numbers, at most WIDTH, into lanes of 32 bits or more. Here int16 means int16."""
    width = max(array.dtype.bitwidth, 32)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer, stored = _vector_address(context, builder, signature, values)
        slot = cgutils.alloca_once(builder, stored)
        with builder.if_else(builder.icmp_signed(">=", values[2], values[2].type(WIDTH)), likely=True) as (whole, part):
            with whole:
                builder.store(builder.load(pointer, align=1), slot)
            with part:
                mask, zeros = _first_lanes(builder, values[2]), ir.Constant(stored, None)
                builder.store(call(builder, _masked("load", stored), stored, pointer, I32(1), mask, zeros), slot)
        widen = builder.sext if array.dtype.signed else builder.zext
        return widen(builder.load(slot), ir.VectorType(ir.IntType(width), WIDTH))

    return Vector(types.Integer.from_bitwidth(width))(array, at, types.int64), generate


@intrinsic
def load_scalar(_: Any, array: Any, at: Any) -> Any:
    """One element, as a scalar."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        stored = broadcast(builder, builder.load(_address(context, builder, signature, values)))
        return builder.extract_element(_widen(builder, stored, array.dtype), I32(0))

    return _vector_of(array).dtype(array, at), generate


@intrinsic
def prefetch(_: Any, array: Any, at: Any) -> Any:
    """Start fetching a cache line. It may lie outside the array: a prefetch never faults."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = builder.bitcast(_address(context, builder, signature, values), cgutils.voidptr_t)
        call(
            builder,
            f"llvm.prefetch.p0{'' if _OPAQUE_POINTERS else 'i8'}",
            ir.VoidType(),
            pointer,
            I32(0),
            I32(2),
            I32(1),
        )

    return types.void(array, at), generate


@intrinsic
def store(_: Any, array: Any, at: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer, _ = _vector_address(context, builder, signature, values)
        builder.store(_narrow(builder, values[2], array.dtype), pointer, align=1)

    return (types.void(array, at, vector), generate) if vector == _vector_of(array) else None


@intrinsic
def store_masked(_: Any, array: Any, at: Any, count: Any, vector: Any) -> Any:
    """Write the first `count` lanes."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer, stored = _vector_address(context, builder, signature, values)
        narrow, mask = _narrow(builder, values[3], array.dtype), _first_lanes(builder, values[2])
        call(builder, _masked("store", stored), ir.VoidType(), narrow, pointer, I32(1), mask)

    return (types.void(array, at, types.int64, vector), generate) if vector == _vector_of(array) else None


@intrinsic
def gather(_: Any, array: Any, at: Any, table: Any, first: Any) -> Any:
    """Lane i is array[at + table[first + i]].

    It is WIDTH plain loads: on most processors the gather instruction is no faster.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        base = _address(context, builder, signature, values)
        indices = builder.gep(context.make_array(table)(context, builder, values[2]).data, [values[3]])
        stored = ir.Constant(ir.VectorType(context.get_data_type(array.dtype), WIDTH), ir.Undefined)
        for lane in map(I32, range(WIDTH)):
            element = builder.load(builder.gep(base, [builder.load(builder.gep(indices, [lane]))]))
            stored = builder.insert_element(stored, element, lane)
        return _widen(builder, stored, array.dtype)

    return _vector_of(array)(array, at, table, types.intp), generate


@intrinsic
def rows_at(_: Any, address: Any, count: Any, width: Any) -> Any:
    """The int32 table at an address. The caller keeps its owner alive."""
    kind = types.Array(types.int32, 2, "C")

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        table, size = context.make_array(kind)(context, builder), values[2].type(4)
        data, strides = builder.inttoptr(values[0], table.data.type), [builder.mul(values[2], size), size]
        context.populate_array(table, data=data, shape=values[1:], strides=strides, itemsize=size, meminfo=None)
        return table._getvalue()

    return kind(types.int64, types.int64, types.int64), generate
