"""A Newton basis for polynomials in several variables, and its relation to ordinary powers."""

import math
from collections.abc import Callable, Sequence
from decimal import Decimal
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from fastml._kernels import packing
from fastml._kernels.cpu import LINE_BYTES
from fastml._kernels.linear.expansion import expand_terms
from fastml._kernels.strided_blocks import describe_blocks
from fastml._linalg.rounding import EPS
from fastml._matrix import (
    FLOAT64,
    ComputedColumns,
    DenseMatrix,
    DesignMatrix,
    Selection,
    make_dtype_with_epsilon,
)

# All terms share one epsilon, so a coarse column must not hide the signal of the others.
_MAX_AMPLIFIED_EPSILON = 1e-4
_MAX_ENTRY_COUNT = 10**7  # of the matrix that converts to monomials
_BLOCK_ROW_COUNT = 256


def count_terms(n_features: int, degree: int) -> int:
    """Return the number of monomials of degree 1 to `degree`. Raise ValueError if too many."""
    # The first condition avoids computing a huge binomial coefficient.
    if (
        min(n_features, degree) > 64
        or math.comb(2 * n_features + degree, degree) > _MAX_ENTRY_COUNT
    ):
        raise ValueError(
            f"A polynomial of degree {degree:,} in {n_features:,} features has too many terms; "
            "lower the degree or use fewer features."
        )
    return math.comb(n_features + degree, degree) - 1


def list_monomials(n_features: int, degree: int) -> list[tuple[int, ...]]:
    """Return the columns that each monomial multiplies, in the order of `PolynomialFeatures`."""
    columns = range(n_features)
    return [m for k in range(1, degree + 1) for m in combinations_with_replacement(columns, k)]


