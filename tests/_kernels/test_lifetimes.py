"""Numba frees a local array after its last use by name, even if a pointer into it is still live."""

import importlib
import inspect
import pkgutil
import re

import numba
import numpy as np
import pytest
from numba.core import ir
from numba.core.compiler import run_frontend
from numba.core.ir_utils import get_definition, guard
from numba.core.postproc import PostProcessor

from fastml import _kernels
from fastml._kernels.lifetime import keep_alive
from fastml._kernels.packing import align_pointer
from fastml._kernels.vector import offset_pointer

ALLOCATOR = re.compile(r"(empty|zeros|ones|full)(_like)?|arange|argsort|copy|astype|_?allocate_\w+")
POINTER_PRIMITIVES = {"offset_pointer", "cast_to_pointer", "get_address", "carray"}
FORWARDING_OPERATIONS = "copy", "build_tuple", "exhaust_iter", "static_getitem"


def describe_callee(function_ir, call):
    """Return the name of the function in `call`, and whether it returns a pointer."""
    callee = guard(get_definition, function_ir, call.func)
    if not isinstance(callee, ir.Global | ir.FreeVar):
        name = callee.attr if getattr(callee, "op", None) == "getattr" else ""
        return name, name in POINTER_PRIMITIVES
    function = getattr(callee.value, "py_func", None)
    result_type = str(inspect.get_annotations(function).get("return")) if function else ""
    return callee.name, callee.name in POINTER_PRIMITIVES or "Pointer" in result_type


def trace_allocations(function_ir):
    """Return the variables that own each allocation, and those that only point into it."""
    assignments = [a for block in function_ir.blocks.values() for a in block.find_insts(ir.Assign)]
    allocations = []
    for allocation in assignments:
        value = allocation.value
        is_call = getattr(value, "op", None) == "call"
        if not (is_call and ALLOCATOR.fullmatch(describe_callee(function_ir, value)[0])):
            continue
        # An item of the array is a view or a scalar. Only views are passed to pointer functions.
        owners, items, pointers, size = {allocation.target.name}, set(), set(), 0
        while size < (size := len(owners) + len(items) + len(pointers)):
            for assignment in assignments:
                value, target = assignment.value, assignment.target.name
                sources = {variable.name for variable in assignment.list_vars()} - {target}
                operation = "copy" if isinstance(value, ir.Var) else getattr(value, "op", None)
                if operation == "call" and describe_callee(function_ir, value)[1]:
                    owners |= sources & items
                    if sources & (owners | pointers):
                        pointers.add(target)
                elif operation in FORWARDING_OPERATIONS and sources & pointers:
                    pointers.add(target)
                elif operation in ("copy", "build_tuple") and sources & owners:
                    owners.add(target)
                elif operation in (*FORWARDING_OPERATIONS, "getitem") and sources & (
                    owners | items
                ):
                    items.add(target)
        allocations.append((allocation.loc.line, owners, pointers))
    return allocations


def find_dangling_pointers(function):
    """Return the lines of the allocations that are freed while a pointer into them is live."""
    function_ir = run_frontend(function)
    PostProcessor(function_ir).run()
    lifetime, allocations = function_ir.variable_lifetime, trace_allocations(function_ir)
    lines = set()
    for label, block in function_ir.blocks.items():
        successors = [successor for successor, _ in lifetime.cfg.successors(label)]
        live = set().union(*(lifetime.livemap[successor] for successor in successors))
        for statement in reversed(block.body):
            names = [variable.name for variable in statement.list_vars()]
            if isinstance(statement, ir.Assign):
                live.discard(statement.target.name)
                names.remove(statement.target.name)
            live.update(names)
            lines |= {
                line
                for line, owners, pointers in allocations
                if pointers.intersection(names) and not live & owners
            }
    return sorted(lines)


def list_allocating_functions():
    functions = set()
    for module_info in pkgutil.walk_packages(_kernels.__path__, f"{_kernels.__name__}."):
        for value in vars(importlib.import_module(module_info.name)).values():
            function = getattr(value, "py_func", None)
            if function and any(map(ALLOCATOR.fullmatch, function.__code__.co_names)):
                functions.add(function)
    return functions


def write_after_free():
    workspace = np.empty(16)
    align_pointer(offset_pointer(workspace, 0))[0] = 1.0


def write_after_free_in_loop():
    workspace = np.empty(16)
    first, _ = offset_pointer(workspace, 0), offset_pointer(workspace, 8)
    workspace[0] = 0.0
    for i in range(8):
        first[i] = 1.0


def read_kept_array(size):
    workspace = np.full(size, 1.0)
    pointer = offset_pointer(workspace, 0)
    other = np.full(size, 2.0)  # would reuse the memory of a freed `workspace`
    total = pointer[0] + other.sum()
    keep_alive(workspace)
    return total


@pytest.mark.parametrize("function", [write_after_free, write_after_free_in_loop])
def test_a_dangling_pointer_is_found(function):
    assert find_dangling_pointers(function) == [function.__code__.co_firstlineno + 1]


def test_keep_alive_defers_the_deallocation():
    assert not find_dangling_pointers(read_kept_array)
    assert numba.njit(read_kept_array)(100) == 201.0


def test_no_kernel_uses_a_pointer_into_a_freed_array():
    functions = list_allocating_functions()
    assert len(functions) > 50
    dangling = {f"{f.__module__}.{f.__name__}": find_dangling_pointers(f) for f in functions}
    assert not {name: lines for name, lines in dangling.items() if lines}
