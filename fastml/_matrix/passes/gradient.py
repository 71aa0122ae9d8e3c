"""The loss of a linear model and its gradient, summed over dense blocks of rows."""

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from fastml._kernels import scheduling
from fastml._kernels.linear import matvec
from fastml._kernels.optimize import gradient_sums
from fastml._kernels.parallel import Schedule
from fastml._kernels.strided_blocks import describe_blocks
from fastml.objectives import ResidualLoss

if TYPE_CHECKING:
    from fastml._matrix.base import DesignMatrix

type GradientFunction = Callable[[np.ndarray, float], np.ndarray]


def estimate_costs(column_count: int, is_row_major: bool) -> tuple[float, float]:
    """Return the nanoseconds per row and per task. Each contiguous column starts with a miss."""
    return 0.3 * (column_count + 4), column_count * (4 if is_row_major else 100)


def make_gradient_function(
    Xy: "DesignMatrix", weights: np.ndarray | None, loss: ResidualLoss, origin: np.ndarray | None
) -> GradientFunction:
    """Implement `DesignMatrix.make_gradient_function`."""
    n, d = Xy.row_count, Xy.column_count - 1
    model = np.zeros((2, d + 1))
    model[1, d] = -1
    if origin is not None:
        model[0] = origin
    block_row_count = matvec.get_gradient_row_count(d, Xy.is_row_major)
    row_ns, setup_ns = estimate_costs(d, Xy.is_row_major)
    model_coef, loss_options = model[1, :d], (loss.kernel_code, loss.epsilon)
    parts = Xy.parts if weights is None else [*Xy.parts, weights[:, None]]
    arrays = [part for part in parts if isinstance(part, np.ndarray)]
    # Describing the blocks costs more than a short pass, so arrays are described only once.
    is_stored = len(arrays) == len(parts)
    all_blocks = describe_blocks(arrays, matvec.matvec_reader) if is_stored else None

    def compute_gradient(coef: np.ndarray, intercept: float) -> np.ndarray:
        model_coef[:] = coef
        options = weights is not None, model, float(intercept), *loss_options

        def run_task(
            schedule: Schedule,
            start: int,
            stop: int,
            blocks: np.ndarray | None = all_blocks,
        ) -> np.ndarray:
            out = np.empty(d + 2)
            gradient_sums.compute_gradient(
                schedule, start, stop, blocks, options, block_row_count, out
            )
            return out

        if all_blocks is not None:
            return scheduling.run_sum(run_task, n, row_ns, setup_ns)
        return Xy.map_blocks(
            lambda blocks, start, stop: run_task(scheduling.SERIAL_SCHEDULE, start, stop, blocks),
            row_ns,
            operator.iadd,
            weights=weights,
            reader=matvec.matvec_reader,
        )

    return compute_gradient
