"""Residuals r and Jacobian J of a model, from its trace or from finite differences."""

import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg.lapack import dtrtrs

from fastml import _threading
from fastml._data import require_memory
from fastml._kernels.optimize import tape
from fastml._kernels.optimize.differences import copy_with_norms, store_difference_quotient
from fastml._linalg.spectrum import EPS
from fastml._matrix import FLOAT64, ComputedColumns, DenseMatrix, DesignMatrix, Selection

from .derivatives import CONSTANTS, make_gradient_tape
from .tracing import Trace, apply_mask

type ModelFunction = Callable[..., ArrayLike]  # model(x, *params)

_MIN_TAPE_ROWS = 8192  # from which `run_tape` computes a Gram matrix faster than BLAS


def evaluate_model(
    model: ModelFunction,
    x: object,
    params: Iterable[float],
    row_count: int,
    y_shape: tuple[int, ...] = (),
) -> np.ndarray:
    """Return the (row_count,) model output in its own dtype. See `Curve` for `y_shape`."""
    values = np.asarray(model(x, *params))
    if values.dtype.kind not in "fiub":
        if values.dtype.kind == "c":
            raise TypeError(
                "The model returned complex values; fit their real and imaginary parts."
            )
        if values.dtype != object or any(value is None for value in values.flat):
            raise TypeError(f"The model must return numbers, got {values.flat[:1].tolist()}.")
        values = values.astype(FLOAT64)
    if y_shape and values.squeeze().ndim > 1 and values.squeeze().shape != y_shape:
        raise ValueError(f"The model returned shape {values.shape}, but ydata has shape {y_shape}.")
    if values.size == row_count:
        return values.ravel()
    if values.size == 1:
        return values.repeat(row_count)
    raise ValueError(f"The model returned shape {values.shape}, but there are {row_count} points.")


@dataclass
class Curve:
    """A model and its data. The residuals are ``model(x, *params) - y``, whitened.

    `whitener` multiplies each residual, or is the lower Cholesky factor of their covariance.
    `y_shape` is the squeezed shape of a matrix `y` before flattening; a matrix output must match.
    `relative_steps` holds each parameter's minimum finite-difference step, over its magnitude.
    """

    model: ModelFunction
    x: object
    y: np.ndarray
    whitener: np.ndarray | None = None
    jacobian: ModelFunction | None = None
    y_shape: tuple[int, ...] = ()
    relative_steps: list[float] | None = None

    def whiten(self, values: np.ndarray) -> np.ndarray:
        """Whiten a vector, or each row of a matrix."""
        if self.whitener is None:
            return values
        if self.whitener.ndim == 1:
            return values * self.whitener
        return dtrtrs(self.whitener, values.T, lower=True)[0].T

    def evaluate_model(self, params: Iterable[float]) -> np.ndarray:
        return evaluate_model(self.model, self.x, params, len(self.y), self.y_shape)

    def compute_residuals(self, params: np.ndarray) -> np.ndarray:
        return self.whiten(np.subtract(self.evaluate_model(params), self.y, dtype=FLOAT64))


def compute_sum_of_squares(vector: np.ndarray) -> float:
    """Return ``vector @ vector`` without starting BLAS threads, whose spinning slows our own."""
    return float(vector.dot(vector) if len(vector) < 8192 else np.einsum("i,i", vector, vector))


def _as_kernel_input(vector: np.ndarray) -> np.ndarray:
    """Return `vector` as a writable, aligned and contiguous float64 array."""
    return vector if vector.dtype is FLOAT64 and vector.flags.carray else vector.astype(FLOAT64)


class NonlinearProblem(Protocol):
    """The matrix [J, r] as a function of the parameters."""

    @property
    def is_precise(self) -> bool:
        """Whether J is computed with the most accurate available method."""

    @property
    def precision(self) -> float:
        """The relative error of J."""

    def compute_gram(self, params: np.ndarray) -> np.ndarray:
        """Return the Gram matrix of [J, r] at `params`. It may contain NaN or infinity."""

    def make_matrix(self, params: np.ndarray) -> DesignMatrix:
        """Return [J, r] at `params`."""

    def promote_precision(self) -> None:
        """Compute J with the most accurate available method from now on."""


add_ignoring_overflow = np.errstate(all="ignore")(operator.iadd)  # a trial step may overflow


