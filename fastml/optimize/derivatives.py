"""Reverse-mode differentiation of a traced model into instructions for `run_tape`."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fastml._kernels.cpu import TILE_SIDE
from fastml._kernels.optimize import tape as op

from .tracing import Step

# Constants used by the derivative rules. They are appended to `Trace.constants`.
CONSTANTS = [0.0, 1.0, -1.0, 2 / math.sqrt(math.pi)]


class Tape(NamedTuple):
    """Instructions for `run_tape`. The first `invariant_count` do not depend on the row."""

    code: np.ndarray
    invariant_count: int


class _Graph:
    """An expression graph in topological order, with common subexpressions merged."""

    def __init__(self, constant_count: int) -> None:
        self.node_indices: dict[Step, int] = {}
        self.zero, self.one, self.minus_one, self.erf_scale = (
            self.add_node(op.CONSTANT, constant_count + k, 0) for k in range(len(CONSTANTS))
        )

    def add_node(self, operation: int, a: int, b: int | None = None) -> int:
        if operation == op.MASK and b is not None and self.one in (a, b):
            return b if a == self.one else a
        return self.node_indices.setdefault(
            (operation, a, a if b is None else b), len(self.node_indices)
        )

    def _add_partial_derivatives(
        self, node: int, operation: int, a: int, b: int
    ) -> tuple[int, ...]:
        """Return the nodes for the partial derivatives of `node` with respect to its operands."""
        add_node, one = self.add_node, self.one
        match operation:
            case op.COPY:
                return (one,)
            case op.ADD:
                return one, one
            case op.SUBTRACT:
                return one, self.minus_one
            case op.MULTIPLY | op.MASK:
                return b, a
            case op.DIVIDE:
                reciprocal = add_node(op.DIVIDE, one, b)
                return reciprocal, add_node(op.MULTIPLY, node, self._add_negation(reciprocal))
            case op.SQRT:
                return (add_node(op.DIVIDE, one, add_node(op.ADD, node, node)),)
            case op.EXP:
                return (node,)
            case op.EXPM1:
                return (add_node(op.EXP, a),)
            case op.LOG:
                return (add_node(op.DIVIDE, one, a),)
            case op.LOG1P:
                return (add_node(op.DIVIDE, one, add_node(op.ADD, one, a)),)
            case op.TANH:
                return (add_node(op.SUBTRACT, one, add_node(op.MULTIPLY, node)),)
            case op.SIN:
                return (add_node(op.COS, a),)
            case op.COS:
                return (self._add_negation(add_node(op.SIN, a)),)
            case op.ARCTAN:
                return (add_node(op.DIVIDE, one, add_node(op.ADD, one, add_node(op.MULTIPLY, a))),)
            case op.ERF | op.ERFC:
                gaussian = add_node(op.EXP, self._add_negation(add_node(op.MULTIPLY, a)))
                scale = (
                    self.erf_scale if operation == op.ERF else self._add_negation(self.erf_scale)
                )
                return (add_node(op.MULTIPLY, scale, gaussian),)
        return ()

    def _add_negation(self, a: int) -> int:
        return self.add_node(op.SUBTRACT, self.zero, a)

    def add_adjoints(self, result: int) -> dict[int, int]:
        """Return the node for the derivative of `result` with respect to each of its ancestors."""
        adjoints = {result: self.one}
        for step, node in reversed(list(self.node_indices.items())):
            if node in adjoints:
                for operand, derivative in zip(
                    step[1:], self._add_partial_derivatives(node, *step), strict=False
                ):
                    # MASK defines 0 * inf as 0, for x ** b at x = 0 and for a branch that is not
                    # taken.
                    term = self.add_node(op.MASK, adjoints[node], derivative)
                    previous = adjoints.get(operand)
                    adjoints[operand] = (
                        term if previous is None else self.add_node(op.ADD, previous, term)
                    )
        return adjoints

    def make_tape(self, outputs: list[int]) -> Tape:
        """Return the instructions that compute `outputs` into the first registers."""
        required, varying = set(outputs), set[int]()
        for (operation, a, b), node in reversed(self.node_indices.items()):
            if node in required and operation > op.COLUMN:
                required |= {a, b}
        steps = {node: step for step, node in self.node_indices.items() if node in required}
        for node, (operation, a, b) in steps.items():
            if operation == op.COLUMN or (operation > op.COLUMN and {a, b} & varying):
                varying.add(node)
        order = sorted(steps, key=varying.__contains__)
        first_temporary = len(outputs) + -len(outputs) % TILE_SIDE
        registers = {node: first_temporary + k for k, node in enumerate(order)}
        registers |= {node: k for k, node in enumerate(outputs) if node in varying}
        code = []
        for node in order:
            operation, a, b = steps[node]
            operands = (registers[a], registers[b]) if operation > op.COLUMN else (a, b)
            code.append((operation, registers[node], *operands))
        code += [(op.COPY, k, registers[v], 0) for k, v in enumerate(outputs) if registers[v] != k]
        return Tape(np.array(code, np.int64), len(steps) - len(varying))


@lru_cache(maxsize=128)
def make_gradient_tape(steps: tuple[Step, ...], parameter_count: int, constant_count: int) -> Tape:
    """Return a tape that computes the gradient of the last step, followed by its value."""
    graph = _Graph(constant_count)
    nodes: list[int] = []
    for operation, a, b in steps:
        operands = (nodes[a], nodes[b]) if operation > op.COLUMN else (a, b)
        nodes.append(graph.add_node(operation, *operands))
    adjoints = graph.add_adjoints(nodes[-1])
    params = (graph.add_node(op.PARAMETER, j, 0) for j in range(parameter_count))
    return graph.make_tape([*(adjoints.get(param, graph.zero) for param in params), nodes[-1]])
