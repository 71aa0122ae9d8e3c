"""Merging a sparse graph with its transpose, on all threads."""

from collections.abc import Callable

from scipy.sparse import csr_array, vstack

from fastml import _threading


def merge_transpose(
    graph: csr_array, merge: Callable[[csr_array, csr_array], csr_array]
) -> csr_array:
    """Return ``merge(graph, graph.T)`` for an elementwise `merge`, a block of rows at a time."""
    n, transposed = graph.shape[0], graph.T.tocsr()

    def merge_block(start: int, stop: int) -> list[csr_array]:
        return [merge(*(_view_rows(matrix, start, stop) for matrix in (graph, transposed)))]

    # SciPy allocates a workspace of n entries for each block.
    task_size = _threading.compute_task_size(n, 25 * graph.nnz / n, setup_ns=200_000 + 2 * n)
    blocks = _threading.run_tasks(merge_block, n, task_size, list.__iadd__)
    return blocks[0] if len(blocks) == 1 else vstack(blocks, "csr")


def _view_rows(graph: csr_array, start: int, stop: int) -> csr_array:
    entries, indptr = slice(*graph.indptr[[start, stop]]), graph.indptr[start : stop + 1]
    arrays = graph.data[entries], graph.indices[entries], indptr - indptr[0]
    return csr_array(arrays, (stop - start, graph.shape[1]))
