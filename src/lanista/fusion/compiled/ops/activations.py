"""Functions of one tensor, element by element."""

import math
from typing import Any

from lanista.errors import Unsupported
from lanista.fusion.compiled import functions
from lanista.fusion.compiled.buffers import Buffer
from lanista.fusion.compiled.kernel import Kernel
from lanista.fusion.compiled.lowering import Lowering, lowers
from lanista.fusion.compiled.ops.elementwise import Gate, Unary, affine, expanded, plus, times
from lanista.fusion.compiled.spans import Vectors
from lanista.fusion.compiled.vectors import Vector, at_least, at_most, magnitude, splat, sqrt, where
from lanista.graph.graph import Value

Pair = tuple[Vector, Vector]
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


@Gate
def hardtanh(x: Vector, low: Vector, high: Vector) -> Pair:
    return at_most(at_least(x, low), high), where((x <= low) | (x >= high), 0.0, 1.0)


@Gate
def clamp(x: Vector, low: Vector, high: Vector) -> Pair:
    return at_most(at_least(x, low), high), where((x >= low) & (x <= high), 1.0, 0.0)


@Unary
def leaky_relu(x: Vector, leak: Vector, _: Vector) -> Pair:
    slope = where(x > 0.0, 1.0, leak)
    return x * slope, slope


@Unary
def elu(x: Vector, alpha: Vector, rate: Vector) -> Pair:
    curve = alpha * functions.expm1(x * rate)
    return where(x > 0.0, x, curve), where(x > 0.0, 1.0, (curve + alpha) * rate)


@Unary
def gelu(x: Vector, _: Vector, __: Vector) -> Pair:
    share, density = functions.normal(x)
    return x * share, share + x * density


@Unary
def swish(x: Vector, linear: Vector, cubic: Vector) -> Pair:
    """x * sigmoid(a x + b x^3), which is SiLU, and also GELU's approximation by tanh."""
    gate = functions.sigmoid(x * (linear + cubic * x * x))
    return x * gate, gate + x * gate * (1.0 - gate) * (linear + 3.0 * cubic * x * x)


@Unary
def mish(x: Vector, _: Vector, __: Vector) -> Pair:
    gate = functions.tanh(functions.softplus(x))
    return x * gate, gate + x * (1.0 - gate * gate) * functions.sigmoid(x)


@Unary
def hardswish(x: Vector, _: Vector, __: Vector) -> Pair:
    slope = where(x <= -3.0, 0.0, where(x < 3.0, x * (1 / 3) + 0.5, 1.0))
    return x * at_most(at_least(x + 3.0, 0.0), 6.0) * (1 / 6), slope


@Unary
def sigmoid(x: Vector, _: Vector, __: Vector) -> Pair:
    y = functions.sigmoid(x)
    return y, y * (1.0 - y)


@Unary
def tanh(x: Vector, _: Vector, __: Vector) -> Pair:
    y = functions.tanh(x)
    return y, 1.0 - y * y


@Unary
def softplus(x: Vector, beta: Vector, threshold: Vector) -> Pair:
    is_linear = x * beta > threshold
    curve = functions.softplus(x * beta) / beta
    return where(is_linear, x, curve), where(is_linear, 1.0, functions.sigmoid(x * beta))


@Unary
def softsign(x: Vector, _: Vector, __: Vector) -> Pair:
    shrink = 1.0 / (1.0 + magnitude(x))
    return x * shrink, shrink * shrink


@Unary
def exp(x: Vector, _: Vector, __: Vector) -> Pair:
    y = functions.exp(x)
    return y, y


@Unary
def log(x: Vector, _: Vector, __: Vector) -> Pair:
    return functions.log(x), 1.0 / x


@Unary
def log1p(x: Vector, _: Vector, __: Vector) -> Pair:
    return functions.log1p(x), 1.0 / (1.0 + x)


@Unary
def sin(x: Vector, _: Vector, __: Vector) -> Pair:
    return functions.sin_and_cos(x)