class NewtonBasis(NamedTuple):
    """Products of linear factors. Term t is ``(x[column] - node) * scale`` times term `parent`.

    Each term has a small relative error at any offset of the data, and is exactly zero on the
    rows that contain one of its nodes.
    """

    links: np.ndarray  # (p, 2): the parent, or -1 for none, and the column
    factors: np.ndarray  # (p, 2): the node and the scale

    @staticmethod
    def from_monomials(monomials: Sequence[tuple[int, ...]], factors: np.ndarray) -> "NewtonBasis":
        """Make a term for each monomial, with ``factors[j, k]`` for column j's factor k."""
        indices = {monomial: t for t, monomial in enumerate(monomials)}
        table = [(indices.get(m[:-1], -1), m[-1], m.count(m[-1]) - 1) for m in monomials]
        rows = np.array(table, np.int64).reshape(-1, 3)
        return NewtonBasis(rows[:, :2].copy(), factors[rows[:, 1], rows[:, 2]])

    def truncate(self, term_count: int) -> "NewtonBasis":
        return NewtonBasis(self.links[:term_count], self.factors[:term_count])

    def make_monomial_basis(self) -> "NewtonBasis":
        """Return the monomials with the same exponents as these terms."""
        return NewtonBasis(self.links, np.tile([0.0, 1.0], (len(self.links), 1)))

    def estimate_cancellation(self) -> float:
        """Estimate the maximum ratio of a term's leading monomial to the term itself."""
        (parents, columns), (nodes, scales) = self.links.T, self.factors.T
        is_linear = parents < 0
        ratios = (np.abs(nodes[is_linear]) + 1 / scales[is_linear])[columns] * scales
        growth, ancestors = ratios.copy(), parents
        while (has_ancestor := ancestors >= 0).any():
            growth[has_ancestor] *= ratios[ancestors[has_ancestor]]
            ancestors = np.where(has_ancestor, parents[ancestors], -1)
        return growth.max(initial=1.0)

    def estimate_epsilon(self, eps: np.ndarray) -> float:
        """Return the relative rounding error of the terms, given the `eps` of each column of X.

        A relation among columns holds only to their rounding, which subtracting a node amplifies.
        """
        if len(eps) == 1:  # powers of one column are exact
            return EPS
        linear_factors, column_eps = self.factors[: len(eps)].tolist(), eps.tolist()
        errors = (
            min(error * abs(node * scale), _MAX_AMPLIFIED_EPSILON)
            for error, (node, scale) in zip(column_eps, linear_factors, strict=False)
            if error >= EPS  # integers are exact
        )
        return max(EPS, *column_eps, *errors)

    def expand(self, X: DesignMatrix, *, is_batch: bool = False) -> DesignMatrix:
        """Return the lazily evaluated terms of X, or one column of zeros if there are no terms.

        The range of a batch can be far smaller than that of all rows, so with `is_batch` the terms
        have the rounding error of the monomials.
        """
        links, factors = np.array(self.links, np.int64), np.array(self.factors, FLOAT64)
        if not len(links):
            links, factors = np.array([[-1, 0]], np.int64), np.zeros((1, 2))
        term_count, zeros = len(links), np.zeros(X.column_count)
        basis = self.make_monomial_basis() if is_batch else self
        dtype = make_dtype_with_epsilon(basis.estimate_epsilon(X.eps))

        def compute_block(selection: Selection) -> np.ndarray:
            blocks = [part[selection] for part in X.parts]
            row_count, descriptors = (
                len(blocks[0]),
                describe_blocks(blocks, packing.PACKERS[FLOAT64]),
            )
            workspace = packing.allocate_panel(len(zeros), _BLOCK_ROW_COUNT, FLOAT64)
            out = packing.allocate_panel(term_count, row_count, FLOAT64)
            if not expand_terms(
                descriptors, row_count, zeros, links, factors, workspace, _BLOCK_ROW_COUNT, out
            ):
                X.require_finite()
            panel = out.ravel()[-out.ctypes.data % LINE_BYTES // 8 :][: term_count * out.shape[1]]
            return panel.reshape(term_count, -1)[:, :row_count].T.view(dtype)

        part = ComputedColumns(
            compute_block, (X.row_count, term_count), dtype, row_ns=0.3 * term_count + len(zeros)
        )
        return DenseMatrix([part], "the polynomial terms of X")

    def list_monomial_coef[Number: (float, Decimal)](
        self, number_type: Callable[[float], Number]
    ) -> list[dict[int, Number]]:
        """Return each term's coefficients by monomial index; the constant is 0.

        The terms must correspond to `list_monomials`, in that order.
        """
        links, zero = self.links.tolist(), number_type(0)
        product_indices = {(parent + 1, column): t for t, (parent, column) in enumerate(links, 1)}
        expanded = [{0: number_type(1)}]
        for (parent, column), factor in zip(links, self.factors.tolist(), strict=True):
            node, scale = map(number_type, factor)
            term = {product_indices[m, column]: c * scale for m, c in expanded[parent + 1].items()}
            if node:
                for m, c in expanded[parent + 1].items():
                    term[m] = term.get(m, zero) - c * (scale * node)
            expanded.append(term)
        return expanded[1:]

    def make_conversion_matrix(self) -> np.ndarray:
        """Return the (1 + p, p) matrix that maps coefficients of terms to those of monomials."""
        values, indices = self._list_entries()
        matrix = np.zeros((len(self.links) + 1, len(self.links)))
        matrix[indices] = values
        return matrix

    def convert_coef(self, coef: np.ndarray) -> np.ndarray:
        """Return the (1 + p, t) monomial coefficients for the (p, t) `coef` of these terms."""
        values, (monomials, terms) = self._list_entries()
        result = np.empty((len(self.links) + 1, coef.shape[1]))
        for k, column in enumerate(coef.T):
            result[:, k] = np.bincount(monomials, values * column[terms], len(result))
        return result

    def _list_entries(self) -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray]]:
        """Return the values of `list_monomial_coef`, and their monomial and term indices."""
        expanded = self.list_monomial_coef(float)
        values = np.array([c for term in expanded for c in term.values()])
        monomials = np.array([m for term in expanded for m in term], np.intp)
        return values, (monomials, np.arange(len(expanded)).repeat(list(map(len, expanded))))
