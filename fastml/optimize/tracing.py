"""Record the operations that a NumPy model applies to its parameters.

Only the parameters are symbolic. NumPy evaluates any expression of the data alone once, and the
trace stores the result as a column. A symbol supports only elementwise operations: branching,
indexing or reducing raises an exception, which ends the trace.

A symbol that outlives the call, in the model's cache for example, evaluates to its value at the
initial parameters.
"""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from fastml._kernels.cpu import TILE_SIDE
from fastml._kernels.optimize import tape as op

type Step = tuple[int, int, int]  # an opcode and the indices of its operand steps
type Operand = Symbol | ArrayLike
_MAX_STEP_COUNT = 2000


class Trace:
    """The steps of a model, and the constants and data columns that they read."""

    __slots__ = ("_column_steps", "columns", "constants", "params", "row_count", "steps")

    def __init__(self, row_count: int) -> None:
        self.row_count = row_count
        self.params: np.ndarray | None = None  # set once the model has returned
        self.steps: list[Step] = []
        self.constants: list[float] = []
        self.columns: list[np.ndarray] = []
        self._column_steps: dict[int, tuple[int, Operand]] = {}  # by id(), kept alive

    def add_step(self, operation: int, a: int, b: int) -> "Symbol":
        symbol = Symbol()
        symbol.trace, symbol.index = self, len(self.steps)
        if symbol.index > _MAX_STEP_COUNT:
            raise TypeError(f"A model of more than {_MAX_STEP_COUNT} operations cannot be traced.")
        self.steps.append((operation, a, b))
        return symbol

    def add_operand(self, value: Operand) -> int:
        """Return the index of the step for `value`: a symbol, a scalar or a (row_count,) array."""
        if type(value) is Symbol and value.trace is self:
            return value.index
        if isinstance(value, float | int):
            self.constants.append(value)
            return self.add_step(op.CONSTANT, len(self.constants) - 1, 0).index
        if id(value) not in self._column_steps:
            array = np.asarray(value).astype(np.float64, "C", "same_kind", copy=False)
            if array.size == 1:
                return self.add_operand(array.item())
            if array.shape not in ((self.row_count,), (self.row_count, 1)):
                raise TypeError(f"Cannot trace shape {array.shape}; expected ({self.row_count},).")
            self.columns.append(array)
            self._column_steps[id(value)] = (
                self.add_step(op.COLUMN, len(self.columns) - 1, 0).index,
                value,
            )
        return self._column_steps[id(value)][0]

    def compute_step(self, index: int) -> np.ndarray | np.float64:
        """Return the value of step `index` at `params`: a scalar, or an array with one per row."""
        if self.params is None:
            _raise_untraceable()
        code, is_column = [], list[bool]()
        for target, (operation, a, b) in enumerate(self.steps[: index + 1], TILE_SIDE):
            if operation > op.COLUMN:
                code.append((operation, target, TILE_SIDE + a, TILE_SIDE + b))
                is_column.append(is_column[a] or is_column[b])
            else:
                code.append((operation, target, a, b))
                is_column.append(operation == op.COLUMN)
        code.append((op.COPY, 0, TILE_SIDE + index, 0))
        out = np.empty((1, self.row_count if is_column[-1] else 1))
        program = np.array(code, np.int64), 0, np.array([*self.constants, 0.0])
        op.run_tape(*program, self.get_addresses(), self.params, 0, out.size, True, out)
        return out[0] if is_column[-1] else out[0, 0]

    def get_addresses(self) -> np.ndarray:
        return np.array([column.ctypes.data for column in self.columns] or [0], np.int64)


def _make_unary(operation: int) -> Callable[..., Any]:
    return lambda a: a.trace.add_step(operation, a.index, a.index)


def _make_binary(operation: int) -> Callable[..., Any]:
    def apply(a: Any, b: Any) -> "Symbol":
        trace = a.trace if type(a) is Symbol else b.trace
        return trace.add_step(operation, trace.add_operand(a), trace.add_operand(b))

    return apply


