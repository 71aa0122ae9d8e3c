"""The disk cache of compiled kernels. This is the only module that uses Numba's cache API."""

import hashlib
import os
import pickle
import re
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, serialize
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys
from numba.core.sigutils import normalize_signature
from numba.misc.appdirs import user_cache_dir

from . import cpu

_PACKAGE_DIRECTORY = Path(__file__).parent
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_IMPORT_STATEMENT = re.compile(rb"^ *(?:from|import) (?:.*\([^)]*|.*)", re.MULTILINE)

# Read at import, so that a process which outlives an upgrade cannot store its old code under
# the digest of the new sources.
_SOURCES = {path: path.read_bytes() for path in sorted(_PACKAGE_DIRECTORY.rglob("*.py"))}


@cache
def _find_imported_files(path: Path) -> set[Path]:
    """Return every kernel file whose stem occurs in an import statement of `path`."""
    words = set(re.findall(rb"\w+", b" ".join(_IMPORT_STATEMENT.findall(_SOURCES[path]))))
    return {other for other in _SOURCES if other.stem.encode() in words}


@cache
def _compute_source_digest(path: Path) -> str:
    """Hash `path` and its transitive imports. Numba's own key covers only the defining file."""
    dependencies, pending = set(), {path}
    while pending:
        dependencies |= pending
        pending = set().union(*map(_find_imported_files, pending)) - dependencies
    return hashlib.sha256(b"".join(_SOURCES[each] for each in sorted(dependencies))).hexdigest()


def _list_directories() -> list[Path]:
    """Return the cache directories in search order. Read-only directories are searched too."""
    if numba.config.CACHE_DIR:
        return [Path(numba.config.CACHE_DIR, "fastml")]
    user_directory = Path(user_cache_dir("fastml", False))  # relative if there is no home
    return [_PACKAGE_DIRECTORY / "__pycache__", *[user_directory] * user_directory.is_absolute()]


def find_writable_directory() -> Path:
    """Return the directory for new builds, or raise OSError if none is writable."""
    for directory in _list_directories():
        with suppress(OSError):
            directory.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=directory).close()
            return directory
    directories = " or ".join(map(str, _list_directories()))
    raise OSError(
        f"Cannot store kernels in {directories}. Set NUMBA_CACHE_DIR to a writable directory."
    )


def _read_build(path: Path) -> Any:
    """Return the reduced `CompileResult` stored in `path`, or None if it is missing or corrupt."""
    with suppress(OSError):
        content = path.read_bytes()
        checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        if hashlib.sha256(payload).digest() == checksum:
            return pickle.loads(payload)
    return None


def _write_build(path: Path, build: Any) -> None:
    """Write a SHA-256 checksum and the pickled build atomically."""
    payload, temporary_path = serialize.dumps(build), path.with_name(f"{uuid.uuid4().hex}.tmp")
    try:
        temporary_path.write_bytes(hashlib.sha256(payload).digest() + payload)
        os.replace(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)


@cache
def read_stored_signature(path: Path) -> tuple[Any, tuple[Any, ...]]:
    """Return the kernel or callback function of a build file, and its argument types."""
    _, descriptor, _, signature, *_ = _read_build(path)
    return getattr(import_module(descriptor.modname), descriptor.qualname), signature.args


@cache
def _announce_compilation() -> None:
    if sys.stderr and sys.stderr.isatty():
        message = "fastml: compiling kernels for this CPU and input type; later runs reuse them."
        print(message, file=sys.stderr)


class BuildCache(caching.NullCache):
    """The builds of one function, each in a file whose name is a digest of all its inputs.

    Numba's own cache numbers a function's builds in a shared index, so two processes that compile
    different signatures concurrently can load each other's code.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._name, self._source_path = function.__name__, Path(function.__code__.co_filename)

    def _get_file_name(self, signature: Any, cpu_name: str, cpu_features: str) -> str:
        source = self._name, _compute_source_digest(self._source_path)
        target = sys.platform, cpu_name, cpu_features, cpu.VECTOR_BYTES, cpu.TILE_DEPTH
        compiler = sys.implementation.cache_tag, numba.__version__, numba.config.BOUNDSCHECK
        identity = repr((source, tuple(normalize_signature(signature)[0]), target, compiler))
        digest = hashlib.sha256(identity.encode()).hexdigest()[:20]
        return f"{self._source_path.stem}.{self._name}-{digest}.nbc"

    def _list_paths(self, signature: Any, codegen: Any) -> Iterator[Path]:
        if cpu.LEVEL:
            file_name = self._get_file_name(signature, cpu.LEVEL, cpu.LEVELS[cpu.LEVEL])
            yield _PACKAGE_DIRECTORY / "builds" / cpu.LEVEL / file_name  # only a wheel has these
        file_name = self._get_file_name(signature, *codegen.magic_tuple()[1:])
        yield from (directory / file_name for directory in _list_directories())

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        """Return the packaged or cached build for `signature`, or None to have it compiled."""
        if self._source_path not in _SOURCES:  # a frozen application has no sources to key on
            return None
        for path in self._list_paths(signature, target_context.codegen()):
            if build := _read_build(path):
                # Loading needs only the runtime. Numba's cache imports the whole compiler (0.1 s).
                rtsys.initialize(target_context)
                return CompileResult._rebuild(target_context, *build)
        _announce_compilation()
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        """Store a build. After a write error, the next process compiles it again."""
        if self._source_path in _SOURCES and not result.library.has_dynamic_globals:
            file_name = self._get_file_name(signature, *result.codegen.magic_tuple()[1:])
            *fields, environments = result._reduce()
            # Loading an environment imports its module, such as Numba's array library (0.05 s).
            build = *fields, tuple(each for each in environments if each.consts)
            with suppress(OSError):
                _write_build(find_writable_directory() / file_name, build)
