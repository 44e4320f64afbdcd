"""A vector of 16 floats for numba, which LLVM maps onto the registers of any processor.

Written-out vectors keep the kernels' speed independent of the auto-vectoriser, and need no
`fastmath`, which would lose NaN. Vectors have `+ - * /`, comparisons, `abs` and the functions
below; a number stands for 16 copies of itself.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

LANES = 16

Vector = Any
Pointer = Any
# An intrinsic is written with a typing context first, and called without it.
intrinsic: Any = extending.intrinsic

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_BITS = ir.VectorType(ir.IntType(1), LANES)
_INT32 = ir.IntType(32)
_INDICES = ir.VectorType(_INT32, LANES)


class _VectorType(types.Type):
    pass


class _FlagsType(types.Type):
    pass


_vector, _flags = _VectorType("vector"), _FlagsType("flags")
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))
register_model(_FlagsType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _BITS))


def _repeat(builder: Any, scalar: Any) -> Any:
    undefined = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    first = builder.insert_element(undefined, scalar, _INT32(0))
    return builder.shuffle_vector(first, undefined, ir.Constant(_INDICES, None))


def _emitter(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Code generation that hands `emit` its arguments, with numbers widened to vectors."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        widened = [
            _repeat(builder, context.cast(builder, value, kind, types.float32))
            if isinstance(kind, types.Number)
            else value
            for value, kind in zip(values, signature.args, strict=True)
        ]
        return emit(builder, *widened)

    return generate


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _define_operator(function: Any, result: Any, emit: Callable[..., Any]) -> None:
    def typer(left: Any, right: Any) -> Any:
        return result if _vector in (left, right) else None

    type_callable(function)(lambda context: typer)
    for kinds in (_vector, _vector), (_vector, types.Number), (types.Number, _vector):
        lower_builtin(function, *kinds)(_emitter(emit))


def _arithmetic(instruction: str) -> Callable[..., Any]:
    # "contract" lets a product and a sum become one instruction, and nothing more.
    return lambda builder, a, b: getattr(builder, instruction)(a, b, flags=("contract",))


def _comparison(symbol: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.fcmp_ordered(symbol, a, b)


for _name, _code in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(getattr(operator, _name), _vector, _arithmetic(_code))
    _define_operator(getattr(operator, f"i{_name}"), _vector, _arithmetic(_code))
for _name, _code in {"lt": "<", "gt": ">", "ge": ">="}.items():
    _define_operator(getattr(operator, _name), _flags, _comparison(_code))


@intrinsic
def full(_: Any, value: Any) -> Any:
    """16 copies of a number."""
    return _vector(value), _emitter(lambda builder, vector: vector)


@intrinsic
def where(_: Any, flags: Any, then: Any, otherwise: Any) -> Any:
    return _vector(flags, then, otherwise), _emitter(lambda b, *values: b.select(*values))


@intrinsic
def absolute(_: Any, a: Any) -> Any:
    return _vector(a), _emitter(lambda b, v: _call(b, f"llvm.fabs.v{LANES}f32", _FLOATS, v))


@intrinsic
def sqrt(_: Any, a: Any) -> Any:
    return _vector(a), _emitter(lambda b, v: _call(b, f"llvm.sqrt.v{LANES}f32", _FLOATS, v))


@intrinsic
def rounded(_: Any, a: Any) -> Any:
    return _vector(a), _emitter(lambda b, v: _call(b, f"llvm.rint.v{LANES}f32", _FLOATS, v))


@intrinsic
def exponent(_: Any, a: Any) -> Any:
    """`floor(log2(a))` of positive numbers."""

    def emit(builder: Any, vector: Any) -> Any:
        biased = builder.lshr(builder.bitcast(vector, _INDICES), _INDICES(23))
        return builder.sitofp(builder.sub(biased, _INDICES(127)), _FLOATS)

    return _vector(a), _emitter(emit)


@intrinsic
def power_of_two(_: Any, a: Any) -> Any:
    """For whole numbers from −126 to 127."""

    def emit(builder: Any, vector: Any) -> Any:
        # In this sum, the lowest bits of the mantissa are the biased exponent.
        bits = builder.bitcast(builder.fadd(vector, _FLOATS(2.0**23 + 127)), _INDICES)
        return builder.bitcast(builder.shl(bits, _INDICES(23)), _FLOATS)

    return _vector(a), _emitter(emit)


@intrinsic
def byte_errors(_: Any, x: Any, y: Any, squared: Any) -> Any:
    """The absolute or squared differences of 64 bytes, added four by four."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        stored = ir.VectorType(ir.IntType(8), 4 * LANES)
        shorts, wide = (ir.VectorType(ir.IntType(bits), 2 * LANES) for bits in (16, 32))
        a, b = (builder.load(builder.bitcast(v, stored.as_pointer()), align=1) for v in values[:2])
        above = builder.icmp_unsigned(">", a, b)
        distances = builder.sub(builder.select(above, a, b), builder.select(above, b, a))
        pairs, errors = builder.bitcast(distances, shorts), _INDICES(0)
        # x86 multiplies shorts and adds the neighbouring products in one instruction.
        for half in builder.and_(pairs, shorts(255)), builder.lshr(pairs, shorts(8)):
            distance = builder.sext(half, wide)
            terms = builder.mul(distance, builder.select(values[2], distance, wide(1)))
            for first in 0, 1:
                lanes = _INDICES(list(range(first, 2 * LANES, 2)))
                errors = builder.add(errors, builder.shuffle_vector(terms, terms, lanes))
        return builder.sitofp(errors, _FLOATS)

    return _vector(x, y, types.boolean), generate


