"""What does not run on shards says so, and never gives another answer."""

import inspect
import operator
import pickle

import numpy as np
import pytest

import teletensor as tt
from tests.sharded.support import DEVICES, says_gather, values_of
from tests.support.arrays import assert_close

# Symmetric and positive definite, so that most functions take it.
MATRIX = np.array([[0.9, 0.1, 0.2], [0.1, 0.8, 0.3], [0.2, 0.3, 0.7]], np.float32)
# The tensor is "x", and "t" is always an ordinary one.
ARGUMENTS = [("x",), ("x", "x"), ("x", "t"), ("t", "x"), ("x", 1), (["x", "x"],), ("x", (3, 3)), ("t", "x", "x")]
NOT_COMPARABLE = {"empty_like", "dropout", "normal", "uniform", "permutation"}


def _functions():
    for module in (tt, tt.linalg, tt.fft, tt.random, tt.nn.functional):
        members = (getattr(module, name) for name in module.__all__)
        yield from (each for each in members if inspect.isfunction(each) and _takes_tensors(each))
    yield from (_method(name) for name in dir(tt.Tensor) if name[0] != "_" and _gives_a_tensor(name))


def _takes_tensors(function):
    first = next(iter(inspect.signature(function).parameters.values()), None)
    return first is not None and any(word in str(first.annotation) for word in ("Tensor", "Operand"))


def _gives_a_tensor(name):
    member = getattr(tt.Tensor, name, None)
    return inspect.isfunction(member) and "Tensor" in str(inspect.signature(member).return_annotation)


def _method(name):
    def method(x, *args):
        return getattr(x, name)(*args)

    method.__name__ = name
    return method


def _filled(pattern, **tensors):
    return [_filled(each, **tensors) if isinstance(each, list) else tensors.get(each, each) for each in pattern]


def test_every_public_function_gives_the_ordinary_result_or_says_to_gather():
    whole, x = tt.asarray(MATRIX, device="cpu:0"), tt.shard(MATRIX, 0, DEVICES)
    labels, results, refused, wrong = [], [], 0, []
    for function in _functions():
        # With a second argument these would work in place.
        for pattern in ARGUMENTS[:1] if function.__name__ in ("relu", "silu") else ARGUMENTS:
            label = f"{function.__name__}{pattern}"
            try:
                expected = function(*_filled(pattern, x=whole, t=whole))
            except (tt.TeletensorError, TypeError, AttributeError):
                continue
            try:
                actual = function(*_filled(pattern, x=x, t=whole))
            except Exception as error:
                refused += 1
                if not (isinstance(error, tt.TeletensorError) and "gather() it first" in str(error)):
                    wrong.append(f"{label}: {error!r}")
                continue
            if not isinstance(expected, tt.Tensor):
                if repr(actual) != repr(expected):
                    wrong.append(f"{label}: {actual!r}")
            elif function.__name__ not in NOT_COMPARABLE:
                labels.append(label)
                results += [actual, expected]

    assert wrong == []
    assert min(refused, len(labels)) > 150
    values = values_of(results)
    for label, actual, expected in zip(labels, values[::2], values[1::2], strict=True):
        assert_close(actual, expected, label)


@pytest.mark.parametrize(
    "use",
    [
        *("x[0]", "operator.setitem(x, 0, 1)", "list(x)", "1 in x", "bool(x)", "float(x)", "x.T", "x.tolist()"),
        *("x.to('cpu:0')", "operator.imatmul(x, t)", "operator.iadd(t, x)", "t.copy_(x)", "t[x > 0]", "t[[x]]"),
        *("np.asarray(x)", "np.sum(x)", "np.cbrt(x)", "np.add.reduce(x)", "np.add(x, 1, out=MATRIX.copy())"),
        *("np.concatenate([t, x])", "tt.asarray(x)", "tt.asarray([x, x])", "np.from_dlpack(x)", "pickle.dumps(x)"),
        *("tt.read([x])", "tt.save(path, x)", "tt.save(path, {'x': x})", "session.publish('x', x)", "x.backward()"),
        *("tt.nn.Linear(3, 2)(x)", "tt.nn.Parameter(x)", "tt.all_reduce(x)", "tt.compile(lambda x: x + 1)(x)"),
        "tt.testing.assert_close(x, t)",
    ],
)
def test_any_other_use_says_to_gather(use, session, tmp_path):
    names = {"x": tt.shard(MATRIX, 0, DEVICES), "t": tt.asarray(MATRIX), "path": tmp_path / "x", "session": session}
    with says_gather():
        eval(use, {"tt": tt, "np": np, "operator": operator, "pickle": pickle, "MATRIX": MATRIX, **names})
    names["x"].free()  # NumPy never lets go of an operand whose `reduce` has raised


def test_a_refusal_names_the_function_that_was_called():
    x = tt.shard(MATRIX, 0, DEVICES)
    for function in (tt.sort, tt.tril, tt.softmax, tt.linalg.inv):
        with says_gather(f"{function.__name__}: "):
            function(x)
    with pytest.raises(AttributeError, match="no attribute 'shrads'"):
        _ = x.shrads
