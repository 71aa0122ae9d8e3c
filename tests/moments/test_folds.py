import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import model_selection as ms

from fastml._data import as_matrix
from fastml.estimators._splits import as_folds
from fastml.moments.splits import FoldMoments

N = 53
GROUPS = np.arange(N) % 7
SPLITTERS = [
    ms.KFold(2),
    ms.KFold(5),
    ms.KFold(4, shuffle=True, random_state=0),
    ms.RepeatedKFold(n_splits=3, n_repeats=2, random_state=0),
    ms.ShuffleSplit(3, random_state=0),
    ms.TimeSeriesSplit(3, gap=2),
    ms.GroupKFold(3),
    ms.LeaveOneOut(),
    ms.PredefinedSplit(np.arange(N) % 3 - 1),
    [(np.array([0, 0, 5, 7, 7, 9]), np.array([3, 1, 1]))],
]


@pytest.mark.filterwarnings("ignore:The groups parameter")
@pytest.mark.parametrize("cv", SPLITTERS, ids=lambda cv: type(cv).__name__)
def test_summaries_are_those_of_the_splitters_rows(cv):
    rng = np.random.default_rng(0)
    X, w = rng.normal(size=(N, 3)), rng.uniform(1, 2, N)
    X[0] *= 1e9  # subtracting its fold from the total would leave noise
    folds = as_folds(cv, X, None, N, GROUPS)
    fold_moments = FoldMoments.from_rows(as_matrix(X), w, folds)
    splits = ms.check_cv(cv).split(X, None, GROUPS)
    for expected, split, pair in zip(splits, folds, fold_moments.splits, strict=True):
        for indices, selection, subset in zip(expected, split, pair, strict=True):
            assert_array_equal(np.sort(np.arange(N)[selection]), np.sort(indices))
            centered = X[indices] - np.average(X[indices], axis=0, weights=w[indices])
            if len(indices) > 1:
                scatter, root = centered.T * w[indices] @ centered, subset.compute_factor().root()
                assert_allclose(subset.moments.scatter, scatter, rtol=1e-10)
                assert_allclose(root.T @ root, scatter, rtol=1e-10)
    assert fold_moments.total.moments.weight == pytest.approx(w.sum())


def test_canceled_rss_is_detected_and_recomputed():
    rng = np.random.default_rng(0)
    x = rng.normal(size=60)
    data = np.c_[x, 2 * x + 1e-9 * rng.normal(size=60)]
    X, folds = as_matrix(data), as_folds(3, data, None, 60)
    fold_moments, models = FoldMoments.from_rows(X, None, folds), np.array([[-1.0, -2], [1, 1]])
    residuals = data @ models
    expected = ((residuals[:20] - residuals[20:].mean(0)) ** 2).sum(0)
    train, test = fold_moments.splits[0]
    factored = test._replace(select_rows=None)
    for subset in test, factored:
        assert_allclose(subset.compute_rss(train.moments, -models[:1])[:, 0], expected, 1e-5)
    without_factor = factored._replace(compute_factor=lambda: pytest.fail("it did not cancel"))
    assert without_factor.compute_rss(train.moments, -models[:1, :1]) == pytest.approx(expected[0])


def test_bad_splits_and_values_are_named():
    X = np.ones((10, 2))
    for cv, cause in [(11, "n_splits=11"), ([([0], [10])], "below 10"), ([([0], [])], "no valid")]:
        with pytest.raises(ValueError, match=cause):
            as_folds(cv, X, None, 10)
    X[8, 1] = np.nan
    with pytest.raises(ValueError, match="column 1, row 8"):
        FoldMoments.from_rows(as_matrix(X), None, as_folds(2, X, None, 10))
