"""The compile policy: the Numba options of kernels, inlined helpers and callbacks."""

import os
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numba
from numba.core import ccallback, codegen, compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher

from .cache import BuildCache, read_stored_signature

# No fastmath: it deletes NaN checks and compensated sums. Kernels fuse and reorder by hand.
_OPTIONS = {"nopython": True, "nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}

if numba.config.DISABLE_JIT:
    raise ImportError(
        "fastml's kernels call LLVM intrinsics, which cannot be interpreted. "
        "Unset the environment variable NUMBA_DISABLE_JIT."
    )

if os.name == "posix":  # a child forked while another thread compiles would wait for it forever
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


class _HelperLibrary(codegen.JITCodeLibrary):
    """LLVM IR that is only linked into a kernel, which optimizes it and generates machine code.

    Numba would do both for each helper too, and so once more for each level of nested calls.
    """

    codegen = SimpleNamespace(set_env=lambda *_: None)  # only a kernel reads its environment

    def _optimize_functions(self, module: Any) -> None:
        """Do as Numba does, except for declarations, which take as long as short definitions."""
        module.data_layout = self._codegen._data_layout
        for function in module.functions:
            if not function.is_declaration:
                manager, builder = self._codegen._function_pass_manager()
                manager.run(function, builder)

    def _optimize_final_module(self) -> None:
        """Inline and simplify if reference counting remains: it is pruned best in small scopes."""
        if "call void @NRT_incref" in str(self._final_module):
            manager, builder = self._codegen._module_pass_manager(opt=0, cost="cheap")
            manager.run(self._final_module, builder)
            self._optimize_functions(self._final_module)

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, _name: str) -> int:
        self._ensure_finalized()
        return 0


class _HelperCompiler(compiler.Compiler):
    def compile_extra(self, func: Callable[..., Any]) -> Any:
        self.state.library = _HelperLibrary(self.state.targetctx.codegen(), func.__qualname__)
        return super().compile_extra(func)


class _Helper(CPUDispatcher):
    def get_call_template(self, args: tuple[Any, ...], kws: dict[str, Any]) -> Any:
        """Compile once for all constant arguments. LLVM propagates them after inlining."""
        return super().get_call_template(tuple(map(numba.types.unliteral, args)), kws)


def _make_helper(function: Callable[..., Any], *, forceinline: bool) -> _Helper:
    options = {**_OPTIONS, "no_cpython_wrapper": True, "forceinline": forceinline}
    return _Helper(function, targetoptions=options, pipeline_class=_HelperCompiler)


class _Kernel(CPUDispatcher):
    @cached_property
    def _helper(self) -> _Helper:
        return _make_helper(self.py_func, forceinline=False)

    @property
    def _numba_type_(self) -> Any:
        """Another kernel calls this one as a helper."""
        return self._helper._numba_type_


def kernel(function: Callable[..., Any]) -> Any:
    """A serial function called from Python, compiled on first use and cached on disk."""
    compiled = _Kernel(function, targetoptions=_OPTIONS)
    compiled._cache = BuildCache(function)
    return compiled


def inline_helper(function: Callable[..., Any]) -> Any:
    """A function that only kernels call; it is inlined into them and stored with them."""
    return _make_helper(function, forceinline=True)


@cache
def compile_callback(function: Callable[..., Any], *argument_types: Any) -> Any:
    """A build of `function` that kernels reach through its `address`.

    Its callers are then compiled once, however many builds of it there are.
    """
    signature = (argument_types, numba.void)
    compiled = ccallback.CFunc(function, signature, {}, {"error_model": "numpy"})
    compiled._cache = BuildCache(function)
    compiled.compile()
    return compiled


def compile_stored_signatures(directory: Path) -> None:
    """Compile, without running it, every build in `directory` for this process's target CPU."""
    for function, argument_types in map(read_stored_signature, directory.glob("*.nbc")):
        if isinstance(function, numba.core.dispatcher.Dispatcher):
            function.compile(argument_types)
        else:
            compile_callback(function, *argument_types)
