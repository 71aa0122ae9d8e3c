"""The pivoted QR of the map from terms to monomials, in decimal arithmetic."""

import decimal
from decimal import Decimal

import numpy as np

from .terms import NewtonBasis


def factor_powers(terms: NewtonBasis, digits: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return Q, R and the pivots, computed to `digits` digits and then rounded to float64."""
    term_count = len(terms.links)
    with decimal.localcontext(decimal.Context(prec=digits)):
        powers = np.full((term_count, term_count + 1), Decimal(0))
        for row, coefficients in zip(powers, terms.list_monomial_coef(Decimal), strict=True):
            row[list(coefficients)] = list(coefficients.values())
        columns, pivots = powers[:, 1:], np.arange(term_count)  # one column of the map in each row
        upper = np.zeros((term_count, term_count))
        for k in range(term_count):  # modified Gram-Schmidt
            pivot = k + int(np.abs(columns[k:]).max(axis=1).argmax())
            for array in columns, pivots, upper.T:
                array[[k, pivot]] = array[[pivot, k]]
            upper[k, k] = norm = (columns[k] @ columns[k]).sqrt()
            columns[k] /= norm
            upper[k, k + 1 :] = products = columns[k + 1 :] @ columns[k]
            columns[k + 1 :] -= np.outer(products, columns[k])
        return columns.T.astype(np.float64), upper, pivots
