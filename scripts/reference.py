"""Print docs/reference.md, from the client's public names and the op table."""

import inspect
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import teletensor as tt
from teletensor_proto.ops import OPS, Op
from teletensor_proto.ops.params import REQUIRED

HEAD = """# Reference

`make docs` generates this page. `help(tt.name)` says more about each function.
"""
OPS_HEAD = """
## Ops

These are what [HTTP](http.md), [gRPC](grpc.md) and the [stream](protocol.md) take by name; all other functions are
compositions of them. `x|scalar` may be a number, and `*xs` is one or more tensors. `float_dtype` is the dtype of
integers that become floats. An op marked ¹ takes [string, bytes or dim](strings.md) tensors, and one marked ² writes
in place.

| op | operands | kwargs | gives |
|---|---|---|---|"""


def _row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _call(name: str, function: Callable[..., Any]) -> str:
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def _constructed() -> list[Any]:
    """The classes that a program calls."""
    members = (getattr(module, name) for module in (tt.nn, tt.optim) for name in module.__all__)
    return [tt.GradScaler, *filter(inspect.isclass, members)]


def _table(title: str, members: Iterable[tuple[str, Any]]) -> Iterator[str]:
    yield f"\n## {title}\n\n| name | does |\n|---|---|"
    for name, member in members:
        if inspect.isfunction(member) or isinstance(member, property) or any(member is each for each in _constructed()):
            summary = (inspect.getdoc(member) or "").partition("\n")[0]
            yield _row(f"`{name if isinstance(member, property) else _call(name, member)}`", summary)


def _op_row(op: Op) -> str:
    kwargs = (name if p.default is REQUIRED else f"{name}={json.dumps(p.default)}" for name, p in op.params.items())
    name = f"`{op.name}`{'¹' * bool(op.object_rule)}{'²' * op.writes}"
    return _row(name, ", ".join(op.operands).replace("*", "\\*"), ", ".join(kwargs), op.summary.replace("*", "\\*"))


def _public_modules(module: Any) -> Iterator[Any]:
    yield module
    for name in module.__all__:
        if inspect.ismodule(getattr(module, name)):
            yield from _public_modules(getattr(module, name))


def _attributes(kind: type) -> list[tuple[str, Any]]:
    """Without the names that only raise an AttributeError with advice."""
    return [(name, getattr(kind, name)) for name in dir(kind) if name[0] != "_" and hasattr(kind, name)]


def page() -> str:
    lines = [HEAD.rstrip()]
    for module in _public_modules(tt):
        title = f"`{module.__name__.replace('teletensor', 'tt')}`"
        lines += _table(title, ((name, getattr(module, name)) for name in sorted(module.__all__)))
    for kind in (
        tt.Tensor,
        tt.ShardedTensor,
        tt.Session,
        tt.Compiled,
        tt.Profile,
        tt.nn.Module,
        tt.optim.Optimizer,
        tt.GradScaler,
    ):
        lines += _table(f"`{kind.__name__}`", _attributes(kind))
    return "\n".join((*lines, OPS_HEAD, *(_op_row(OPS[name]) for name in sorted(OPS)), ""))


if __name__ == "__main__":
    print(page(), end="")
