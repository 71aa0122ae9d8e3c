"""Sums over the rows that a kernel splits among threads itself, without the GIL.

A hand-off to the pool of `_threading` costs tens of microseconds, because threads sleep on its
queue and on the GIL. The workers here never return to Python. They poll for tasks for a fraction of
a millisecond after a job, so that the next one starts at once, and then block on a lock.

The results of the tasks are added in order. The caller runs every task that no worker has claimed,
so a job never waits for a worker to wake, or for another caller's job.
"""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .aliases import FloatArray, IntArray, IRValue, NumbaType, Pointer
from .compile import inline_helper, kernel
from .cpu import LINE_BYTES
from .vector import (
    I32,
    I64,
    Emitter,
    cast_to_pointer,
    get_address,
    get_item_size,
    offset_pointer,
    primitive,
)

type Schedule = tuple[int, int, int]  # rows per task, workers, and the address of their state

_IDLE_POLL_COUNT = 1_000  # each is a system call of about 0.2 microseconds
_BUSY_POLL_COUNT = 200_000  # on a loaded machine, yielding the CPU would cost a time slice

# The fields of the shared int64 state. Those that different threads poll are a cache line apart.
_UNCLAIMED, _TASK_COUNT, _WORKER_COUNT, _JOB = range(4)
_UNFINISHED, _FAILURE_COUNT, _IS_BUSY = range(16, 19)
LOCKS = 32  # for each worker, the lock on which it blocks, or 0 while it is awake
# The int64 fields of a job. The first task writes to its output, and the others to partial sums.
_FUNCTION, _ARGUMENTS, _START, _STOP, _TASK_SIZE, _OUT, _OUT_SIZE, _PARTIAL_SUMS = range(8)
_PADDING = 8  # between partial sums, against false sharing
_TASK_TYPES = [types.int64] * 5  # start, stop, the address and size of `out`, that of `arguments`
_VECTOR_TYPE = types.float64[::1]
_INT64 = np.zeros(1, np.int64)

_yield_cpu = types.ExternalFunction(
    "sched_yield" if os.name == "posix" else "SwitchToThread", types.int32()
)
_allocate_lock = types.ExternalFunction("PyThread_allocate_lock", types.int64())
_acquire_lock = types.ExternalFunction(
    "PyThread_acquire_lock", types.int32(types.int64, types.int32)
)
_release_lock = types.ExternalFunction("PyThread_release_lock", types.void(types.int64))


@primitive(lambda *_: types.int64)
def _load_atomic(emitter: Emitter, state: IRValue, index: IRValue) -> IRValue:
    return emitter.builder.load_atomic(emitter.builder.gep(state, [index]), "seq_cst", 8)


def _make_atomic_update(operation: str) -> Callable[[Pointer, int, int], int]:
    @primitive(lambda *_: types.int64)
    def update(emitter: Emitter, state: IRValue, index: IRValue, value: IRValue) -> IRValue:
        """Apply `operation` and `value` to ``state[index]``, and return its previous value."""
        field = emitter.builder.gep(state, [index])
        return emitter.builder.atomic_rmw(operation, field, value, "seq_cst")

    return update


_fetch_add, _exchange = _make_atomic_update("add"), _make_atomic_update("xchg")


@primitive(lambda *_: types.int64)
def _call_function(emitter: Emitter, function: IRValue, *arguments: IRValue) -> IRValue:
    """Call a function from `_define_task`, and return 1 if it raised, else 0."""
    builder = emitter.builder
    function_type = emitter.context.call_conv.get_function_type(types.none, _TASK_TYPES)
    callee = builder.inttoptr(function, function_type.as_pointer())
    pointers = [cgutils.alloca_once(builder, each.pointee) for each in function_type.args[:2]]
    code = builder.call(callee, [*pointers, *arguments])  # after its result and exception
    return builder.zext(builder.icmp_signed("!=", code, I32(0)), I64)


