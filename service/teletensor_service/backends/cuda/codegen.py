"""A Graph as the C++ struct that `include/elementwise.cuh` and `include/reduce.cuh` run."""

from teletensor_proto import dtypes
from teletensor_proto.dtypes import Kind

from ..graph import CAST, INPUT, SCALAR, Graph, Node
from .program import c_type
from .walk import scalar_width

# Each is a function in the namespace `op` of real.cuh or complex.cuh.
FUNCTIONS = frozenset(
    {
        *("add", "subtract", "multiply", "divide", "floor_divide", "remainder", "pow", "maximum", "minimum"),
        *("negative", "positive", "abs", "sign", "square", "floor", "ceil", "trunc", "round"),
        *("reciprocal", "sqrt", "exp", "expm1", "log", "log1p", "log2", "log10", "erf", "gelu", "gelu_tanh"),
        *("sin", "cos", "tan", "asin", "acos", "atan", "atan2"),
        *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
        *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
        *("isnan", "isinf", "isfinite", "logical_and", "logical_or", "logical_xor", "logical_not"),
        *("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_invert", "where"),
        *("bitwise_left_shift", "bitwise_right_shift", "conj", "real", "imag"),
        *("hypot", "logaddexp", "copysign", "nextafter", "signbit"),
    }
)
# They work on bits, so half precision is not widened for them.
_IN_OWN_DTYPE = frozenset({"copysign", "nextafter", "signbit"})


def array_count(graph: Graph) -> int:
    """The outputs and then the inputs; but at least 1, since C++ has no empty arrays."""
    return max(len(graph.outputs) + sum(node.kernel == INPUT for node in graph.nodes), 1)


def scalar_word_count(graph: Graph) -> int:
    return sum(scalar_width(node.dtype) for node in graph.nodes if node.kernel == SCALAR)


def function_header(graph: Graph) -> str:
    return "complex" if any(dtypes.kind_of(node.dtype) is Kind.COMPLEX for node in graph.nodes) else "real"


def graph_struct(graph: Graph) -> str:
    fields: list[str] = []
    loads: list[str] = []
    steps: list[str] = []
    word = 0
    for number, node in enumerate(graph.nodes):
        kind = c_type(node.dtype)
        if node.kernel == INPUT:
            fields.append(f"{kind} v{number};")
            loads.append(f"load<{kind}>(cursor.at[{len(graph.outputs) + len(loads)}])")
            value = f"inputs.v{number}"
        elif node.kernel == SCALAR:
            value = f"scalar<{kind}>(scalars + {word})"
            word += scalar_width(node.dtype)
        else:
            value = f"cast<{kind}>({_computed(node)})"
        steps.append(f"const {kind} v{number} = {value};")
    steps += (f"store(cursor.at[{array}], v{number:d});" for array, number in enumerate(graph.outputs))
    if graph.reduction:
        steps.append(f"return v{graph.reduction.source:d};")
    return "\n".join(
        (
            "struct Graph {",
            f"    static constexpr int ARRAYS = {array_count(graph)}, SCALAR_WORDS = {word};",
            "    using Element = Cursor<ARRAYS>;",
            f"    struct Inputs {{ {' '.join(fields)} }};",
            f"    static DEVICE Inputs fetch(const Element& cursor) {{ return {{{', '.join(loads)}}}; }}",
            "    static DEVICE auto apply(Words scalars, const Element& cursor, const Inputs& inputs) {",
            *(f"        {step}" for step in steps),
            "    }",
            "};",
        )
    )


def _computed(node: Node) -> str:
    if node.kernel == CAST:
        return f"v{node.args[0]:d}"
    if node.kernel not in FUNCTIONS:
        raise ValueError(f"there is no CUDA kernel for {node.kernel!r}")
    argument = "v{:d}" if node.kernel in _IN_OWN_DTYPE else "widen(v{:d})"
    return f"op::{node.kernel}({', '.join(map(argument.format, node.args))})"
