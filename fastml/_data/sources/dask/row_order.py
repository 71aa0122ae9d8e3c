"""Row order, which Dask may change between two computations of the same collection.

A disk shuffle, the default of `shuffle`, `merge` and `set_index` on the local schedulers, appends
rows in the order in which its tasks finish. The task-based and P2P shuffles are deterministic.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.core import get_dependencies
from dask.typing import Key

from fastml._data.sources.dask.graph import Partition
from fastml._data.sources.multipass import is_changed

from .graph import Partitions

_SHUFFLE_STORE_PREFIX = "zpartd-"  # of the key that holds the files of a disk shuffle


def _get_key_name(key: Key) -> str:
    return str(key[0] if isinstance(key, tuple) else key)


def _is_shuffle_store(key: Key) -> bool:
    return _get_key_name(key).startswith(_SHUFFLE_STORE_PREFIX)


def _find_shuffle_outputs(tasks: dict[Key, object], key: Key) -> set[Key]:
    """Return the nearest ancestors of `key` that read from a disk shuffle."""
    outputs, visited, pending = set(), {key}, [key]
    while pending:
        dependencies = get_dependencies(tasks, key := pending.pop())
        if any(map(_is_shuffle_store, dependencies)):
            outputs.add(key)
        else:
            pending.extend(dependencies - visited)
            visited |= dependencies
    return outputs


def find_disk_shuffles(partitions: Partitions) -> set[str]:
    """Return the names of the disk shuffles that determine the row order of `partitions`."""
    if not any(map(_is_shuffle_store, partitions.graph.get_all_external_keys())):
        return set()
    tasks = dict(partitions.graph)
    outputs = _find_shuffle_outputs(tasks, partitions.keys[0])
    if (
        len(partitions.keys) > 1
    ):  # an input of every partition is a broadcast, such as a lookup table
        outputs ^= _find_shuffle_outputs(tasks, partitions.keys[-1])
    return set(map(_get_key_name, outputs))


def check_same_shuffles(shuffles: set[str], argument: object, name: str) -> None:
    """Raise ValueError unless `argument` comes from exactly the disk `shuffles` of X."""
    if shuffles != (find_disk_shuffles(argument) if isinstance(argument, Partitions) else set()):
        raise ValueError(
            f"X and {name} do not come from the same Dask shuffle, so their rows cannot be "
            "aligned: the row order after shuffle, merge, set_index or sort_values changes in "
            f"each computation. Pass {name} as a column name or a Series of the same DataFrame "
            "as X, or call persist() on that DataFrame before deriving either."
        )


def sort_rows(*arguments: Partition) -> list[Partition]:
    """Return the partitions of X, y and the weights (or None) in the order of their row hashes."""
    import pandas as pd  # arrays need no pandas

    hashes = np.zeros(arguments[0].shape[0], np.uint64)
    for values in arguments:
        if values is not None:
            column_hashes = pd.util.hash_pandas_object(pd.DataFrame(values), index=False)
            hashes = 31 * hashes + column_hashes.to_numpy()
    order = hashes.argsort()
    return [
        None if values is None else getattr(values, "iloc", values)[order] for values in arguments
    ]


@dataclass
class CheckedSummary:
    """A summary, and the checksum of each of its partitions by the index of its first row."""

    summary: Any
    checksums: dict[int, np.ndarray]

    def __add__(self, other: "CheckedSummary") -> "CheckedSummary":
        return CheckedSummary(self.summary + other.summary, self.checksums | other.checksums)

    def check_unchanged(self, expected: dict[int, np.ndarray]) -> None:
        """Raise ValueError if a checksum differs from the `expected` one of an earlier pass."""
        for start, checksum in expected.items():
            if is_changed(self.checksums[start], checksum):
                raise ValueError(
                    f"The Dask partition that starts at row {start:,} changed its values or its "
                    "row order between two passes of the fit. Call persist() on the collection "
                    "that X, y and sample_weight come from, or make its computation deterministic."
                )
