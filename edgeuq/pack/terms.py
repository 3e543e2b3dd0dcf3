"""Writing float32 arithmetic into a graph as one would write it in NumPy.

Browsers' and phones' builds of ONNX Runtime have few float64 kernels, so none is used.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from edgeuq.arrays import Array
from edgeuq.graph.edit import Builder, producer

TINY = float(np.finfo(np.float32).tiny)
_SERIES_BELOW = 0.1
_END = 2**31 - 1


@dataclass(frozen=True, eq=False)
class Term:
    """A value of the graph. A reduction keeps its axes, so that its result broadcasts."""

    build: Builder
    value: ir.Value

    def op(self, op_type: str, *others: Any, **attributes: Any) -> "Term":
        return self._node(op_type, self, *others, **attributes)

    def _node(self, op_type: str, *inputs: Any, **attributes: Any) -> "Term":
        return Term(self.build, self.build(op_type, *map(_operand, inputs), **attributes))

    def constant(self, values: Array | float) -> "Term":
        return Term(self.build, self.build.constant(_operand(values)))

    def __add__(self, other: "Operand") -> "Term":
        return self.op("Add", other)

    def __sub__(self, other: "Operand") -> "Term":
        return self.op("Sub", other)

    def __rsub__(self, other: float) -> "Term":
        return self._node("Sub", other, self)

    def __mul__(self, other: "Operand") -> "Term":
        return self.op("Mul", other)

    def __truediv__(self, other: "Operand") -> "Term":
        return self.op("Div", other)

    def __rtruediv__(self, other: float) -> "Term":
        return self._node("Div", other, self)

    def __neg__(self) -> "Term":
        return 0.0 - self  # unlike negation, this never gives -0.0

    # mypy fears an array on the left of these, where none ever is.
    def __lt__(self, other: "Operand") -> "Term":  # type: ignore[misc]
        return self.op("Less", other)

    def __gt__(self, other: "Operand") -> "Term":  # type: ignore[misc]
        return self.op("Greater", other)

    def __le__(self, other: "Operand") -> "Term":  # type: ignore[misc]
        return self.op("LessOrEqual", other)

    def __ge__(self, other: "Operand") -> "Term":  # type: ignore[misc]
        return self.op("GreaterOrEqual", other)

    def __and__(self, other: "Term") -> "Term":
        return self.op("And", other)

    def __or__(self, other: "Term") -> "Term":
        return self.op("Or", other)

    def __invert__(self) -> "Term":
        return self.op("Not")

    def choose(self, if_true: "Operand", if_false: "Operand") -> "Term":
        """Between floats only: ONNX Runtime has no Where for bool."""
        return self.op("Where", if_true, if_false)

    def at_least(self, floor: "Operand") -> "Term":
        return self.op("Max", floor)

    def at_most(self, ceiling: "Operand") -> "Term":
        return self.op("Min", ceiling)

    def exp(self) -> "Term":
        return self.op("Exp")

    def log(self) -> "Term":
        """Finite at 0."""
        return self.at_least(TINY).op("Log")

    def log1p(self) -> "Term":
        """log(1 + x) divided by what the sum kept of x cancels the sum's rounding."""
        total = self + 1.0
        kept = total - 1.0
        return kept.op("Equal", 0.0).choose(self, total.log() * (self / kept))

    def divergence(self) -> "Term":
        """(1 + x) log(1 + x) - x, which for a small x would be lost in its own rounding."""
        series = self * (-1 / 42) + 1 / 30
        for power in (5, 4, 3, 2):
            series = self * series + (-1) ** power / (power * (power - 1))
        direct = (self + 1.0) * (self + 1.0).log() - self
        return (self.op("Abs") < _SERIES_BELOW).choose(self * self * series, direct)

    def sum(self, *axes: int) -> "Term":
        return self.op("ReduceSum", list(axes))

    def mean(self, *axes: int) -> "Term":
        return self.op("ReduceMean", list(axes))

    def max(self, *axes: int) -> "Term":
        return self.op("ReduceMax", list(axes))

    def variance(self, axis: int) -> "Term":
        offsets = self - self.mean(axis)
        return (offsets * offsets).mean(axis)

    def log_sum_exp(self, axis: int) -> "Term":
        largest = self.max(axis)
        return largest + (self - largest).exp().sum(axis).log()

    def part(self, axis: int, start: int, stop: int = _END) -> "Term":
        return self.op("Slice", [start], [stop], [axis])

    def cast(self, dtype: ir.DataType = ir.DataType.FLOAT) -> "Term":
        return self.op("Cast", to=int(dtype))

    def one_hot_of_largest(self, width: int) -> "Term":
        """Over the last axis; of equal values, the first."""
        return self.op("ArgMax", axis=-1).op("Equal", list(range(width)))

    def sorted(self, width: int, *, descending: bool = False) -> tuple["Term", "Term"]:
        """The values and their positions, over the last axis."""
        values = self.op("TopK", [width], largest=int(descending))
        node = producer(values.value)
        node.resize_outputs(2)
        node.outputs[1].name = self.build.fresh_name("positions")
        return values, Term(self.build, node.outputs[1])


Operand = Term | Array | float


def _operand(item: Any) -> Any:
    """A list of ints stays one, for the builder to make int64."""
    if isinstance(item, Term):
        return item.value
    if isinstance(item, float) or (isinstance(item, np.ndarray) and item.dtype.kind == "f"):
        with np.errstate(over="ignore"):
            return np.array(item, np.float32, order="C")
    return item
