"""Explicit vectors for Numba: WIDTH lanes, which LLVM maps onto AVX-512, AVX2, NEON or whatever is there.

The loop vectoriser gives up on `exp`, on maxima that respect infinities and on short rows; these
vectors never do. Arithmetic and comparisons use Python's operators, and a scalar operand takes the
vector's type. Nothing is reassociated, so results do not depend on the compiler's mood.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

WIDTH = 16
ALL_LANES = 2**WIDTH - 1
I32 = ir.IntType(32)

Lanes = Any
"""A value of type `Vector`, in annotations."""


class Vector(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


MASK = Vector(types.boolean)


@register_model(Vector)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), WIDTH))


def constant(element: Any, value: float) -> Any:
    return ir.Constant(ir.VectorType(element, WIDTH), [value] * WIDTH)


def shuffle(builder: Any, a: Any, b: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(I32, WIDTH), list(lanes)))


def broadcast(builder: Any, scalar: Any) -> Any:
    one = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, WIDTH), ir.Undefined), scalar, I32(0))
    return shuffle(builder, one, one, [0] * WIDTH)


def suffix(vector: Any) -> str:
    """How LLVM's intrinsics spell a vector type in their names."""
    return f"v{WIDTH}{vector.element.intrinsic_name}"


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [a.type for a in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def as_vector(context: Any, builder: Any, value: Any, given: Any, wanted: Vector) -> Any:
    if isinstance(given, Vector):
        return value
    return broadcast(builder, context.cast(builder, value, given, wanted.dtype))


def _common(*operands: Any) -> Vector | None:
    vectors = {operand for operand in operands if isinstance(operand, Vector)}
    return vectors.pop() if len(vectors) == 1 else None


def lanewise(emit: Callable[..., Any], *operands: Any) -> Any:
    """An intrinsic's signature and code, for `emit(builder, *vectors)` on operands of one type."""
    vector = _common(*operands)
    if vector is None:
        return None

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, *(as_vector(context, builder, value, given, vector) for value, given in pairs))

    return vector(*operands), generate


def _define(operators: list[Any], emit: Callable[..., Any], result: Vector | None = None) -> None:
    def typer(a: Any, b: Any) -> Vector | None:
        vector = _common(a, b)
        return None if vector is None else result or vector

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return lanewise(emit, *signature.args)[1](context, builder, signature, values)

    for name in operators:
        type_callable(name)(lambda _: typer)
        for operands in [(Vector, Vector), (Vector, types.Number), (types.Number, Vector)]:
            lower_builtin(name, *operands)(generate)


def _is_whole(vector: Any) -> bool:
    return isinstance(vector.type.element, ir.IntType)


def _arithmetic(name: str) -> Callable[..., Any]:
    return lambda builder, a, b: getattr(builder, name if _is_whole(a) else "f" + name)(a, b)


def _comparison(symbol: str) -> Callable[..., Any]:
    return lambda builder, a, b: (builder.icmp_signed if _is_whole(a) else builder.fcmp_ordered)(symbol, a, b)


for _name in ["add", "sub", "mul"]:
    _define([getattr(operator, _name), getattr(operator, "i" + _name)], _arithmetic(_name))
_define([operator.truediv], lambda builder, a, b: builder.fdiv(a, b))
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}.items():
    _define([getattr(operator, _name)], _comparison(_symbol), MASK)
_define([operator.and_, operator.iand], lambda builder, a, b: builder.and_(a, b))
_define([operator.xor], lambda builder, a, b: builder.xor(a, b))
_define([operator.or_, operator.ior], lambda builder, a, b: builder.or_(a, b))


def larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(_comparison(">")(builder, a, b), a, b)


def multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call(builder, f"llvm.fmuladd.{suffix(a.type)}", a.type, a, b, c)


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    """The larger of each pair; `b` where either is NaN."""
    return lanewise(larger, a, b)


@intrinsic
def minimum(_: Any, a: Any, b: Any) -> Any:
    """The smaller of each pair; `b` where either is NaN."""
    return lanewise(lambda builder, a, b: builder.select(_comparison("<")(builder, a, b), a, b), a, b)


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    return lanewise(multiply_add, a, b, c)


@intrinsic
def splat(_: Any, value: Any, like: Any) -> Any:
    """`value` in every lane, with the element type of the vector or array `like`."""
    vector = Vector(like.dtype)
    return vector(value, like), lambda context, builder, _, v: as_vector(context, builder, v[0], value, vector)


@intrinsic
def lane_ids(_: Any) -> Any:
    """0, 1, 2, … as int32."""
    return Vector(types.int32)(), lambda *_: ir.Constant(ir.VectorType(I32, WIDTH), list(range(WIDTH)))


@intrinsic
def where(_: Any, mask: Any, a: Any, b: Any) -> Any:
    vector = _common(a, b)
    if vector is None:
        return None

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        yes, no = as_vector(context, builder, values[1], a, vector), as_vector(context, builder, values[2], b, vector)
        return builder.select(values[0], yes, no)

    return vector(mask, a, b), generate


@intrinsic
def shift_up(_: Any, previous: Any, current: Any) -> Any:
    """Each lane's lower neighbour; lane 0 takes the last lane of `previous`."""
    return lanewise(lambda builder, a, b: shuffle(builder, a, b, range(WIDTH - 1, 2 * WIDTH - 1)), previous, current)


@intrinsic
def shift_down(_: Any, current: Any, following: Any) -> Any:
    """Each lane's upper neighbour; the last lane takes lane 0 of `following`."""
    return lanewise(lambda builder, a, b: shuffle(builder, a, b, range(1, WIDTH + 1)), current, following)


def _reduction(combine: Callable[..., Any], vector: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, values: Any) -> Any:
        value, half = values[0], WIDTH // 2
        while half:
            value = combine(builder, value, shuffle(builder, value, value, [i ^ half for i in range(WIDTH)]))
            half //= 2
        return builder.extract_element(value, I32(0))

    return vector.dtype(vector), generate


@intrinsic
def reduce_sum(_: Any, vector: Any) -> Any:
    return _reduction(_arithmetic("add"), vector)


@intrinsic
def reduce_max(_: Any, vector: Any) -> Any:
    return _reduction(larger, vector)


@intrinsic
def movemask(_: Any, mask: Any) -> Any:
    """A mask as a number: lane i is bit i."""
    return types.uint16(mask), lambda _, builder, __, values: builder.bitcast(values[0], ir.IntType(WIDTH))


@intrinsic
def as_bits(_: Any, vector: Any) -> Any:
    """Floats as the whole numbers that have their bits."""
    width = vector.dtype.bitwidth
    whole, result = ir.VectorType(ir.IntType(width), WIDTH), Vector(types.Integer.from_bitwidth(width))
    return result(vector), lambda _, builder, __, values: builder.bitcast(values[0], whole)


@intrinsic
def to_float64(_: Any, vector: Any) -> Any:
    wide = ir.VectorType(ir.DoubleType(), WIDTH)
    return Vector(types.float64)(vector), lambda _, builder, __, values: builder.fpext(values[0], wide)
