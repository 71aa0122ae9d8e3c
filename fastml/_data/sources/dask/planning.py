"""One task graph for X, y and the weights, in which their common source is computed once."""

import uuid
from typing import TYPE_CHECKING

import dask
from dask.base import collections_to_expr
from dask.highlevelgraph import HighLevelGraph

from fastml._data.sources.dask.graph import DaskCollection

from .graph import Partitions, is_dataframe

if TYPE_CHECKING:
    from dask._expr import Expr

type Expression = Expr


def split_collections(
    collections: dict[str, DaskCollection], *, is_complete: bool
) -> dict[str, Partitions]:
    """Return the partitions of each Dask array or table, by the name of its argument.

    `is_complete` says that no other collection will be computed together with these.
    """
    tables = {
        name: collection for name, collection in collections.items() if is_dataframe(collection)
    }
    partitions = {
        name: Partitions.from_array(collection)
        for name, collection in collections.items()
        if name not in tables
    }
    if tables:
        expression = _optimize_tables(list(tables.values()), is_complete and not partitions)
        layer_name = f"fastml_tables-{uuid.uuid4().hex}"
        graph = HighLevelGraph.from_collections(layer_name, expression.__dask_graph__())
        for name, keys in zip(tables, expression.__dask_keys__(), strict=True):
            partitions[name] = Partitions(graph, keys)
    return partitions


def _optimize_tables(tables: list[DaskCollection], is_complete: bool) -> Expression:
    """Return one lowered expression for `tables`, optimized as far as keeps their rows aligned.

    Optimization pushes column selections into the reader. That renames every task on the way, and
    may give each table its own copy of a reader or a shuffle, with its own row order.
    """
    with dask.config.set({"optimization.tune.active": False}):  # it joins partitions
        expression = collections_to_expr(tables)
        if is_complete and len(tables) == 1:
            return expression.optimize()
        original, optimized = expression.lower_completely(), expression.optimize(fuse=False)
    sources = _list_sources(original)
    if len(_list_sources(optimized)) > len(sources):
        return original
    return original if "DiskShuffle" in sources and not is_complete else optimized


def _list_sources(expression: Expression) -> list[str]:
    """Return the class name of each reader and shuffle in `expression`."""
    return [
        name
        for node in expression.walk()
        if "Shuffle" in (name := type(node).__name__) or not node.dependencies()
    ]
