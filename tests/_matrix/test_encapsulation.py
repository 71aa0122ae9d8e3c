"""Only `_matrix`, and the input conversion in `_data`, may test how X is stored.

Other code asks a `DesignMatrix` for a cost, or registers a kernel with `singledispatch`. Estimators
may also classify the user's own object, since scikit-learn's errors and output types depend on it.
"""

import ast
from pathlib import Path

import pytest

import fastml
from fastml import _matrix

PACKAGE_DIRECTORY = Path(fastml.__file__).parent
FORMAT_CLASSES = {"SparsePoints"} | {
    name for name in _matrix.__all__ if name.endswith("Matrix") and name != "DesignMatrix"
}
INPUT_TESTS = {"issparse", "is_sparse", "sparray", "spmatrix", "DEVICE"}


def list_names(node):
    names = [child.id for child in ast.walk(node) if isinstance(child, ast.Name)]
    return names + [child.attr for child in ast.walk(node) if isinstance(child, ast.Attribute)]


def find_format_tests(source, forbidden_names):
    """Return the line numbers of the calls, comparisons and patterns that test a format."""
    line_numbers = []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Call(func=ast.Name(id="isinstance" | "issubclass"), args=[_, classes]):
                names = list_names(classes)
            case ast.Call(func=function):
                names = INPUT_TESTS.intersection(list_names(function))
            case ast.Compare():
                names = list_names(node)
            case ast.MatchClass(cls=pattern_class):
                names = list_names(pattern_class)
            case _:
                continue
        if forbidden_names.intersection(names):
            line_numbers.append(node.lineno)
    return line_numbers


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("isinstance(X, np.ndarray | SparseMatrix)", [1]),
        ("type(X) is _matrix.DeviceMatrix", [1]),
        ("match X:\n case SparsePoints(): pass", [2]),
        ("sparse.issparse(X)", [1]),
        ("get_input_type(X) == DEVICE", [1]),
        ("DenseMatrix([X]).estimate_cost('product')", []),
        ("run.register(SparseMatrix, run_sparse)", []),
    ],
)
def test_format_tests_are_found(source, expected):
    assert find_format_tests(source, FORMAT_CLASSES | INPUT_TESTS) == expected


def test_no_other_package_tests_the_format():
    violations = {}
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        package = (relative_path := path.relative_to(PACKAGE_DIRECTORY)).parts[0]
        if package not in ("_matrix", "_data"):
            names = FORMAT_CLASSES if package == "estimators" else FORMAT_CLASSES | INPUT_TESTS
            if line_numbers := find_format_tests(path.read_text("utf-8"), names):
                violations[str(relative_path)] = line_numbers
    assert violations == {}
