import msgpack
import numpy as np
import pytest

from tests.api.callers import MSGPACK, refusal


def step(op, *args, to=None, **kwargs):
    args = [{"tensor": arg} if isinstance(arg, str) else arg for arg in args]
    return {"op": op, "args": args, "kwargs": kwargs, "outputs": [to] if to else []}


def run(http, inputs, ops, outputs):
    answer = http.post("/v1/run", {"inputs": inputs, "ops": ops, "outputs": outputs})
    return {name: tensor["data"] for name, tensor in answer["outputs"].items()}


def test_a_run_returns_the_outputs_that_it_names_and_leaves_nothing(http):
    ops = [step("matmul", "x", "x", to="y"), step("sum", "y", axis=0, to="y"), step("negative", "x", to="unused")]
    outputs = run(http, {"x": {"data": [[1, 2], [3, 4]]}, "spare": {"data": 1}}, ops, ["y", "x"])
    assert outputs == {"y": [22, 32], "x": [[1, 2], [3, 4]]}
    assert http.held() == (0, 0)


def test_a_run_speaks_msgpack_with_data_as_bytes(http):
    x = np.arange(3, dtype="int16")
    inputs = {"x": {"data": x.tobytes(), "shape": [3], "dtype": "int16"}}
    body = msgpack.packb({"inputs": inputs, "ops": [step("square", "x", to="y")], "outputs": ["y"]})
    answer = msgpack.unpackb(
        http.request("POST", "/v1/run", content=body, content_type=MSGPACK, accept=MSGPACK).content
    )
    assert answer == {"outputs": {"y": {"shape": [3], "dtype": "int16", "data": (x * x).tobytes()}}}


def test_a_chain_of_ops_runs_as_one_kernel_without_full_size_temporaries(http):
    x = np.ones(1 << 22, "float32")
    stored = http.create(x)
    ops = [step("multiply", "x", 2, to="y"), step("add", "y", "x", to="y"), step("sum", "y", to="total")]
    kernels = http.stats()["kernels"]
    assert run(http, {"x": {"tensor": stored}}, ops, ["total"]) == {"total": 3 * x.size}
    stats = http.stats()
    assert stats["kernels"] == kernels + 1
    assert stats["peak_bytes"] < 2 * x.nbytes


@pytest.mark.parametrize(
    ("ops", "result"),
    [
        ([step("assign", "x", 9)], [[9] * 3] * 2),
        ([step("slice", "x", key=[0], to="row"), step("assign", "row", 9)], [[9, 9, 9], [3, 4, 5]]),
        ([step("add", "x", 1, to="x")], [[1, 2, 3], [4, 5, 6]]),
    ],
    ids=["write", "write through a view", "last use"],
)
def test_a_run_never_changes_a_stored_tensor(http, untouched, ops, result):
    with untouched(http) as stored:
        assert run(http, {"x": {"tensor": stored}}, ops, ["x"]) == {"x": result}


@pytest.mark.parametrize(
    ("bad", "code"),
    [
        (step("matmul", "x", "x", to="z"), "invalid_argument"),
        (step("take", "x", "index", axis=0, to="z"), "index_out_of_range"),
        (step("index_assign", "x", 0, "index"), "index_out_of_range"),
        (step("ones", shape=[1 << 32], to="z"), "out_of_memory"),
        (step("tahn", "x", to="z"), "unknown_op"),
        (step("tanh", "nobody", to="z"), "not_found"),
        (step("tanh", "x"), "invalid_argument"),
        (step("add", "x", [1], to="z"), "invalid_type"),
    ],
)
def test_a_failed_run_names_the_op_and_leaves_nothing(http, untouched, bad, code):
    with untouched(http) as stored:
        inputs = {"x": {"tensor": stored}, "index": {"data": [2]}}
        error = refusal(run, http, inputs, [step("exp", "x", to="y"), bad, step("exp", "y", to="y")], ["y"])
    assert (error.code, "ops[1]" in error.detail) == (code, True)


def test_bad_inputs_and_outputs_are_named_and_leave_nothing(http, untouched):
    freed = http.create(np.ones(1))
    http.free(freed)
    with untouched(http) as stored:
        good = {"a": {"data": [1]}, "b": {"tensor": stored}}
        assert freed in refusal(run, http, {**good, "c": {"tensor": freed}}, [], ["a"]).detail
        assert "input 'c'" in refusal(run, http, {**good, "c": {"data": [[1], []]}}, [], ["a"]).detail
        assert "input 'c'" in refusal(run, http, {"c": {"tensor": stored, "dtype": "int8"}}, [], ["c"]).detail
        assert "'missing'" in refusal(run, http, good, [], ["missing"]).detail
        huge = step("broadcast_to", "a", shape=[10**15], to="huge")
        assert refusal(run, http, good, [huge], ["huge"]).code == "too_large"
