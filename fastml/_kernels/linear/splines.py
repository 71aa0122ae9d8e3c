"""B-splines by the recurrence of Cox and de Boor, vectorized across rows."""

from ..aliases import FloatArray
from ..compile import kernel
from ..vector import (
    get_lane_count,
    load,
    load_first,
    offset_pointer,
    select_if_less,
    store,
    store_first,
)


@kernel
def fill_splines(
    columns: FloatArray,
    knots: FloatArray,
    inverse_spans: FloatArray,
    workspace: FloatArray,
    out: FloatArray,
) -> None:
    """Set ``out[j]`` to the first splines on ``knots[j]``, at the values ``columns[j]``.

    ``inverse_spans[j, k, q]`` is one over the distance from knot q to knot q + k + 1, for each k
    below the degree. `workspace` holds one vector per knot.
    """
    (column_count, spline_count, n), knot_count, lane_count = (
        out.shape,
        knots.shape[1],
        get_lane_count(workspace),
    )
    for j in range(column_count):
        t, values = offset_pointer(knots, j * knot_count), offset_pointer(out, j * spline_count * n)
        for i in range(0, n, lane_count):
            x = load_first(offset_pointer(columns, j * n), i, n - i)
            for q in range(knot_count - 1):
                store(
                    workspace,
                    q * lane_count,
                    select_if_less(x, t[q], 0, select_if_less(x, t[q + 1], 1, 0)),
                )
            for k in range(inverse_spans.shape[1]):
                current_term = load(workspace, 0) * inverse_spans[j, k, 0]
                for q in range(knot_count - k - 2):
                    next_term = load(workspace, (q + 1) * lane_count) * inverse_spans[j, k, q + 1]
                    store(
                        workspace,
                        q * lane_count,
                        (x - t[q]) * current_term - (x - t[q + k + 2]) * next_term,
                    )
                    current_term = next_term
            for q in range(spline_count):
                store_first(
                    offset_pointer(values, q * n), i, n - i, load(workspace, q * lane_count)
                )
