"""This module makes an exported model refuse the input sizes for which its trace does not hold.

A trace takes one branch of each `if` on a size. A .pt2 file checks only each size's range, and an
ONNX file not even that, so either would otherwise answer by the wrong branch.
"""

import math
import operator
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from typing import Any

import sympy
import torch
from torch import SymInt, Tensor, fx
from torch.export import ExportedProgram
from torch.utils._sympy.numbers import int_oo

Condition = Any  # a SymPy expression that is true or false
_TORCH = Path(torch.__file__).parent


def _remainder(op: Callable[..., Any], a: Any, b: Any) -> Any:
    return op("Sub", a, op("Mul", b, op("Floor", op("Div", a, b))))


# The functions in a condition, by class name: each in Python, and in ONNX. There `op` adds a node,
# and all numbers are doubles.
_FUNCTIONS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "Add": (operator.add, lambda op, a, b: op("Add", a, b)),
    "Mul": (operator.mul, lambda op, a, b: op("Mul", a, b)),
    "Pow": (operator.pow, lambda op, a, b: op("Pow", a, b)),
    "Max": (torch.sym_max, lambda op, a, b: op("Max", a, b)),
    "Min": (torch.sym_min, lambda op, a, b: op("Min", a, b)),
    "FloorDiv": (operator.floordiv, lambda op, a, b: op("Floor", op("Div", a, b))),
    "Mod": (operator.mod, _remainder),
    "PythonMod": (operator.mod, _remainder),
    "IntTrueDiv": (operator.truediv, lambda op, a, b: op("Div", a, b)),
    "FloatTrueDiv": (operator.truediv, lambda op, a, b: op("Div", a, b)),
    "ToFloat": (torch.sym_float, lambda op, a: a),
    "TruncToInt": (math.trunc, lambda op, a: op("Mul", op("Sign", a), op("Floor", op("Abs", a)))),
    "Equality": (operator.eq, lambda op, a, b: op("Equal", a, b)),
    "Unequality": (operator.ne, lambda op, a, b: op("Not", op("Equal", a, b))),
    "StrictLessThan": (operator.lt, lambda op, a, b: op("Less", a, b)),
    "StrictGreaterThan": (operator.gt, lambda op, a, b: op("Greater", a, b)),
    "LessThan": (operator.le, lambda op, a, b: op("LessOrEqual", a, b)),
    "GreaterThan": (operator.ge, lambda op, a, b: op("GreaterOrEqual", a, b)),
}


@dataclass(frozen=True)
class _Axis:
    """This records which input tensor and axis a symbolic size in an exported graph refers to."""

    tensor: int  # which of the input tensors
    dim: int
    size: SymInt


