"""Powers of two on `simd` vectors of float32 or float64: a polynomial, and the exponent's bits."""

import math
from typing import Any, NamedTuple

from llvmlite import ir
from numba.extending import intrinsic

from pathsum.kernels.common.cpu.simd import WIDTH, call, constant, lanewise, larger, multiply_add, suffix


class _Format(NamedTuple):
    whole: Any
    fraction_bits: int
    bias: int
    degree: int
    """Where the Taylor series of 2**x on [−½, ½] falls below a tenth of the last bit."""


def _format(x: Any) -> _Format:
    if isinstance(x.type.element, ir.DoubleType):
        return _Format(ir.IntType(64), 52, 1023, 13)
    return _Format(ir.IntType(32), 23, 127, 7)


def _nearest(builder: Any, x: Any) -> Any:
    return call(builder, f"llvm.rint.{suffix(x.type)}", x.type, x)


def _lowest(builder: Any, x: Any) -> Any:
    """Stop at the exponent whose bits spell 0.0. NaN passes."""
    return larger(builder, constant(x.type.element, -_format(x).bias), x)


def _near_one(builder: Any, x: Any) -> Any:
    terms = [math.log(2) ** n / math.factorial(n) for n in range(_format(x).degree + 1)]
    result = constant(x.type.element, terms.pop())
    for term in reversed(terms):
        result = multiply_add(builder, result, x, constant(x.type.element, term))
    return result


def _whole_power(builder: Any, x: Any) -> Any:
    # Adding 2**fraction_bits leaves the biased exponent in the low bits.
    whole, fraction_bits, bias, _ = _format(x)
    shifted = builder.fadd(x, constant(x.type.element, 2.0**fraction_bits + bias))
    bits = builder.bitcast(shifted, ir.VectorType(whole, WIDTH))
    return builder.bitcast(builder.shl(bits, constant(whole, fraction_bits)), x.type)


@intrinsic
def nearest(_: Any, x: Any) -> Any:
    return lanewise(_nearest, x)


@intrinsic
def exp2_fraction(_: Any, x: Any) -> Any:
    """2**x for x within ½ of 0."""
    return lanewise(_near_one, x)


@intrinsic
def exp2_int(_: Any, x: Any) -> Any:
    """2**x for whole x below the type's largest exponent; 0 where that would be subnormal."""
    return lanewise(lambda builder, x: _whole_power(builder, _lowest(builder, x)), x)


@intrinsic
def exp2(_: Any, x: Any) -> Any:
    """2**x for x below the type's largest exponent. −inf gives 0 and NaN gives NaN."""

    def emit(builder: Any, x: Any) -> Any:
        x = _lowest(builder, x)
        whole = _nearest(builder, x)
        return builder.fmul(_near_one(builder, builder.fsub(x, whole)), _whole_power(builder, whole))

    return lanewise(emit, x)


@intrinsic
def exponent_of(_: Any, x: Any) -> Any:
    """floor(log2 x) for positive, normal x."""

    def emit(builder: Any, x: Any) -> Any:
        whole, fraction_bits, bias, _ = _format(x)
        bits = builder.lshr(builder.bitcast(x, ir.VectorType(whole, WIDTH)), constant(whole, fraction_bits))
        shifted = builder.or_(bits, constant(whole, bias + fraction_bits << fraction_bits))
        return builder.fsub(builder.bitcast(shifted, x.type), constant(x.type.element, 2.0**fraction_bits + bias))

    return lanewise(emit, x)
