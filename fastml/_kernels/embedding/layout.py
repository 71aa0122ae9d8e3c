"""The stochastic gradient descent of UMAP, with one point in each lane.

An epoch reads the previous epoch's coordinates, and each point moves only itself, so the result is
independent of how blocks are assigned to threads. Coordinates are float32, with one row per axis.
The negative samples of a block are consecutive points from a random offset: each is uniformly
distributed, and they load as vectors.
"""

import numpy as np
from llvmlite import ir

from ..aliases import CSRArrays, FloatArray, IntArray, IRValue, Pointer, Vector
from ..compile import inline_helper, kernel
from ..parallel import Schedule, make_parallel_sum
from ..strided_blocks import call_address
from ..vector import (
    I32,
    Emitter,
    broadcast_scalar,
    get_lane_count,
    load,
    load_as,
    multiply_add,
    offset_pointer,
    primitive,
    select_if_less,
    store,
)
from .metrics import BLOCK_SIZE

_GOLDEN_RATIO_BITS = np.uint64(0x9E3779B97F4A7C15)
MAX_GRADIENT, _REPULSION_SOFTENING, MIN_SQUARED_DISTANCE = 4.0, 1e-3, 1e-12
_MIN_DISTANCE, _MAX_DISTANCE = MIN_SQUARED_DISTANCE**0.5, 1e9


@primitive(lambda vector: vector)
def _convert_bits_to_float(emitter: Emitter, x: IRValue) -> IRValue:
    bits = emitter.builder.bitcast(x, ir.VectorType(I32, x.type.count))
    return emitter.builder.sitofp(bits, x.type)


@primitive(lambda vector: vector)
def _convert_float_to_bits(emitter: Emitter, x: IRValue) -> IRValue:
    bits = emitter.builder.fptosi(x, ir.VectorType(I32, x.type.count))
    return emitter.builder.bitcast(bits, x.type)


@primitive(lambda vector: vector)
def _get_fractional_part(emitter: Emitter, x: IRValue) -> IRValue:
    return emitter.builder.fsub(x, emitter.call("floor", x))


@inline_helper
def clip_magnitude(x: Vector, limit: Vector | float) -> Vector:
    x = select_if_less(x, limit, x, limit)
    return select_if_less(-limit, x, x, -limit)


@inline_helper
def approximate_power(x: Vector, exponent: float) -> Vector:
    """Return ``x**exponent`` for positive float32 x, within 0.1% per unit of `exponent`.

    The bits of a float are a piecewise linear logarithm, which a cubic corrects.
    """
    log2 = multiply_add(_convert_bits_to_float(x), 2.0**-23, -127)
    f = _get_fractional_part(log2)
    log2 = multiply_add(multiply_add(-f, f, f), multiply_add(f, -0.15639, 0.42087), log2)
    log2 = clip_magnitude(log2 * exponent, 60)
    f = _get_fractional_part(log2)
    log2 = multiply_add(multiply_add(f, f, -f), multiply_add(f, 0.07820, 0.30450), log2)
    return _convert_float_to_bits(multiply_add(log2, 2.0**23, 127 * 2.0**23))


@inline_helper
def _hash_counter(counter: np.uint64) -> np.uint64:
    """Return 32 random bits, by the SplitMix64 mixing function."""
    bits = counter * _GOLDEN_RATIO_BITS
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    return (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB) >> np.uint64(32)


