"""Write `api.md` from the docstrings: ``python docs/write_api.py``."""

import inspect
import re
from pathlib import Path

import fastml
import fastml.plot

PAGE_PATH = Path(__file__).with_name("api.md")
_LIST_SECTIONS = ("Parameters", "Attributes", "Returns")


def format_signature(api_object):
    signature = inspect.signature(api_object)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    return str(signature.replace(parameters=parameters, return_annotation=signature.empty))


def format_list_items(section):
    """Yield a Markdown list item for each name and indented description of a numpydoc section."""
    for name, description in re.findall(r"^(\S.*)\n?((?: +.*\n?)*)", section, re.MULTILINE):
        name, _, type_name = name.partition(" : ")
        label = f"`{name}` ({type_name})" if type_name else name
        yield f"- {label}: {' '.join(description.split())}" if description else f"- {label}"


def format_docstring(api_object):
    summary, *sections = re.split(
        r"^(\w+)\n-{3,}\n", inspect.getdoc(api_object), flags=re.MULTILINE
    )
    yield summary.strip()
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        if title in _LIST_SECTIONS:
            yield f"**{title}**\n\n" + "\n".join(format_list_items(body))
        elif title != "Examples":
            yield body.strip()


def format_methods(api_object):
    """Yield a list item for each public method that has a docstring in fastml."""
    for name, method in inspect.getmembers(api_object, inspect.isfunction):
        overrides = [getattr(base, name) for base in api_object.__mro__ if hasattr(base, name)]
        fastml_methods = [
            override
            for override in overrides
            if inspect.isfunction(override) and override.__module__.startswith("fastml")
        ]
        docstrings = [override.__doc__ for override in fastml_methods if override.__doc__]
        if docstrings and not name.startswith("_"):
            summary = " ".join(docstrings[0].split("\n\n")[0].split())
            yield f"- `{name}{format_signature(method)}`: {summary}"


def format_entry(name, api_object):
    yield f"## {name}"
    is_result_class = inspect.isclass(api_object) and not hasattr(api_object, "fit")
    if not is_result_class:
        yield f"`{name}{format_signature(api_object)}`"
    yield from format_docstring(api_object)
    if inspect.isclass(api_object) and (method_list := "\n".join(format_methods(api_object))):
        yield f"**Methods**\n\n{method_list}"


def format_page():
    api_objects = {name: getattr(fastml, name) for name in sorted(fastml.__all__, key=str.lower)}
    api_objects |= {f"plot.{name}": getattr(fastml.plot, name) for name in fastml.plot.__all__}
    blocks = [
        "# API reference",
        "Every name imports from `fastml`. `python docs/write_api.py` writes this page from the"
        " docstrings, and `help` shows them with their examples.",
    ]
    for name, api_object in api_objects.items():
        blocks += format_entry(name, api_object)
    return "\n\n".join(blocks).replace("``", "`") + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(format_page(), encoding="utf-8")
