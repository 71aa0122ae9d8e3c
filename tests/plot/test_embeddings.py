"""What `plot.embedding` draws."""

import io

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure
from numpy.testing import assert_array_equal

import fastml

Y = np.random.default_rng(0).normal(size=(30, 3))


def draw_embedding(points, labels=None, **options):
    ax = Figure().add_subplot(**options)
    assert fastml.plot.embedding(points, labels, ax=ax) is ax
    ax.figure.savefig(io.BytesIO(), dpi=20)
    return ax


def find_drawn_rows(ax):
    return [Y[:, 0].tolist().index(x) for x in ax.collections[0].get_offsets()[:, 0]]


def get_legend_colors(ax):
    legend = ax.get_legend()
    pairs = zip(legend.get_texts(), legend.legend_handles, strict=True)
    return {text.get_text(): tuple(handle.get_color()) for text, handle in pairs}


def test_each_point_has_the_color_of_its_class():
    labels = np.arange(30) % 12
    ax = draw_embedding(Y, labels)
    legend_colors = np.array([handle.get_color() for handle in ax.get_legend().legend_handles])
    rows = find_drawn_rows(ax)
    assert sorted(rows) == [*range(30)]
    assert_array_equal(ax.collections[0].get_offsets(), Y[rows, :2])
    assert_array_equal(ax.collections[0].get_facecolors(), legend_colors[labels[rows]])
    assert len(np.unique(legend_colors, axis=0)) == 12


@pytest.mark.parametrize("labels", [np.arange(30), np.arange(30) % 3 / 2, Y[:, 0].astype(object)])
def test_continuous_labels_get_a_colorbar(labels):
    ax = draw_embedding(Y, labels)
    collection = ax.collections[0]
    assert collection.colorbar is not None
    assert_array_equal(collection.get_array(), labels[find_drawn_rows(ax)])
    assert_array_equal(collection.get_array(), np.sort(labels))


def test_text_is_drawn_literally():
    names = [r"$\nonsense$", "_hidden", "from $5 to $6"]
    ax = draw_embedding(pd.DataFrame(Y, columns=names), names * 10)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == names
    assert [ax.get_xlabel(), ax.get_ylabel()] == names[:2]


def test_one_and_three_dimensions_and_many_names():
    assert_array_equal(draw_embedding(Y[:, :1]).collections[0].get_offsets(), Y[:, :2] * [1, 0])
    ax = draw_embedding(
        pd.DataFrame(Y, columns=list("abc")), np.arange(30).astype(str), projection="3d"
    )
    assert ax.get_zlabel() == "c" and len(get_legend_colors(ax)) == 30


def test_invalid_input_creates_no_figure():
    pyplot.switch_backend("agg")
    with pytest.raises(ValueError, match="labels"):
        fastml.plot.embedding(Y, [1, 2])
    with pytest.raises(ValueError, match="NaN"):
        fastml.plot.embedding(Y * np.nan)
    assert not pyplot.get_fignums()
    ax = fastml.plot.embedding(Y)
    assert ax.figure is pyplot.gcf()
    pyplot.close(ax.figure)


@pytest.mark.parametrize("labels", [np.arange(30) % 6 - 1, pd.Categorical([*"abcdef"] * 5)])
def test_subsets_keep_their_colors(labels):
    subset = np.arange(30) % 6 >= 3
    colors = get_legend_colors(draw_embedding(Y[subset], labels[subset]))
    assert colors.items() < get_legend_colors(draw_embedding(Y, labels)).items()


def test_strings_keep_their_colors_within_a_figure_or_by_categories():
    labels, (left, middle, right) = np.array([*"abc"] * 10), Figure().subplots(1, 3)
    expected = get_legend_colors(fastml.plot.embedding(Y, labels, ax=left))
    fastml.plot.embedding(Y[2::3], labels[2::3], ax=middle)
    fastml.plot.embedding(Y[1::3], labels[1::3], categories=[*"abc"], ax=right)
    assert get_legend_colors(middle) == {"c": expected["c"]}
    assert get_legend_colors(right) == {"b": expected["b"]}


def test_many_clusters_have_distinct_colors_and_names():
    labels = np.arange(350) % 70
    ax = draw_embedding(np.column_stack(divmod(labels, 8)), labels)
    assert len(np.unique(ax.collections[0].get_facecolors(), axis=0)) == 70
    assert ax.get_legend().get_title().get_text() == "largest 60 of 70"
    assert {text.get_text(): tuple(text.xy) for text in ax.texts} == {
        str(label): divmod(label, 8) for label in range(60)
    }


@pytest.mark.parametrize("row_count", [2_000, 120_000])
def test_rare_class_is_drawn_last_and_larger(row_count):
    points = np.random.default_rng(0).normal(size=(row_count, 2))
    collection = draw_embedding(points, np.arange(row_count) < 5).collections[0]
    assert sorted(collection.get_offsets()[-5:, 0]) == sorted(points[:5, 0])
    assert collection.get_sizes()[-5] > collection.get_sizes()[-6]


def test_rows_without_coordinates_are_not_drawn():
    points = Y.copy()
    points[[0, 7]] = np.nan
    for labels in None, Y[:, 2], [f"class {row}" for row in range(30)]:
        assert sorted(find_drawn_rows(draw_embedding(points, labels))) == sorted(
            {*range(30)} - {0, 7}
        )
    points[9, 1] = np.nan
    with pytest.raises(ValueError, match=r"NaN.*row 9"):
        draw_embedding(points)


def test_continuous_overrides_the_inference_from_labels():
    counts, (left, right) = np.arange(30) % 4, Figure().subplots(1, 2)
    fastml.plot.embedding(Y, counts, continuous=True, ax=left)
    assert_array_equal(left.collections[0].get_array(), np.sort(counts))
    assert left.get_legend() is None
    fastml.plot.embedding(Y, counts / 2, continuous=False, ax=right)
    assert len(get_legend_colors(right)) == 4
    with pytest.raises(ValueError, match="continuous=True needs numeric labels"):
        fastml.plot.embedding(Y, counts.astype(str), continuous=True, ax=left)