@kernel
def build_alias_tables(
    graph: CSRArrays,
    order: IntArray,
    positions: IntArray,
    tables: tuple[IntArray, FloatArray, IntArray],
    start: int,
    stop: int,
) -> None:
    """Fill the alias tables of the rows ``order[start:stop]``, which sample edges by weight.

    `tables` is (bounds, thresholds, choices). Block b has the slots ``bounds[b]:bounds[b + 1]``.
    For u in [0, 1), a slot gives ``choices[slot, int(u >= thresholds[slot, lane]), lane]``,
    which is a column of `graph` mapped by `positions`.
    """
    (indptr, indices, weights), (bounds, thresholds, choices) = graph, tables
    capacity = np.diff(bounds[start // BLOCK_SIZE : (stop - 1) // BLOCK_SIZE + 2]).max()
    masses, worklist = np.empty(capacity), np.empty(capacity, np.int64)
    for i in range(start, stop):
        first_slot, lane = bounds[i // BLOCK_SIZE], i % BLOCK_SIZE
        slot_count, first = bounds[i // BLOCK_SIZE + 1] - first_slot, indptr[order[i]]
        edge_count, weight_sum = indptr[order[i] + 1] - first, 0.0
        for j in range(edge_count):
            weight_sum += weights[first + j]
        if weight_sum == 0:
            continue
        # Slots with a mass below 1 fill `worklist` from its start, and the others from its end.
        small_stop, large_start = 0, slot_count
        for j in range(slot_count):
            masses[j] = weights[first + j] * (slot_count / weight_sum) if j < edge_count else 0.0
            target = positions[indices[first + min(j, edge_count - 1)]]
            choices[first_slot + j, 0, lane] = choices[first_slot + j, 1, lane] = target
            is_small = masses[j] < 1
            worklist[small_stop if is_small else large_start - 1] = j
            small_stop, large_start = small_stop + is_small, large_start - (not is_small)
        for k in range(slot_count):
            if not k < large_start < slot_count:
                break
            small, large = worklist[k], worklist[large_start]
            thresholds[first_slot + small, lane] = masses[small]
            choices[first_slot + small, 1, lane] = choices[first_slot + large, 0, lane]
            masses[large] -= 1 - masses[small]
            large_start += masses[large] < 1


@inline_helper
def _apply_forces(
    points: Pointer,
    differences: Pointer,
    factors: Pointer,
    rates: Pointer,
    shape: tuple[int, int],
    parameters: tuple[float, float, float, float, float],
) -> None:
    """Move a block of `points`, given their `differences` from a neighbor and negative samples.

    `shape` is the number of samples and of axes. `factors` holds the squared distances on entry.
    """
    (sample_count, axis_count), (a, b, attraction, repulsion, learning_rate) = shape, parameters
    lane_count = get_lane_count(points)
    for i in range(0, BLOCK_SIZE, lane_count):
        squared = load(factors, i)
        power = approximate_power(squared, b) * a
        store(factors, i, power * (-2 * b) / multiply_add(squared, power, squared))
    for i in range(BLOCK_SIZE, sample_count * BLOCK_SIZE, lane_count):
        squared = load(factors, i)
        denominator = multiply_add(approximate_power(squared, b), a, 1)
        store(factors, i, (2 * b * repulsion) / (denominator * (squared + _REPULSION_SOFTENING)))
    for axis in range(axis_count):
        row = offset_pointer(differences, axis * sample_count * BLOCK_SIZE)
        for i in range(0, BLOCK_SIZE, lane_count):
            force = clip_magnitude(load(factors, i) * load(row, i), MAX_GRADIENT) * attraction
            for j in range(i + BLOCK_SIZE, sample_count * BLOCK_SIZE, BLOCK_SIZE):
                force += clip_magnitude(load(factors, j) * load(row, j), MAX_GRADIENT)
            index = axis * BLOCK_SIZE + i
            store(
                points,
                index,
                multiply_add(force, load(rates, i) * learning_rate, load(points, index)),
            )


@inline_helper
def _measure_sample(
    metric: tuple[int, FloatArray, bool],
    pairs: Pointer,
    points: Pointer,
    others: tuple[Pointer, int, int],
    differences: Pointer,
    factors: Pointer,
    shape: tuple[int, int],
) -> None:
    """Write the inputs of `_apply_forces` for one sample, by a metric of `metrics.py`.

    The distance times its gradient replaces the Euclidean difference. `others` is the second
    points, with their strides between axes and between lanes.
    """
    (source, stride, lane_stride), (sample_count, axis_count) = others, shape
    size, lane_count = axis_count * BLOCK_SIZE, get_lane_count(pairs)
    for axis in range(axis_count):
        for i in range(0, BLOCK_SIZE, lane_count):
            other = broadcast_scalar(source[axis * stride], pairs)
            if lane_stride:
                other = load_as(source, axis * stride + i, pairs)
            store(pairs, axis * BLOCK_SIZE + i, load_as(points, axis * BLOCK_SIZE + i, pairs))
            store(pairs, size + axis * BLOCK_SIZE + i, other)
    call_address(metric[0], pairs, metric[1], axis_count)
    for i in range(0, BLOCK_SIZE, lane_count):
        distance = clip_magnitude(load(pairs, 3 * size + i), _MAX_DISTANCE)
        distance = select_if_less(distance, _MIN_DISTANCE, _MIN_DISTANCE, distance)
        store(factors, i, distance * distance)
        for j in range(0, size, BLOCK_SIZE):
            store(differences, j * sample_count + i, distance * load(pairs, 2 * size + j + i))


@inline_helper
def _run_blocks(
    start: int,
    stop: int,
    _sums: FloatArray,
    current: FloatArray,
    targets: FloatArray,
    target_count: int,
    tables: tuple[IntArray, FloatArray, IntArray],
    step_counts: IntArray,
    rates: FloatArray,
    parameters: tuple[float, float, float, float, float],
    negative_count: int,
    metric: tuple[int, FloatArray, bool],
    is_fit: bool,
    seed: int,
    epoch: int,
    out: FloatArray,
) -> None:
    """Write the columns `start` to `stop` of `current` to `out`, after the `step_counts` of blocks.

    A step attracts each point to one of its neighbors in `targets` and repels it from
    `negative_count` others, scaled by its entry of `rates`. `parameters` is (a, b, attraction,
    repulsion, learning rate). If `is_fit`, `targets` repeats cyclically for `BLOCK_SIZE` columns
    after `target_count`. Otherwise all points share their samples, so none depends on its index.
    `metric` is an address or 0 for Euclidean, its options, and whether coordinates are nonnegative.
    """
    (bounds, thresholds, choices), axis_count = tables, len(current)
    start, stop = start // BLOCK_SIZE, stop // BLOCK_SIZE
    sample_count, lane_count = negative_count + 1, get_lane_count(current)
    points = np.empty((axis_count, BLOCK_SIZE), np.float32)
    differences = np.empty((axis_count, sample_count, BLOCK_SIZE), np.float32)
    factors = np.empty((sample_count, BLOCK_SIZE), np.float32)
    neighbors = np.empty((step_counts[start:stop].max(), axis_count, BLOCK_SIZE), np.float32)
    indices = np.empty(BLOCK_SIZE, np.uint32)
    pairs = np.empty((3 * axis_count + 1) * BLOCK_SIZE)
    for block in range(start, stop):
        first, step_count = block * BLOCK_SIZE, step_counts[block]
        counter = np.uint64(seed) + (np.uint64(epoch * len(step_counts) + block) << np.uint64(24))
        if not is_fit:
            counter = np.uint64(seed) + (np.uint64(epoch) << np.uint64(24))
        for step in range(step_count):
            # A low-discrepancy sequence visits the edges more evenly than random draws.
            phase = np.uint64(seed + epoch * step_count + step) * _GOLDEN_RATIO_BITS
            position = np.int64(phase >> np.uint64(32)) * (bounds[block + 1] - bounds[block])
            slot = bounds[block] + (position >> 32)
            fraction = np.float32((position & 0xFFFFFFFF) * 2.0**-32)
            threshold = offset_pointer(thresholds, slot * BLOCK_SIZE)
            choice = offset_pointer(choices, 2 * slot * BLOCK_SIZE)
            for i in range(BLOCK_SIZE):
                own, alias = choice[i], choice[BLOCK_SIZE + i]
                indices[i] = own if fraction < threshold[i] else alias
            for axis in range(axis_count):
                source = offset_pointer(targets, axis * targets.shape[1])
                gathered = offset_pointer(neighbors, (step * axis_count + axis) * BLOCK_SIZE)
                for i in range(BLOCK_SIZE):
                    gathered[i] = source[np.int64(indices[i])]
        for axis in range(axis_count):
            for i in range(0, BLOCK_SIZE, lane_count):
                store(points, axis * BLOCK_SIZE + i, load(current, axis * out.shape[1] + first + i))
        for step in range(step_count):
            for sample in range(sample_count):
                counter += np.uint64(1)
                offset = np.int64(_hash_counter(counter)) * target_count >> 32
                source, stride = offset_pointer(targets, offset), targets.shape[1]
                if sample == 0:
                    source = offset_pointer(neighbors, step * axis_count * BLOCK_SIZE)
                    stride = BLOCK_SIZE
                if metric[0]:
                    _measure_sample(
                        metric,
                        offset_pointer(pairs, 0),
                        offset_pointer(points, 0),
                        (source, stride, int(is_fit or sample == 0)),
                        offset_pointer(differences, sample * BLOCK_SIZE),
                        offset_pointer(factors, sample * BLOCK_SIZE),
                        (sample_count, axis_count),
                    )
                    continue
                for axis in range(axis_count):
                    for i in range(0, BLOCK_SIZE, lane_count):
                        if is_fit or sample == 0:
                            other = load(source, axis * stride + i)
                        else:
                            other = broadcast_scalar(source[axis * stride], points)
                        difference = load(points, axis * BLOCK_SIZE + i) - other
                        index = sample * BLOCK_SIZE + i
                        store(differences, axis * sample_count * BLOCK_SIZE + index, difference)
                        squared = broadcast_scalar(MIN_SQUARED_DISTANCE, points)
                        if axis:
                            squared = load(factors, index)
                        store(factors, index, multiply_add(difference, difference, squared))
            _apply_forces(
                offset_pointer(points, 0),
                offset_pointer(differences, 0),
                offset_pointer(factors, 0),
                offset_pointer(rates, first),
                (sample_count, axis_count),
                parameters,
            )
            for i in range(0, axis_count * BLOCK_SIZE if metric[2] else 0, lane_count):
                store(points, i, abs(load(points, i)))
        for axis in range(axis_count):
            for i in range(0, BLOCK_SIZE, lane_count):
                store(out, axis * out.shape[1] + first + i, load(points, axis * BLOCK_SIZE + i))


_run_blocks_in_parallel = make_parallel_sum(_run_blocks)


@kernel
def run_epoch(arguments: tuple, schedule: Schedule, start: int, stop: int) -> FloatArray:
    """Call `_run_blocks` with `arguments`. Return an empty sum for `run_sum`."""
    sums = np.empty(0)
    _run_blocks_in_parallel(schedule, start, stop, sums, arguments)
    return sums