class SizeChecks:
    """This finds the input sizes that a traced model is valid for, and adds checks for them.

    Attributes:
        branches: Those that the model's own code tested. PyTorch's operators test many more while
            they are traced, but choose anew when they run.
        declared: Those that a .pt2 file checks by itself: ranges, and sizes that must be equal.
        fixed: That each size but the batch's is the example's.
    """

    def __init__(self, program: ExportedProgram, not_one: Collection[int]) -> None:
        """Find a program's conditions. The first input may not have size 1 on the axes given."""
        names = program.graph_signature.user_inputs
        given = (each for each in program.graph.find_nodes(op="placeholder") if each.name in names)
        self._inputs = [each for each in given if isinstance(each.meta["val"], Tensor)]
        self._axes = {
            size.node._expr: _Axis(number, dim, size)  # the symbol that it had at first
            for number, node in enumerate(self._inputs)
            for dim, size in enumerate(node.meta["val"].shape)
            if isinstance(size, SymInt)
        }
        shapes = self._inputs[0].meta["val"].fake_mode.shape_env
        own = (each.expr for each in shapes.guards if _is_outside_torch(each.sloc.framework_loc))
        self.branches = self._checkable(map(shapes.replace, own))
        for symbol, axis in self._axes.items():
            self.branches += [sympy.Ne(symbol, 1)] * (not axis.tensor and axis.dim in not_one)

        declared = [sympy.Eq(symbol, axis.size.node.expr) for symbol, axis in self._axes.items()]
        for size, sizes in program.range_constraints.items():
            if size.free_symbols <= self._axes.keys():  # the others depend on the inputs' values
                declared += [size >= sizes.lower] if sizes.lower > 2 else []
                declared += [size <= sizes.upper] if sizes.upper != int_oo else []
        self.declared = self._checkable(declared)
        self.fixed = self._as_in_example(key for key, axis in self._axes.items() if axis.dim)

    def add_to_program(self, program: ExportedProgram) -> None:
        """Make an exported program fail on input sizes for which its traced branches are wrong."""
        graph, aten = program.graph, torch.ops.aten

        def op(function: Callable[..., Any], *args: Any) -> fx.Node:
            node: fx.Node = graph.call_function(function, args)
            node.meta["val"] = function(*fx.map_arg(args, lambda each: each.meta["val"]))
            return node

        def value_of(expression: Any) -> Any:
            if expression.is_Number:
                return int(expression) if expression.is_Integer else float(expression)
            if axis := self._axes.get(expression):
                return op(aten.sym_size.int, self._inputs[axis.tensor], axis.dim)
            function, _ = _FUNCTIONS[type(expression).__name__]
            return _applied(partial(op, function), map(value_of, expression.args))

        with graph.inserting_before(next(each for each in graph.nodes if each.op != "placeholder")):
            for condition in self.branches:
                check = value_of(condition), self._refusal(condition)
                graph.call_function(aten._assert_scalar.default, check).meta["val"] = None
        program.graph_module.recompile()

    def add_to_onnx(self, graph: Any, conditions: Iterable[Condition]) -> None:
        """Make an ONNX graph fail on inputs whose sizes break any of the conditions.

        ONNX has no assertion. So a lookup goes out of bounds, in a node whose name gives the cause,
        and the outputs depend on it, so that no optimiser removes it.
        """
        from onnxscript import ir

        def op(kind: str, *inputs: Any, name: str | None = None, **attributes: Any) -> Any:
            graph.append(node := ir.node(kind, inputs, attributes, name=name))
            node.outputs[0].name = f"size_check_{len(graph)}"
            return node.outputs[0]

        def constant(value: Any, dtype: Any = ir.DataType.INT64) -> Any:
            return op("Constant", value=ir.tensor(value, dtype))

        def value_of(expression: Any) -> Any:
            if expression.is_Number:
                return constant(float(expression), ir.DataType.DOUBLE)
            if axis := self._axes.get(expression):
                size = op("Gather", op("Shape", graph.inputs[axis.tensor]), constant(axis.dim))
                return op("Cast", size, to=ir.DataType.DOUBLE)
            _, function = _FUNCTIONS[type(expression).__name__]
            return _applied(partial(function, op), map(value_of, expression.args))

        zeros = []
        for condition in dict.fromkeys(conditions):
            index = op("Cast", op("Not", value_of(condition)), to=ir.DataType.INT64)
            name = f"{self._refusal(condition)} ({index.name})"  # no two nodes may share one
            zeros.append(op("Gather", constant([0]), index, name=name))
        for number, output in enumerate(list(graph.outputs)) if zeros else ():
            shape = reduce(partial(op, "Add"), zeros, op("Shape", output))
            graph.outputs[number] = checked = op("Reshape", output, shape, allowzero=1)
            checked.name, output.name = output.name, checked.name
            checked.type, checked.shape = output.type, output.shape

    def _checkable(self, conditions: Iterable[Condition]) -> list[Condition]:
        """Replace each size condition that an export cannot test with the example's exact sizes."""
        found = []
        for condition in (each for each in conditions if each.free_symbols):
            functions = {type(x).__name__ for x in sympy.preorder_traversal(condition) if x.args}
            is_known = condition.free_symbols <= self._axes.keys()
            if is_known and functions <= _FUNCTIONS.keys():
                found.append(condition)
            else:
                found += self._as_in_example(condition.free_symbols if is_known else self._axes)
        return found

    def _as_in_example(self, symbols: Iterable[Any]) -> list[Condition]:
        return [sympy.Eq(symbol, self._axes[symbol].size.node.hint) for symbol in symbols]

    def _refusal(self, condition: Condition) -> str:
        names = {
            symbol: sympy.Symbol(f"inputs[{axis.tensor}].size({axis.dim})")
            for symbol, axis in self._axes.items()
        }
        return f"This model was exported only for {condition.xreplace(names)}"


def _applied(function: Callable[..., Any], arguments: Iterable[Any]) -> Any:
    """Apply a function to a single argument, or fold it over several, two at a time."""
    first, *others = arguments
    return reduce(function, others, first) if others else function(first)


def _is_outside_torch(frame: Any) -> bool:
    return hasattr(frame, "filename") and not Path(frame.filename).is_relative_to(_TORCH)
