"""Approximate minimum degree ordering, which limits the fill-in of a sparse factor.

Eliminating a node merges its neighbors into a *clique*, which reuses the node's index and is stored
as a list of members. A remaining node is adjacent to remaining nodes and to cliques, so its
adjacency list never grows. Its DEGREE is the degree at which a node with no adjacent neighbors
would cause the same fill-in.
"""

from ..aliases import IntArray, Pointer
from ..compile import inline_helper, kernel

# Rows of `nodes`. OWNER is the pivot with which a node was eliminated, and PARENT is the later
# clique that absorbed a pivot's clique. Both start as -1.
START, LENGTH, DEGREE, OWNER, PARENT, VISITED_BY, EXTERNAL_COUNT = range(7)
FIELD_COUNT = 7


@inline_helper
def _append_member(nodes: IntArray, members: Pointer, end: int, node: int, pivot: int) -> int:
    if nodes[VISITED_BY, node] == pivot:
        return end
    nodes[VISITED_BY, node], members[end] = pivot, node
    return end + 1


@inline_helper
def _prune_adjacency(nodes: IntArray, adjacency: Pointer, node: int, pivot: int) -> int:
    """Remove the edges of `node` within the new clique; return a bound on its external degree."""
    start = end = nodes[START, node]
    external_degree = 0
    for index in range(start, start + nodes[LENGTH, node]):
        other = adjacency[index]
        if nodes[OWNER, other] < 0:
            neighbor_count = int(nodes[VISITED_BY, other] != pivot)
        elif other == pivot or nodes[OWNER, other] != other or nodes[PARENT, other] >= 0:
            neighbor_count = 0
        else:
            neighbor_count = nodes[EXTERNAL_COUNT, other]
            if neighbor_count == 0:
                nodes[PARENT, other] = pivot
        adjacency[end] = other
        end += neighbor_count > 0
        external_degree += neighbor_count
    adjacency[end] = pivot
    nodes[LENGTH, node] = end + 1 - start
    return external_degree


@kernel
def eliminate_nodes(
    candidates: IntArray,
    max_degree: int,
    nodes: IntArray,
    adjacency: IntArray,
    members: IntArray,
    used_count: int,
) -> int:
    """Eliminate the `candidates` of degree at most `max_degree`, until `members` is full.

    Returns the new `used_count`, the number of occupied elements of `members`.
    """
    for pivot in candidates:
        if nodes[OWNER, pivot] >= 0 or nodes[DEGREE, pivot] > max_degree:
            continue
        if used_count + nodes.shape[1] > len(members):
            break
        nodes[OWNER, pivot] = nodes[VISITED_BY, pivot] = pivot
        end = used_count
        for index in range(nodes[START, pivot], nodes[START, pivot] + nodes[LENGTH, pivot]):
            other = adjacency[index]
            if nodes[OWNER, other] < 0:
                end = _append_member(nodes, members, end, other, pivot)
            elif nodes[OWNER, other] == other and nodes[PARENT, other] < 0:
                nodes[PARENT, other] = pivot
                for m in range(nodes[START, other], nodes[START, other] + nodes[LENGTH, other]):
                    end = _append_member(nodes, members, end, members[m], pivot)
        # Count each older clique's members outside the new one.
        for m in range(used_count, end):
            node = members[m]
            for index in range(nodes[START, node], nodes[START, node] + nodes[LENGTH, node]):
                other = adjacency[index]
                if nodes[OWNER, other] == other:
                    if nodes[VISITED_BY, other] != pivot:
                        nodes[VISITED_BY, other], nodes[EXTERNAL_COUNT, other] = (
                            pivot,
                            nodes[LENGTH, other],
                        )
                    nodes[EXTERNAL_COUNT, other] -= 1
        retained_stop = used_count
        for m in range(used_count, end):
            node = members[m]
            nodes[DEGREE, node] = _prune_adjacency(nodes, adjacency, node, pivot)
            # Eliminating it with the pivot causes no fill-in.
            if nodes[DEGREE, node] == 0:
                nodes[OWNER, node] = pivot
            else:
                members[retained_stop] = node
                retained_stop += 1
        # Pairs within the clique are already adjacent, so they cause no fill-in.
        for m in range(used_count, retained_stop):
            external_degree = nodes[DEGREE, members[m]]
            nodes[DEGREE, members[m]] = int(
                (external_degree * (external_degree + 2.0 * (retained_stop - used_count - 1)))
                ** 0.5
            )
        nodes[START, pivot], nodes[LENGTH, pivot] = used_count, retained_stop - used_count
        used_count = retained_stop
    return used_count