class _Program:
    """The leading `arguments` of `run_tape`, for an output of `shape` (row_count, column_count)."""

    def __init__(
        self, arguments: tuple[np.ndarray, int, np.ndarray, np.ndarray], shape: tuple[int, int]
    ) -> None:
        self._arguments, (self._row_count, self._column_count) = arguments, shape
        self._row_ns = 0.1 * len(arguments[0]) + 0.05 * self._column_count**2
        self._task_size = _threading.compute_task_size(
            self._row_count, self._row_ns, multiple=tape.BLOCK_ROW_COUNT
        )

    def compute_gram(self, params: np.ndarray) -> np.ndarray:
        def compute_block_gram(start: int, stop: int) -> np.ndarray:
            out = np.empty((self._column_count, self._column_count))
            tape.run_tape(*self._arguments, params, start, stop, False, out)
            return out

        return _threading.run_tasks(
            compute_block_gram, self._row_count, self._task_size, add_ignoring_overflow
        )

    def make_matrix(self, params: np.ndarray) -> DesignMatrix:
        def compute_block(selection: Selection) -> np.ndarray:
            assert isinstance(selection, slice)
            out = np.empty((self._column_count, selection.stop - selection.start))
            tape.run_tape(*self._arguments, params, selection.start, selection.stop, True, out)
            return out.T

        return DenseMatrix(
            [
                ComputedColumns(
                    compute_block, (self._row_count, self._column_count), row_ns=self._row_ns
                )
            ]
        )


class TracedProblem(_Program):
    """Evaluates [J, r] from a trace, one block of rows at a time, without storing it."""

    precision, is_precise = 8 * EPS, True

    def __init__(self, curve: Curve, start: np.ndarray) -> None:
        """Trace the model. Any exception that it raises on symbolic parameters propagates."""
        self._trace = trace = Trace(len(curve.y))  # owns the columns behind the addresses
        parameter_count = len(start)
        params = [trace.add_step(tape.PARAMETER, j, 0) for j in range(parameter_count)]
        try:
            values = trace.add_operand(curve.model(curve.x, *params))
        finally:
            trace.params = start
        residuals = trace.add_step(tape.SUBTRACT, values, trace.add_operand(curve.y))
        if curve.whitener is not None:
            apply_mask(curve.whitener, residuals)
        code, invariant_count = make_gradient_tape(
            tuple(trace.steps), parameter_count, len(trace.constants)
        )
        super().__init__(
            (code, invariant_count, np.array(trace.constants + CONSTANTS), trace.get_addresses()),
            (trace.row_count, parameter_count + 1),
        )

    def promote_precision(self) -> None:
        pass