def _borrow_arrays(
    context: Any, builder: ir.IRBuilder, value_type: NumbaType, value: IRValue
) -> IRValue:
    """Return `value` without the reference counts of its arrays, on which threads would contend."""
    if isinstance(value_type, types.Array):
        array = context.make_array(value_type)(context, builder, value)
        array.meminfo = array.meminfo.type(None)
        return array._getvalue()
    for index, item_type in enumerate(
        value_type if isinstance(value_type, types.BaseTuple) else ()
    ):
        item = _borrow_arrays(context, builder, item_type, builder.extract_value(value, index))
        value = builder.insert_value(value, item, index)
    return value


def _emit_call(
    context: Any, builder: ir.IRBuilder, function: Any, value_types: tuple, values: tuple
) -> None:
    function_type = types.Dispatcher(function)
    signature = function_type.get_call_type(context.typing_context, value_types, {})
    context.get_function(function_type, signature)(builder, values)


def _define_task(
    context: Any, module: ir.Module, task: Callable[..., None], arguments_type: NumbaType
) -> ir.Function:
    """Define a function of `_TASK_TYPES` that calls ``task(start, stop, out, *arguments)``."""
    function_type = context.call_conv.get_function_type(types.none, _TASK_TYPES)
    function = ir.Function(module, function_type, module.get_unique_name("task"))
    function.linkage, builder = "internal", ir.IRBuilder(function.append_basic_block())
    start, stop, out_address, size, address = context.call_conv.get_arguments(function)
    out = context.make_array(_VECTOR_TYPE)(context, builder)
    data = builder.inttoptr(out_address, out.data.type)
    context.populate_array(
        out, data=data, shape=[size], strides=[I64(8)], itemsize=I64(8), meminfo=None
    )
    pointer = builder.inttoptr(address, context.get_value_type(arguments_type).as_pointer())
    values = start, stop, out._getvalue(), *cgutils.unpack_tuple(builder, builder.load(pointer))
    value_types = types.int64, types.int64, _VECTOR_TYPE, *arguments_type
    _emit_call(context, builder, task, value_types, values)
    context.call_conv.return_value(builder, context.get_dummy_value())
    return function


@inline_helper
def _run_task(job_address: int, index: int) -> int:
    """Run task `index` of a job, and return 1 if it raised, else 0."""
    job = cast_to_pointer(job_address, _INT64)
    start, size = job[_START] + index * job[_TASK_SIZE], job[_OUT_SIZE]
    stop = min(start + job[_TASK_SIZE], job[_STOP])
    out = job[_PARTIAL_SUMS] + 8 * (index - 1) * (size + _PADDING) if index else job[_OUT]
    return _call_function(job[_FUNCTION], start, stop, out, size, job[_ARGUMENTS])


@inline_helper
def _wake_worker(state: Pointer, index: int) -> None:
    if index < state[_WORKER_COUNT] and _load_atomic(state, LOCKS + index):
        lock = _exchange(state, LOCKS + index, 0)
        if lock:
            _release_lock(lock)


@inline_helper
def _run_unclaimed_tasks(state: Pointer) -> None:
    """The fields of a job are valid from the claim of one of its tasks until that is finished."""
    while True:
        unclaimed_count = _fetch_add(state, _UNCLAIMED, -1)
        if unclaimed_count <= 0:
            return
        if _run_task(state[_JOB], state[_TASK_COUNT] - unclaimed_count):
            _fetch_add(state, _FAILURE_COUNT, 1)
        _fetch_add(state, _UNFINISHED, -1)


@kernel
def serve_tasks(state: IntArray, index: int) -> None:
    """Be worker `index` forever. A negative `index` returns at once, which loads this kernel."""
    lock, poll_count = _allocate_lock(), 0
    _acquire_lock(lock, 1)
    while index >= 0:
        if _load_atomic(state, _UNCLAIMED) > 0 and index < state[_WORKER_COUNT]:
            _wake_worker(state, 2 * index + 1)  # a tree spreads the cost of the system calls
            _wake_worker(state, 2 * index + 2)
            _run_unclaimed_tasks(state)
            poll_count = 0
        elif poll_count < _IDLE_POLL_COUNT:
            _yield_cpu()
            poll_count += 1
        else:
            _exchange(state, LOCKS + index, lock)
            _acquire_lock(lock, 1)
            poll_count = 0


