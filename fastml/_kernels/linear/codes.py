"""Kernels that produce and count the integer codes of a categorical column."""

import numpy as np

from ..aliases import BoolArray, IntArray
from ..compile import inline_helper, kernel

MAX_SHORT_LEVELS = 4096
_SLOT_BITS = 14
_MAX_VIEW_BYTES, _MAX_STRING_BYTES = 12, 15  # the bytes that two words hold beside the length
_LOW_FACTOR, _HIGH_FACTOR = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xC2B2AE3D27D4EB4F)
_BYTE_MASKS = np.array([2 ** (8 * k) - 1 for k in range(9)], np.uint64)


@kernel
def count_codes(codes: IntArray, row_mask: BoolArray, counts: IntArray) -> None:
    """Add each row of `row_mask` (all, if it is empty) to `counts`, whose last entry receives
    the codes that are out of range."""
    last = np.uint32(counts.size - 1)
    for i in range(codes.size):
        counts[min(np.uint32(codes[i]), last)] += row_mask.size == 0 or row_mask[i]


def make_hash_table() -> IntArray:
    """Return an empty table with linear probing. A slot holds two key words and ``code + 1``."""
    return np.zeros(3 << _SLOT_BITS, np.uint64)


@inline_helper
def _find_slot(table: IntArray, low: np.uint64, high: np.uint64) -> np.uint64:
    """Return the offset of the slot that holds the key, or of the empty slot for it."""
    slot = ((low + high * _HIGH_FACTOR) * _LOW_FACTOR) >> np.uint64(64 - _SLOT_BITS)
    while True:
        at = np.uint64(3) * slot
        is_match = (table[at] == low) & (table[at + np.uint64(1)] == high)
        if is_match or table[at + np.uint64(2)] == 0:
            return at
        slot = (slot + np.uint64(1)) & np.uint64((1 << _SLOT_BITS) - 1)


@inline_helper
def _insert_key(table: IntArray, at: np.uint64, low: np.uint64, high: np.uint64, code: int) -> None:
    table[at], table[at + np.uint64(1)], table[at + np.uint64(2)] = low, high, code + 1


@kernel
def encode_string_views(
    views: IntArray, table: IntArray, first_rows: IntArray, value_count: int, codes: IntArray
) -> int:
    """Write the code of each Arrow string view, and the first row of each new code.

    Return the new `value_count`, or -1 if a string is not inline or `first_rows` is full.
    """
    for i in range(codes.size):
        low, high = views[np.uint64(2 * i)], views[np.uint64(2 * i + 1)]
        at = _find_slot(table, low, high)
        if table[at + np.uint64(2)] == 0:
            if np.uint32(low) > _MAX_VIEW_BYTES or value_count == first_rows.size:
                return -1
            _insert_key(table, at, low, high, value_count)
            first_rows[value_count] = i
            value_count += 1
        codes[i] = table[at + np.uint64(2)] - np.uint64(1)
    return value_count


@inline_helper
def _load_word(data: IntArray, start: np.uint64) -> np.uint64:
    """Return 8 bytes as a little-endian word. LLVM merges these loads into one."""
    word = np.uint64(0)
    for k in range(8):
        word |= np.uint64(data[start + np.uint64(k)]) << np.uint64(8 * k)
    return word


@kernel
def encode_offset_strings(
    offsets: IntArray,
    data: IntArray,
    table: IntArray,
    first_rows: IntArray,
    value_count: int,
    codes: IntArray,
) -> int:
    """Like `encode_string_views`, for the strings ``data[offsets[i]:offsets[i + 1]]``."""
    for i in range(codes.size):
        start = np.uint64(offsets[i])
        length = np.uint64(offsets[np.uint64(i + 1)]) - start
        if length > _MAX_STRING_BYTES:
            return -1
        low = high = np.uint64(0)
        if start + np.uint64(16) <= np.uint64(data.size):
            low_length = min(length, np.uint64(8))
            low = _load_word(data, start) & _BYTE_MASKS[low_length]
            high = _load_word(data, start + np.uint64(8)) & _BYTE_MASKS[length - low_length]
        else:
            for k in range(np.int64(length)):
                byte = np.uint64(data[start + np.uint64(k)]) << np.uint64(8 * (k % 8))
                low, high = (low | byte, high) if k < 8 else (low, high | byte)
        high |= length << np.uint64(56)
        at = _find_slot(table, low, high)
        if table[at + np.uint64(2)] == 0:
            if value_count == first_rows.size:
                return -1
            _insert_key(table, at, low, high, value_count)
            first_rows[value_count] = i
            value_count += 1
        codes[i] = table[at + np.uint64(2)] - np.uint64(1)
    return value_count