def _swap_operands(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, b: function(b, a)


_add, _subtract, _multiply = (
    _make_binary(op.ADD),
    _make_binary(op.SUBTRACT),
    _make_binary(op.MULTIPLY),
)
_divide, _less, apply_mask = _make_binary(op.DIVIDE), _make_binary(op.LESS), _make_binary(op.MASK)
_exp, _log, _sqrt = _make_unary(op.EXP), _make_unary(op.LOG), _make_unary(op.SQRT)


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(exponent, float | int | np.number):
        if exponent < 0:
            return 1.0 / _power(base, -exponent)
        if exponent == 0.5:
            return _sqrt(base)
        if exponent == 1:
            return base
        if exponent > 0 and exponent == int(exponent):
            half = _power(base, int(exponent) // 2)
            return half * half * base if int(exponent) % 2 else half * half
    elif type(exponent) is not Symbol:
        exponent = np.asarray(exponent, float)
        if (np.rint(exponent) == exponent).all():  # the power of a negative base is then real
            sign = 1.0 - _less(base, 0.0) * (4 * (exponent / 2 - np.floor(exponent / 2)))
            return sign * _exp(apply_mask(exponent, _log(abs(base))))
    return _exp(apply_mask(exponent, np.log(base)))


def _where(condition: Any, a: Any, b: Any) -> Any:
    if type(condition) is Symbol:
        selector = _less(0.0, abs(condition))
    else:
        trace = a.trace if type(a) is Symbol else b.trace
        index = trace.add_operand(np.asarray(condition, bool))
        selector = trace.add_step(op.COPY, index, index)
    return apply_mask(selector, a) + apply_mask(1.0 - selector, b)


def _clip(a: Any, low: Any, high: Any) -> Any:
    clipped = a if low is None else np.maximum(a, low)
    return clipped if high is None else np.minimum(clipped, high)


def _raise_untraceable(*_: object, **__: object) -> NoReturn:
    raise TypeError("Only elementwise operations on a parameter can be traced.")


def _call_on_values(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` to evaluate its symbolic arguments, which raises TypeError while tracing."""

    def get_value(argument: Any) -> Any:
        if type(argument) in (list, tuple):
            return type(argument)(map(get_value, argument))
        return argument.trace.compute_step(argument.index) if type(argument) is Symbol else argument

    def call(*args: object, **options: object) -> Any:
        return function(*get_value(args), **{key: get_value(v) for key, v in options.items()})

    return call


_UFUNCS: dict[str, Callable[..., Any]] = {
    "add": _add,
    "subtract": _subtract,
    "multiply": _multiply,
    "divide": _divide,
    "power": _power,
    "float_power": _power,
    "negative": lambda a: 0.0 - a,
    "positive": lambda a: a,
    "absolute": lambda a: a * (1.0 - 2.0 * _less(a, 0.0)),
    "fabs": abs,
    "sign": lambda a: _less(0.0, a) - _less(a, 0.0),
    "square": lambda a: a * a,
    "reciprocal": lambda a: 1.0 / a,
    "sqrt": _sqrt,
    "hypot": lambda a, b: _sqrt(a * a + b * b),
    "exp": _exp,
    "exp2": lambda a: _exp(a * math.log(2)),
    "expm1": _make_unary(op.EXPM1),
    "log": _log,
    "log2": lambda a: _log(a) / math.log(2),
    "log10": lambda a: _log(a) / math.log(10),
    "log1p": _make_unary(op.LOG1P),
    "sin": _make_unary(op.SIN),
    "cos": _make_unary(op.COS),
    "tan": lambda a: np.sin(a) / np.cos(a),
    "arctan": _make_unary(op.ARCTAN),
    "sinh": lambda a: 0.5 * (np.expm1(a) - np.expm1(-a)),
    "cosh": lambda a: 0.5 * (_exp(a) + _exp(-a)),
    "tanh": _make_unary(op.TANH),
    "deg2rad": lambda a: a * (math.pi / 180),
    "radians": np.deg2rad,
    "erf": _make_unary(op.ERF),
    "erfc": _make_unary(op.ERFC),
    "expit": lambda a: 1.0 / (1.0 + _exp(-a)),
    "less": _less,
    "greater": _swap_operands(_less),
    "less_equal": lambda a, b: 1.0 - _less(b, a),
    "greater_equal": lambda a, b: 1.0 - _less(a, b),
    "maximum": lambda a, b: _where(_less(a, b), b, a),
    "minimum": lambda a, b: _where(_less(b, a), b, a),
}


class Symbol:
    """A value that depends on the parameters."""

    __slots__ = ("index", "trace")
    __pandas_priority__ = 10_000  # makes a Series defer to our reflected operators
    index: int
    trace: Trace

    __add__, __radd__ = _add, _swap_operands(_add)
    __sub__, __rsub__ = _subtract, _swap_operands(_subtract)
    __mul__, __rmul__ = _multiply, _swap_operands(_multiply)
    __truediv__, __rtruediv__ = _divide, _swap_operands(_divide)
    __pow__, __rpow__ = _power, _swap_operands(_power)
    __neg__, __pos__, __abs__ = _UFUNCS["negative"], _UFUNCS["positive"], _UFUNCS["absolute"]
    __lt__, __gt__ = _less, _UFUNCS["greater"]
    __le__, __ge__ = _UFUNCS["less_equal"], _UFUNCS["greater_equal"]
    __and__, __rand__ = __mul__, __rmul__  # applied only to Booleans, stored as 0 or 1
    __or__ = __ror__ = _UFUNCS["maximum"]
    __bool__, __float__ = _call_on_values(bool), _call_on_values(float)
    __eq__, __ne__ = _call_on_values(operator.eq), _call_on_values(operator.ne)
    __array__ = _call_on_values(np.asarray)

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: Operand, **options: Any
    ) -> object:
        if self.trace.params is not None or ufunc.__name__ not in _UFUNCS:
            return _call_on_values(getattr(ufunc, method))(*inputs, **options)
        # ``total += term`` names `total` as the output, and then rebinds it to our result.
        in_place = options and len(options) == 1 and options.get("out", [None])[0] is inputs[0]
        if method != "__call__" or (options and not (in_place and len(inputs) == 2)):
            _raise_untraceable()
        return _UFUNCS[ufunc.__name__](*inputs)

    def __array_function__(
        self,
        function: Callable[..., object],
        _types: Iterable[type],
        args: tuple[Operand, ...],
        options: dict[str, Operand],
    ) -> object:
        if self.trace.params is not None:
            return _call_on_values(function)(*args, **options)
        return {np.where: _where, np.clip: _clip}.get(function, _raise_untraceable)(
            *args, **options
        )