@Unary
def cos(x: Vector, _: Vector, __: Vector) -> Pair:
    sine, cosine = functions.sin_and_cos(x)
    return cosine, 0.0 - sine


@Unary
def root(x: Vector, _: Vector, __: Vector) -> Pair:
    y = sqrt(x)
    return y, 0.5 / y


@Unary
def reciprocal(x: Vector, _: Vector, __: Vector) -> Pair:
    y = 1.0 / x
    return y, 0.0 - y * y


@Unary
def absolute(x: Vector, _: Vector, __: Vector) -> Pair:
    return magnitude(x), where(x > 0.0, 1.0, where(x < 0.0, -1.0, 0.0))


@Gate
def sign(x: Vector, _: Vector, __: Vector) -> Pair:
    return where(x > 0.0, 1.0, where(x < 0.0, -1.0, 0.0)), splat(0.0)


@Unary
def erf(x: Vector, _: Vector, __: Vector) -> Pair:
    share, density = functions.normal(x * math.sqrt(2))
    return share * 2.0 - 1.0, density * math.sqrt(8)


@Unary
def square(x: Vector, _: Vector, __: Vector) -> Pair:
    return x * x, x + x


@Unary
def positive_power(x: Vector, exponent: Vector, slope_at_zero: Vector) -> Pair:
    y = functions.exp(exponent * functions.log(x))
    return y, where(x == 0.0, slope_at_zero, exponent * y / x)


def _without_settings(name: str, formula: Unary, a: float = 0.0, b: float = 0.0) -> None:
    def rule(program: Lowering, input: Value, inplace: bool = False) -> Buffer:
        return formula(program, program.in_lanes(input), a, b)

    lowers(name, elementwise=True)(rule)


_WITHOUT_SETTINGS: dict[str, tuple[Any, ...]] = {
    "abs": (absolute,),
    "cos": (cos,),
    "erf": (erf,),
    "exp": (exp,),
    "hardswish": (hardswish,),
    "log": (log,),
    "log1p": (log1p,),
    "mish": (mish,),
    "reciprocal": (reciprocal,),
    "relu6": (hardtanh, 0.0, 6.0),
    "sigmoid": (sigmoid,),
    "sign": (sign,),
    "silu": (swish, 1.0),
    "sin": (sin,),
    "softsign": (softsign,),
    "sqrt": (root,),
    "square": (square,),
    "tanh": (tanh,),
}
for _name, _formula in _WITHOUT_SETTINGS.items():
    _without_settings(_name, *_formula)


@Kernel
def _rectify(x: Vectors, y: Vectors) -> None:
    for index in range(len(y)):
        y[index] = at_least(x[index], splat(0.0))


@Kernel
def _pass_where_positive(dy: Vectors, y: Vectors, dx: Vectors) -> None:
    for index in range(len(dx)):
        dx[index] = where(y[index] <= 0.0, 0.0, dy[index])


@lowers("relu", elementwise=True)
def _relu(program: Lowering, input: Value, inplace: bool = False) -> Buffer:
    """Its result tells its slope, so none is stored. The branches of a cell often each begin with the same one."""
    x = program.in_lanes(input)
    y = program.result(x.rows, x.samples, x)
    if (earlier := program.rectified.setdefault((x, y.needs_gradient), y)) is y:
        program.emit(_rectify, x.data, y.data)
        program.on_backward(y)(lambda dy: program.emit_gradients(_pass_where_positive, dy, y.data, x, over=y))
    return earlier


@lowers("neg", elementwise=True)
def _neg(program: Lowering, input: Value) -> Buffer:
    return affine(program, program.in_lanes(input), -1.0)


@lowers("gelu", elementwise=True)
def _gelu(program: Lowering, input: Value, approximate: str = "none") -> Buffer:
    rate = 2 * math.sqrt(2 / math.pi)
    x = program.in_lanes(input)
    return gelu(program, x) if approximate == "none" else swish(program, x, rate, rate * 0.044715)


