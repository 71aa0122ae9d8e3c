"""The pickle format: public class names, and versioned states that are plain dicts."""

import inspect
import linecache
import sys
from dataclasses import is_dataclass
from functools import cache
from types import UnionType
from typing import Any, get_args

from .migration import FORMAT_VERSION, State, list_fastml_bases, migrate_state


@cache
def _find_record_fields(cls: type) -> dict[str, type]:
    """Return the attributes of `cls` that are annotated as a private dataclass or named tuple."""
    return {
        name: member
        for base in list_fastml_bases(cls)
        for name, annotation in inspect.get_annotations(base).items()
        for member in (get_args(annotation) if isinstance(annotation, UnionType) else [annotation])
        if isinstance(member, type)
        and (is_dataclass(member) or hasattr(member, "_fields"))
        and member.__module__.startswith("fastml.")  # that of a public class is "fastml"
    }


def _encode_fields(instance: Any) -> State:
    """Return the attributes of `instance`, with each private record as a dict of its fields."""
    cls: type = type(instance)
    fields = instance._asdict() if issubclass(cls, tuple) else dict(vars(instance))
    for name, record_type in _find_record_fields(cls).items():
        if isinstance(fields.get(name), record_type):
            fields[name] = _encode_fields(fields[name])
    return fields


def _decode_fields(cls: type, fields: State) -> State:
    """Invert `_encode_fields` for an instance of `cls`."""
    return fields | {
        name: record_type(**_decode_fields(record_type, fields[name]))
        for name, record_type in _find_record_fields(cls).items()
        if isinstance(fields.get(name), dict)
    }


def publish_class(cls: type) -> None:
    """Make pickles reference `cls` as ``fastml.<name>``, which outlives a move of its file.

    `inspect` then looks for its source in the package's ``__init__.py``, so the defining file is
    appended to the cached lines of that file.
    """
    package_path, path = (str(sys.modules[name].__file__) for name in ("fastml", cls.__module__))
    package_lines = linecache.getlines(package_path)
    line_number = len(package_lines) + vars(cls).get("__firstlineno__", 1)
    # An entry with an mtime of None is never invalidated.
    linecache.cache[package_path] = 0, None, package_lines + linecache.getlines(path), package_path
    cls.__module__ = "fastml"  # which deletes __firstlineno__
    cls.__firstlineno__ = line_number  # type: ignore[attr-defined]


class Versioned:
    """Base of every public class that can be pickled.

    An attribute that is annotated as a private dataclass or named tuple is stored as a dict, so
    pickles reference only public names. Its name and its fields' names are the stored format.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__module__.startswith("fastml.") and cls.__name__ in sys.modules["fastml"].__all__:
            publish_class(cls)

    def __getstate__(self) -> State:
        return {**_encode_fields(self), "_format_version": FORMAT_VERSION}

    def __setstate__(self, state: State) -> None:
        vars(self).update(_decode_fields(type(self), migrate_state(type(self), state)))