@inline_helper
def _run_job(schedule: Schedule, task_count: int, job_address: int) -> int:
    """Run the tasks here and on the workers, and return the number that raised."""
    state, failure_count = cast_to_pointer(schedule[2], _INT64), 0
    if not schedule[1] or _exchange(state, _IS_BUSY, 1):
        for index in range(task_count):
            failure_count += _run_task(job_address, index)
        return failure_count
    state[_JOB], state[_WORKER_COUNT] = job_address, schedule[1]
    state[_TASK_COUNT], state[_UNFINISHED], state[_FAILURE_COUNT] = task_count, task_count, 0
    _exchange(state, _UNCLAIMED, task_count)
    _wake_worker(state, 0)
    _run_unclaimed_tasks(state)
    poll_count = 0
    while _load_atomic(state, _UNFINISHED):
        poll_count += 1
        if poll_count > _BUSY_POLL_COUNT:
            _yield_cpu()
    failure_count = state[_FAILURE_COUNT]
    _exchange(state, _IS_BUSY, 0)
    return failure_count


@inline_helper
def allocate_task_panel(column_count: int, row_count: int, like: FloatArray) -> FloatArray:
    """Do `packing.allocate_panel` within a task, for the dtype of `like`."""
    line_size = LINE_BYTES // get_item_size(like)
    return np.empty((column_count + 1, (-(-row_count // line_size) | 1) * line_size), like.dtype)


@inline_helper
def _sum_tasks(
    schedule: Schedule, start: int, stop: int, out: FloatArray, function: int, arguments: int
) -> None:
    task_count = max((stop - start + schedule[0] - 1) // schedule[0], 1)
    stride = out.size + _PADDING
    workspace = np.empty(_PARTIAL_SUMS + 1 + (task_count - 1) * stride)
    job, first = cast_to_pointer(get_address(workspace), _INT64), _PARTIAL_SUMS + 1
    job[_FUNCTION], job[_ARGUMENTS], job[_START], job[_STOP] = function, arguments, start, stop
    job[_TASK_SIZE], job[_OUT], job[_OUT_SIZE] = schedule[0], get_address(out), out.size
    job[_PARTIAL_SUMS] = get_address(offset_pointer(workspace, first))
    if _run_job(schedule, task_count, get_address(job)):
        raise MemoryError("A task could not allocate its workspace.")
    totals = offset_pointer(out, 0)
    for index in range(task_count - 1):
        terms = offset_pointer(workspace, first + index * stride)
        for i in range(out.size):
            totals[i] += terms[i]


def make_parallel_sum(task: Callable[..., None]) -> Callable[..., None]:
    """Return the primitive ``sum_rows(schedule, start, stop, out, arguments)``.

    It sets the float64 vector `out` to the sum of the vectors that ``task(start, stop, out,
    *arguments)`` sets. `task` may raise only MemoryError. It is not a helper, because each helper
    between a kernel and `task` would compile all the code of `task` again.
    """

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: list) -> IRValue:
        arguments_type, copy = signature.args[-1], cgutils.alloca_once(builder, values[-1].type)
        builder.store(_borrow_arrays(context, builder, arguments_type, values[-1]), copy)
        function = _define_task(context, builder.module, task, arguments_type)
        addresses = [builder.ptrtoint(pointer, I64) for pointer in (function, copy)]
        value_types = *signature.args[:-1], types.int64, types.int64
        _emit_call(context, builder, _sum_tasks, value_types, (*values[:-1], *addresses))
        return context.get_dummy_value()

    def sum_rows(
        _context: object,
        schedule: NumbaType,
        start: NumbaType,
        stop: NumbaType,
        out: NumbaType,
        arguments: NumbaType,
    ) -> tuple[Any, Callable[..., IRValue]]:
        return types.none(schedule, types.int64, types.int64, _VECTOR_TYPE, arguments), lower

    return intrinsic(sum_rows)