def _pick(symbol: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.select(builder.fcmp_ordered(symbol, b, a), b, a)


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    """The larger value; `a` where `b` is NaN."""
    return _vector(a, b), _emitter(_pick(">"))


@intrinsic
def minimum(_: Any, a: Any, b: Any) -> Any:
    """The smaller value; `a` where `b` is NaN."""
    return _vector(a, b), _emitter(_pick("<"))


def _fold(combine: Callable[..., Any]) -> Callable[..., Any]:
    def emit(builder: Any, vector: Any) -> Any:
        half = LANES // 2
        while half:
            upper = ir.Constant(_INDICES, [(lane + half) % LANES for lane in range(LANES)])
            vector = combine(builder, vector, builder.shuffle_vector(vector, vector, upper))
            half //= 2
        return builder.fpext(builder.extract_element(vector, _INT32(0)), ir.DoubleType())

    return _emitter(emit)


@intrinsic
def total(_: Any, a: Any) -> Any:
    """The sum of the lanes."""
    return types.float64(a), _fold(_arithmetic("fadd"))


@intrinsic
def largest(_: Any, a: Any) -> Any:
    return types.float64(a), _fold(_pick(">"))


def _address(builder: Any, pointer: Any, index: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [index]), _FLOATS.as_pointer())


@intrinsic
def load(_: Any, floats: Any, index: Any) -> Any:
    """`floats[index : index + 16]`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(builder, *values), align=4)

    return _vector(floats, types.intp), generate


@intrinsic
def load_within(_: Any, floats: Any, index: Any, length: Any) -> Any:
    """The same, with zeros for what lies past `length`, which is not touched."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _address(builder, *values[:2])
        left = builder.sub(values[2], values[1])
        result = cgutils.alloca_once(builder, _FLOATS)
        with builder.if_else(builder.icmp_signed(">=", left, left.type(LANES)), True) as branches:
            with branches[0]:
                builder.store(builder.load(address, align=4), result)
            with branches[1]:
                lanes = ir.Constant(_INDICES, list(range(LANES)))
                inside = builder.icmp_signed(
                    "<", lanes, _repeat(builder, builder.trunc(left, _INT32))
                )
                name = f"llvm.masked.load.v{LANES}f32.p0"
                arguments = (address, _INT32(4), inside, ir.Constant(_FLOATS, None))
                builder.store(_call(builder, name, _FLOATS, *arguments), result)
        return builder.load(result)

    return _vector(floats, types.intp, types.intp), generate


@intrinsic
def store(_: Any, floats: Any, index: Any, vector: Any) -> Any:
    """Write `floats[index : index + 16]`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(values[2], _address(builder, *values[:2]), align=4)
        return context.get_dummy_value()

    return types.none(floats, types.intp, _vector), generate


@intrinsic
def pointer(_: Any, address: Any, dtype: Any) -> Any:
    """The elements of a NumPy type that start at an address."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(signature.return_type))

    return types.CPointer(dtype.instance_type)(types.intp, dtype), generate


@intrinsic
def advance(_: Any, elements: Any, count: Any) -> Any:
    """`elements[count:]`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.gep(values[0], [values[1]])

    return elements(elements, types.intp), generate


@intrinsic
def prefetch(_: Any, elements: Any) -> Any:
    """Start to bring the first element into the cache. It need not exist."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        target = builder.bitcast(values[0], cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), target, *map(_INT32, (0, 2, 1)))
        return context.get_dummy_value()

    return types.none(elements), generate
