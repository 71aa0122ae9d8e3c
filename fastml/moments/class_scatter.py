"""`scatter`: the scatter matrices within and between classes."""

from typing import NamedTuple

import numpy as np

from fastml._data import ArrayLike, MatrixLike, as_matrix, as_weights, encode_labels
from fastml._data.sources import as_source
from fastml._serialization import publish_class
from fastml._threading import SMALL_CHOLESKY, configure_blas_threads

from .factoring import reduce_labeled_batch


class Scatter(NamedTuple):
    """The result of `scatter`. ``within + between`` is the total scatter.

    Attributes
    ----------
    within, between : ndarray of shape (d, d)
    classes : ndarray of shape (k,)
        The distinct labels, sorted.
    means : ndarray of shape (k, d)
        NaN for a class whose rows all have weight zero.
    counts : ndarray of shape (k,)
        The total weight of each class.
    """

    within: np.ndarray
    between: np.ndarray
    classes: np.ndarray
    means: np.ndarray
    counts: np.ndarray


publish_class(Scatter)


def scatter(
    X: MatrixLike, labels: ArrayLike | None = None, *, sample_weight: ArrayLike | None = None
) -> Scatter:
    """The within-class and between-class scatter matrices.

    Parameters
    ----------
    X : array or table of shape (n, d)
    labels : array of shape (n,)
        Numbers or strings.
    sample_weight : array of shape (n,), optional
        The factor of each row in the sums and means.

    Examples
    --------
    >>> from fastml import scatter
    >>> result = scatter([[0], [2], [10], [12]], ["a", "a", "b", "b"])
    >>> result.within, result.between
    (array([[4.]]), array([[100.]]))
    """
    if source := as_source(X, labels, sample_weight):
        summary = source.reduce_batches(reduce_labeled_batch).summary
        classes, moments = summary.classes, summary.class_moments()[0]
    else:
        matrix = as_matrix(X, sparse=True)
        classes, codes = encode_labels(labels, matrix.row_count)
        weights = as_weights(sample_weight, matrix.row_count)
        moments = matrix.compute_moments(
            weights, codes, len(classes), allow_float32=True, allow_underflow=True
        )
    factor, means = moments.compute_between_factor()
    with configure_blas_threads(means.shape[1], SMALL_CHOLESKY):
        between = factor.T.dot(factor)
    return Scatter(moments.within, between, classes, means, moments.counts)
