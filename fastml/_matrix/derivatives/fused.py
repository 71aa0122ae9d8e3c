"""`LossDerivatives` in one read of arrays: the predictor, the loss, the gradient and the Gram."""

import operator
from collections.abc import Callable
from functools import cached_property
from typing import cast

import numpy as np

from fastml import _threading
from fastml._kernels import packing, scheduling
from fastml._kernels.linear import matvec, products
from fastml._kernels.optimize import deviances
from fastml._kernels.optimize.deviance_sums import compute_derivatives
from fastml._kernels.parallel import Schedule
from fastml._kernels.strided_blocks import describe_blocks
from fastml._matrix.base import DesignMatrix
from fastml._matrix.parts import FLOAT64, make_readonly
from fastml._matrix.passes.moments import require_scatter_memory
from fastml._matrix.statistics import MAX_CANCELLATION, MIN_MEAN_SQUARE, ClassMoments

from .base import LOSS_NS, LossDerivatives, LossSums

_NO_GRAM = np.empty((0, 0), np.int64), np.empty((0, 0)), 0


def list_arrays(X: DesignMatrix) -> list[np.ndarray]:
    """Return the parts of X, which must all be arrays."""
    return cast(list[np.ndarray], list(X.parts))


def add_pairs(a: tuple[np.ndarray, ...], b: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
    return tuple(map(operator.iadd, a, b))


class GramPass:
    """The setup of repeated `add_products` passes over X, with `weights` that a kernel writes."""

    def __init__(self, X: DesignMatrix, weights: np.ndarray, origin: np.ndarray) -> None:
        (self._n, d), self._origin = X.shape, origin[None]
        require_scatter_memory(d)
        self.weights = weights
        self.blocks = describe_blocks([*list_arrays(X), weights[:, None]], packing.PACKERS[FLOAT64])
        self._origins = packing.stack_origins(self._origin, FLOAT64, by_class=False)
        self._panel_row_count = products.get_block_row_count(d, self._n, FLOAT64)
        self.total_count = len(products.allocate_totals(d, 0))
        self.kernel_arguments = self.blocks, self._origins, self._panel_row_count
        self.row_ns, self.setup_ns = d * (1 + 0.024 * d) + LOSS_NS, 10 * d * d

    def compute_task_size(self, term_count: int) -> int:
        row_ns, setup_ns = term_count * self.row_ns, term_count * self.setup_ns
        return _threading.compute_task_size(self._n, row_ns, multiple=32, setup_ns=setup_ns)

    def allocate_arguments(self, term_count: int) -> tuple[np.ndarray, np.ndarray, int, np.ndarray]:
        """Return the last arguments of a task's kernel: origins, panel, its row count, totals."""
        column_count = self._origin.size + products.PADDING_COLUMNS
        panel = packing.allocate_panel(column_count, self._panel_row_count, FLOAT64)
        totals = np.zeros((term_count + 1, self.total_count))
        return self._origins, panel, self._panel_row_count, totals

    def unpack_moments(self, totals: np.ndarray, center: bool) -> ClassMoments | None:
        """Return None if `compute_moments` has to shift X again, or to raise an error."""
        d = self._origin.size
        scatter, offsets = np.empty((d, d)), np.zeros((1, d))
        products.unpack_products(totals, center, offsets, scatter)
        minimum = MIN_MEAN_SQUARE[FLOAT64] * self._n
        if products.check_products(totals, scatter, minimum, MAX_CANCELLATION) != products.VALID:
            return None
        counts = totals[d : d + 1].copy()
        return ClassMoments(scatter, counts, self._origin, offsets, 2.0**-52, int(totals[d + 1]))


class FusedDerivatives(LossDerivatives):
    """The derivatives of a loss that has a kernel."""

    _moments: ClassMoments | None = None

    @cached_property
    def _blocks(self) -> np.ndarray:
        return describe_blocks(list_arrays(self.X), matvec.matvec_reader)

    @cached_property
    def _block_row_count(self) -> int:
        return matvec.get_block_row_count(self.X.column_count, self.X.is_row_major)

    @cached_property
    def _gram_pass(self) -> GramPass:
        return GramPass(self.X, self.curvatures, self.origin)

    @cached_property
    def _quadratic_model(self) -> tuple[tuple, np.ndarray]:
        """The loss and rows whose gradient is a product with the Hessian, and a workspace."""
        rows = np.zeros(self.X.row_count), self.curvatures, None
        model = (deviances.NORMAL, 0.0, False), tuple(map(make_readonly, rows)), self.origin
        return model, np.empty(self.X.row_count)

    def evaluate_loss(self, parameters: np.ndarray, expects_hessian: bool = False) -> LossSums:
        model, d = (self._kernel_loss, self._row_data, self.origin, parameters[0]), len(self.origin)
        sums = self._sum_rows(compute_derivatives, model, d + 3, expects_hessian)
        return LossSums(sums.item(d + 1), sums[None, : d + 1], sums.item(d + 2))

    def multiply_hessian(self, direction: np.ndarray) -> np.ndarray:
        model, workspace = self._quadratic_model
        sum_count = len(self.origin) + 3
        sums = self._run_pass(compute_derivatives, (*model, direction[0]), sum_count, workspace)
        return sums[None, :-2]

    def _sum_rows(
        self, kernel: Callable[..., None], model: tuple, sum_count: int, expects_hessian: bool
    ) -> np.ndarray:
        """Do `_run_pass` at a new point, and keep the Hessian's moments if it is expected."""
        gram_pass = self._gram_pass if expects_hessian else None
        sums = self._run_pass(kernel, model, sum_count, self.curvatures, gram_pass)
        totals = sums[sum_count:]
        self._moments = gram_pass.unpack_moments(totals, self.center) if gram_pass else None
        return sums

    def _run_pass(
        self,
        kernel: Callable[..., None],
        model: tuple,
        sum_count: int,
        curvatures: np.ndarray,
        gram_pass: GramPass | None = None,
    ) -> np.ndarray:
        """Return the `sum_count` sums of `kernel`, followed by the totals of any `gram_pass`."""
        n, d = self.X.shape
        gram, total_count, costs = _NO_GRAM, 0, (0.5 * d + LOSS_NS, 2 * d)
        if gram_pass:
            gram, total_count = gram_pass.kernel_arguments, gram_pass.total_count
            costs = gram_pass.row_ns, gram_pass.setup_ns
        arguments = self._blocks, model, self._block_row_count, curvatures, gram

        def run_task(schedule: Schedule, start: int, stop: int) -> np.ndarray:
            out = np.empty(sum_count + total_count)
            kernel(schedule, start, stop, *arguments, out)
            return out

        return scheduling.run_sum(run_task, n, *costs)

    def compute_hessian_terms(self) -> list[ClassMoments]:
        return [self._moments] if self._moments else super().compute_hessian_terms()
