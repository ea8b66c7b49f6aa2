"""Asks torch.export for a graph that writes to nothing, and in which the ops of our table are whole."""

import contextlib
import copy
import operator
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from teletensor_proto.errors import ArgumentError

from .aten import LOWERINGS

DATA_DEPENDENT = "control flow that depends on data"
# Export patches PyTorch for the whole process while it runs.
lock = threading.RLock()


def name_of(op: Any) -> str:
    """An ATen op's name in the table."""
    return str(op).removeprefix("aten.").removesuffix(".default")


def export(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any) -> Any:
    with lock, _explained(), torch.enable_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # PyTorch's, about its own code
        exported = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False)
        buffers = set(exported.graph_signature.inputs_to_buffers)
        for graph_module in exported.graph_module.modules():
            _detach_what_no_grad_reads(graph_module, buffers)
        decompositions = torch.export.default_decompositions()
        for op in [op for op in decompositions if name_of(op) in LOWERINGS]:
            del decompositions[op]
        return exported.run_decompositions(decompositions)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except ArgumentError:
        raise
    except GuardOnDataDependentSymNode as error:
        line = next((line.strip() for line in str(error).splitlines() if line.startswith("Caused by:")), "")
        raise ArgumentError(
            f"the module has {DATA_DEPENDENT}, which an exported graph cannot hold; use torch.where, or move the "
            f"branch out of the module. {line}".strip()
        ) from error
    except Exception as error:
        advice = "; give example_kwargs={'use_cache': False}" if "Cache'> in output" in str(error) else ""
        raise ArgumentError(f"torch.export cannot export the module{advice}: {error}") from error


def _detach_what_no_grad_reads(graph_module: Any, buffers: set[str]) -> None:
    """Decomposing forgets `torch.no_grad()`, and gradients would then flow where PyTorch stops them."""
    graph = graph_module.graph
    for node in list(graph.nodes):
        if str(node.target) == "wrap_with_set_grad_enabled" and not node.args[0]:
            _, body, *operands = node.args
            inner = getattr(graph_module, body.target).graph
            for at, placeholder in enumerate(inner.find_nodes(op="placeholder")):
                operand = operands[at]
                if not isinstance(value := operand.meta.get("val"), torch.Tensor) or not value.is_floating_point():
                    continue
                if operand.name not in buffers and _is_written(placeholder):
                    raise ArgumentError(
                        f"the module writes to {operand.name} under torch.no_grad(), which is no buffer"
                    )
                with graph.inserting_before(node):
                    operands[at] = graph.call_function(torch.ops.aten.detach.default, (operand,))
                operands[at].meta = dict(operand.meta)
            node.args = (False, body, *operands)
    graph_module.recompile()


def _is_written(node: Any) -> bool:
    """Itself, or through a view."""
    for user in node.users:
        schema = getattr(user.target, "_schema", None)
        alias = schema.arguments[0].alias_info if schema and user.args and user.args[0] is node else None
        if (alias and alias.is_write) or ((alias or user.target is operator.getitem) and _is_written(user)):
            return True
    return False


def hollow_copy(module: Any) -> Any:
    """A copy that can be exported later. Export reads no weights, so these are memory that is never touched."""
    stand_ins = {id(x): torch.nn.Parameter(torch.empty_like(x), x.requires_grad) for x in module.parameters()}
    try:
        return copy.deepcopy(module, stand_ins)
    except Exception:  # such as a module that holds a lock
        return module