class StoredProblem:
    """Calls the model directly. J comes from `curve.jacobian`, or else from forward differences,
    which `promote_precision` replaces with central differences."""

    def __init__(
        self, curve: Curve, typical_y: np.ndarray, lower: np.ndarray, upper: np.ndarray
    ) -> None:
        byte_count = 16 * len(curve.y) * (len(lower) + 1)
        require_memory(
            byte_count, "the Jacobian of a model that cannot be traced", "use fewer points"
        )
        self._curve, self._lower, self._upper = curve, lower.tolist(), upper.tolist()
        self.is_precise, self._eps = curve.jacobian is not None, EPS
        self._max_magnitudes = [0.0] * len(lower)  # maximum magnitude so far
        self._effect_scales = [math.inf] * len(lower)  # y norm / derivative norm
        self._buffer = np.empty((len(lower) + 1, len(curve.y)))
        *self._columns, self._values = self._buffer
        self._buffer_params: np.ndarray | None = None
        _, self._y_norm = copy_with_norms(_as_kernel_input(typical_y), np.empty(len(typical_y)))

    @property
    def precision(self) -> float:
        return 8 * EPS if self._curve.jacobian else 10 * self._eps ** (2 / 3)

    def promote_precision(self) -> None:
        self.is_precise = True

    def compute_gram(self, params: np.ndarray) -> np.ndarray:
        matrix = self._fill_matrix(params)
        if len(self._values) < _MIN_TAPE_ROWS:
            return matrix.dot(matrix.T)
        indices = np.arange(len(matrix))
        code = np.array([(tape.COLUMN, j, j, 0) for j in indices], np.int64)
        addresses = matrix.ctypes.data + matrix.strides[0] * indices
        return _Program((code, 0, params, addresses), matrix.shape[::-1]).compute_gram(params)

    def make_matrix(self, params: np.ndarray) -> DesignMatrix:
        return DenseMatrix(
            [(self._buffer if self._buffer_params is params else self._fill_matrix(params)).T]
        )

    def _fill_matrix(self, params: np.ndarray) -> np.ndarray:
        curve, matrix, self._buffer_params = self._curve, self._buffer, params
        arguments, values = list(params), self._values
        output = curve.evaluate_model(arguments)
        self._eps = 2.0**-23 if output.dtype.char == "f" else EPS
        # A copy, since a model may reuse its buffer.
        norm, centered_norm = copy_with_norms(_as_kernel_input(output), values)
        del output
        if not norm < math.inf:
            matrix[:-1] = np.nan
        elif curve.jacobian:
            jacobian = np.asarray(curve.jacobian(curve.x, *params), FLOAT64)
            expected_shape = (len(values), len(params))
            if jacobian.shape != expected_shape and not (
                len(params) == 1 and jacobian.size == len(values)
            ):
                raise ValueError(f"jac must return shape {expected_shape}, got {jacobian.shape}.")
            matrix[:-1] = jacobian.T
        else:
            self._fill_jacobian(arguments, norm, max(centered_norm, self._y_norm, 1e-10 * norm))
        values -= curve.y
        if curve.whitener is not None:
            matrix[:] = curve.whiten(matrix)
        return matrix

    def _fill_jacobian(self, arguments: list[float], norm: float, centered_norm: float) -> None:
        """Fill J by finite differences.

        Each step is scaled by the parameter's effect on the model, because its magnitude is a poor
        scale near zero and at a large offset.
        """
        noise = self._eps * (norm / centered_norm if norm > centered_norm else 1.0)
        relative_step = min(noise ** (1 / 3 if self.is_precise else 1 / 2), 0.01)
        max_magnitudes, effect_scales = self._max_magnitudes, self._effect_scales
        relative_steps = self._curve.relative_steps
        for j, magnitude in enumerate(map(math.fabs, arguments)):
            max_magnitudes[j] = max(max_magnitudes[j], magnitude) or 1.0
            min_step = relative_steps[j] * (magnitude or 1.0) if relative_steps else 0.0
            for _ in range(8):
                scale = min(max_magnitudes[j], effect_scales[j])
                step = max(relative_step * scale, 4 * EPS * magnitude, min_step)
                column_norm = self._fill_jacobian_column(arguments.copy(), j, step)
                effect_scales[j] = (
                    centered_norm / column_norm
                    if centered_norm and 0 < column_norm < math.inf
                    else math.inf
                )
                if not column_norm < math.inf:  # the step left the model's domain, or overflowed
                    effect_scales[j], min_step = scale / 1000, min_step / 1000
                elif effect_scales[j] > 1e4 * scale and scale == max_magnitudes[j] < 1:
                    max_magnitudes[j] = min(
                        1e4 * scale, effect_scales[j] / 1e3, 1.0
                    )  # initial value near 0
                elif 1 / 30 < min(max_magnitudes[j], effect_scales[j]) / scale < 30:
                    break

    def _fill_jacobian_column(self, arguments: list[float], j: int, step: float) -> float:
        """Fill column `j` of J and return its norm, evaluating the model only within the bounds."""
        model, param, out = self._curve.evaluate_model, arguments[j], self._columns[j]
        upper_gap, lower_gap = self._upper[j] - param, param - self._lower[j]
        if self.is_precise and upper_gap >= step <= lower_gap:
            arguments[j] = high = param + step
            out[:] = model(arguments)
            arguments[j] = low = param - (high - param)
            return store_difference_quotient(
                out, _as_kernel_input(model(arguments)), float(high - low), out
            )
        if upper_gap < step:
            step = upper_gap if upper_gap >= lower_gap else -min(step, lower_gap)
        arguments[j] = perturbed = param + step
        column_norm = store_difference_quotient(
            _as_kernel_input(model(arguments)),
            self._values,
            float(perturbed - param) or math.inf,
            out,
        )
        if not self.is_precise:
            return column_norm
        arguments[j] = perturbed = param + step / 2  # Richardson's extrapolation
        out[:] = 2 * (model(arguments) - self._values) / (perturbed - param or math.inf) - out
        return math.sqrt(compute_sum_of_squares(out))
