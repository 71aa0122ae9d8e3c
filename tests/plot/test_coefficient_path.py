"""What `coefficient_path` draws."""

import io

import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_array_equal

from fastml import plot

ALPHAS, COEFS = [0.1, 1, 10], np.array([[5, 0, 0], [2, 1, 0], [0, 0, 0], [-3, -2, 0]])


@pytest.mark.filterwarnings("error")
def test_first_features_to_enter_are_named():
    ax = Figure().subplots()
    plot.coefficient_path(ALPHAS, COEFS, ["a", "_b", "c", "$d^$"], alpha=1, max_features=2, ax=ax)
    ax.figure.savefig(io.BytesIO(), dpi=20, format="raw")
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["$d^$", "_b", "alpha = 1"]
    assert_array_equal(ax.lines[1].get_xydata(), [[10, 0], [1, -2], [0.1, -3]])
    assert_array_equal(ax.collections[0].get_segments(), [[[10, 0], [1, 0], [0.1, 5]]])
    assert ax.xaxis_inverted() and ax.get_xscale() == "log" and ax.get_ylim()[1] > 5


def test_mismatched_arguments_are_named():
    with pytest.raises(ValueError, match=r"coefs must have the shape .* got \(3, 4\)"):
        plot.coefficient_path(ALPHAS, COEFS.T)
    with pytest.raises(ValueError, match="feature_names has 1 names"):
        plot.coefficient_path(ALPHAS, COEFS, ["a"])