@lowers("leaky_relu", elementwise=True)
def _leaky_relu(program: Lowering, input: Value, negative_slope: float = 0.01, inplace: bool = False) -> Buffer:
    return leaky_relu(program, program.in_lanes(input), negative_slope)


@lowers("prelu")
def _prelu(program: Lowering, input: Value, weight: Value) -> Buffer:
    x = program.in_lanes(input)
    by_channel = Value((*weight.shape, *[1] * (len(input.shape) - 2)), weight.dtype, weight.requires_grad)
    program.values[by_channel] = program.find(weight)
    leak = expanded(program, by_channel, input.shape, x.samples)
    return plus(program, hardtanh(program, x, 0.0, math.inf), times(program, clamp(program, x, -math.inf, 0.0), leak))


@lowers("elu", elementwise=True)
def _elu(program: Lowering, input: Value, alpha: float = 1.0, inplace: bool = False) -> Buffer:
    return elu(program, program.in_lanes(input), alpha, 1.0)


@lowers("celu", elementwise=True)
def _celu(program: Lowering, input: Value, alpha: float = 1.0, inplace: bool = False) -> Buffer:
    return elu(program, program.in_lanes(input), alpha, 1 / alpha)


@lowers("selu", elementwise=True)
def _selu(program: Lowering, input: Value, inplace: bool = False) -> Buffer:
    return affine(program, _elu(program, input, _SELU_ALPHA), _SELU_SCALE)


@lowers("softplus", elementwise=True)
def _softplus(program: Lowering, input: Value, beta: float = 1.0, threshold: float = 20.0) -> Buffer:
    return softplus(program, program.in_lanes(input), beta, threshold)


@lowers("log_sigmoid", elementwise=True)
def _log_sigmoid(program: Lowering, input: Value) -> Buffer:
    return softplus(program, program.in_lanes(input), -1.0, math.inf)


@lowers("hardtanh", elementwise=True)
def _hardtanh(
    program: Lowering, input: Value, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Buffer:
    return hardtanh(program, program.in_lanes(input), min_val, max_val)


@lowers("hardsigmoid", elementwise=True)
def _hardsigmoid(program: Lowering, input: Value, inplace: bool = False) -> Buffer:
    return affine(program, hardtanh(program, program.in_lanes(input), -3.0, 3.0), 1 / 6, 0.5)


@lowers("clamp", "clip", "clamp_min", elementwise=True)
def _clamp(program: Lowering, input: Value, min: Any = None, max: Any = None) -> Buffer:
    if isinstance(min, Value) or isinstance(max, Value):
        raise Unsupported("clamp has no kernel for limits that are tensors")
    low, high = -math.inf if min is None else min, math.inf if max is None else max
    return clamp(program, program.in_lanes(input), low, high)


@lowers("clamp_max", elementwise=True)
def _clamp_max(program: Lowering, input: Value, max: Any) -> Buffer:
    return _clamp(program, input, None, max)


@lowers("rsqrt", elementwise=True)
def _rsqrt(program: Lowering, input: Value) -> Buffer:
    return reciprocal(program, root(program, program.in_lanes(input)))


@lowers("pow", elementwise=True)
def _pow(program: Lowering, input: Any, exponent: Any) -> Buffer:
    if not isinstance(input, Value) or isinstance(exponent, Value) or not program.output.dtype.is_floating_point:
        raise Unsupported("pow has a kernel only for a float tensor raised to a number")
    x = program.in_lanes(input)
    if exponent != int(exponent):
        return positive_power(program, x, exponent, 0.0 if exponent > 1 else math.copysign(math.inf, exponent))
    if not 0 < abs(exponent) <= 16:
        raise Unsupported(f"pow has no kernel for the exponent {exponent}")
    y = x
    for _ in range(abs(int(exponent)) - 1):
        y = times(program, y, x)
    return y if exponent > 0 else reciprocal(program, y)
