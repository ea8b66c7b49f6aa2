"""Optimizer steps as fused graphs, written once for every backend. Each parameter takes one pass over its memory."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from teletensor_proto import dtypes
from teletensor_proto.dtypes import DType
from teletensor_proto.ops.optim import ADAM_FIELDS, SGD_FIELDS

from .graph import CAST, INPUT, SCALAR, Graph, Node
from .interface import Array, Backend, Kernel, Plan, Scratch

Launch: TypeAlias = Callable[[], None]


class _Value:
    """A node of a formula. Arithmetic on it adds nodes."""

    def __init__(self, formula: "_Formula", node: Node) -> None:
        self._formula = formula
        self.dtype = node.dtype
        self.at = len(formula.nodes)
        formula.nodes.append(node)

    def apply(self, kernel: str, *others: "_Value | float") -> "_Value":
        args = [each if isinstance(each, _Value) else self._formula.read(np.array(each, self.dtype)) for each in others]
        return _Value(self._formula, Node(kernel, (self.at, *(arg.at for arg in args)), (args or [self])[-1].dtype))

    def astype(self, dtype: DType) -> "_Value":
        return self if dtype == self.dtype else _Value(self._formula, Node(CAST, (self.at,), dtype))

    def __add__(self, other: "_Value | float") -> "_Value":
        return self.apply("add", other)

    def __sub__(self, other: "_Value | float") -> "_Value":
        return self.apply("subtract", other)

    def __mul__(self, other: "_Value | float") -> "_Value":
        return self.apply("multiply", other)

    def __truediv__(self, other: "_Value | float") -> "_Value":
        return self.apply("divide", other)


class _Formula:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._inputs: list[Array] = []
        self._values: dict[int, _Value] = {}
        self.nodes: list[Node] = []

    def read(self, array: Array) -> _Value:
        if id(array) not in self._values:
            is_scalar = isinstance(array, np.ndarray) and not array.ndim
            self._inputs.append(array)
            self._values[id(array)] = _Value(self, Node(SCALAR if is_scalar else INPUT, (), array.dtype))
        return self._values[id(array)]

    def storing(self, stores: Sequence[tuple[Array, _Value]], skip: Array | None, scratch: Scratch) -> Launch:
        """What stores each value in its array, unless `skip` holds. The arrays have one shape."""
        values = [value.astype(array.dtype) for array, value in stores]
        outputs = [array for array, _ in stores]
        if skip is not None:
            values = [
                self.read(skip).apply("where", self.read(old), new) for old, new in zip(outputs, values, strict=True)
            ]
        plan = _plan(self._backend.plan, Graph(tuple(self.nodes), tuple(value.at for value in values)))
        return functools.partial(plan.run, outputs[0].shape, self._inputs, outputs, (), scratch)


@functools.lru_cache(256)
def _plan(make: Callable[[Graph], Plan], graph: Graph) -> Plan:
    return make(graph)


def _sgd(backend: Backend, scratch: Scratch, skip: Array | None, fields: Sequence[Array]) -> list[Launch]:
    param, buffer, grad, lr, momentum, weight_decay, nesterov = fields
    if not param.size:
        return []
    formula, wide = _Formula(backend), dtypes.widened(param.dtype)
    weights, direction = formula.read(param).astype(wide), formula.read(grad).astype(wide)
    if weight_decay:
        direction = direction + weights * weight_decay
    stores = []
    if momentum and type(buffer) is type(param) and (buffer.shape, buffer.dtype) == (param.shape, wide):
        velocity = formula.read(buffer) * momentum + direction
        stores.append((buffer, velocity))
        direction = direction + velocity * momentum if nesterov else velocity
    stores.append((param, weights - direction * formula.read(lr).astype(wide)))
    return [formula.storing(stores, skip, scratch)]


def _adam(backend: Backend, scratch: Scratch, skip: Array | None, fields: Sequence[Array]) -> list[Launch]:
    param, exp_avg, exp_avg_sq, step, grad, lr, beta1, beta2, eps, l2, decay = fields
    wide = dtypes.widened(param.dtype)
    # What is the same for every element is worked out first, in double precision.
    once = _Formula(backend)
    count, rate = once.read(step) + 1, once.read(lr)
    first, second = (once.read(beta).apply("pow", count) * -1 + 1 for beta in (beta1, beta2))
    root = second.apply("sqrt")
    step_size, floor, shrink = (scratch((), wide) for _ in range(3))
    constants = [(step_size, rate * root / first), (floor, root * eps), (shrink, rate * -decay + 1), (step, count)]
    launches = [once.storing(constants, skip, scratch)]
    if not param.size:
        return launches

    formula = _Formula(backend)
    weights, gradient = formula.read(param).astype(wide), formula.read(grad).astype(wide)
    if l2:
        gradient = gradient + weights * l2
    mean = (gradient - formula.read(exp_avg)) * (1 - beta1) + formula.read(exp_avg)
    square = gradient * gradient * (1 - beta2) + formula.read(exp_avg_sq) * beta2
    change = mean / (square.apply("sqrt") + formula.read(floor)) * formula.read(step_size)
    weights = (weights * formula.read(shrink) if decay else weights) - change
    return [*launches, formula.storing([(exp_avg, mean), (exp_avg_sq, square), (param, weights)], skip, scratch)]


def _kernel(prepare: Callable[..., list[Launch]], width: int) -> Kernel:
    def kernel(backend: Backend, scratch: Scratch, skip: Any, *fields: Array) -> None:
        # A flag in host memory is simply looked at. One on a device is left to the graphs, so as not to wait.
        if isinstance(skip, np.ndarray):
            if skip:
                return
            skip = None
        # All that can run out of memory comes before the first write.
        groups = (fields[start : start + width] for start in range(0, len(fields), width))
        for launch in [launch for group in groups for launch in prepare(backend, scratch, skip, group)]:
            launch()

    return kernel


KERNELS: dict[str, Kernel] = {"sgd_step": _kernel(_sgd, len(SGD_FIELDS)), "adam_step": _kernel(_adam, len(ADAM_FIELDS))}
