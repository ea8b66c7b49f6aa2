"""A wrong call of a published program says what to change."""

import pytest

import teletensor as tt
from tests.api.callers import GrpcCaller, HttpCaller, refusal


@pytest.fixture(autouse=True)
def scale(server):
    with tt.connect(server.grpc_url, new=True) as session:
        function = tt.compile(lambda x, factor: x * factor)
        function(tt.ones(2), tt.ones(1))
        function.publish("scale")
        yield
        session.unpublish("scale")


@pytest.mark.parametrize(
    ("body", "hint"),
    [
        ({"x": [1, 2], "factor": [3]}, "go in inputs"),
        ({"args": [[1, 2], [3]]}, "go in inputs"),
        ({"inputs": {"x": {"values": [1, 2]}, "factor": [3]}}, "the fields are data, dtype, shape) (input 'x')"),
        ({"inputs": {"x": [1, 2], "by": [3]}}, "takes the inputs ['x', 'factor'], but got ['x', 'by']"),
    ],
)
def test_a_wrong_field_leads_to_the_right_one(server, body, hint):
    caller = HttpCaller(server)
    with caller.connection:
        assert hint in refusal(caller.post, "/v1/programs/scale", body).detail


@pytest.mark.parametrize(
    "factor",
    [
        {"values": {"floats": [1, 2]}},
        {"values": {"strings": ["a"]}},
        {"values": {"floats": [1, 2]}, "dtype": "complex64"},
    ],
)
def test_grpc_names_the_input_that_is_wrong(server, factor):
    inputs = {"x": {"shape": [2], "values": {"floats": [1, 2]}}, "factor": {"shape": [1], **factor}}
    caller = GrpcCaller(server)
    with caller.connection:
        assert "input 'factor'" in refusal(lambda: caller.call("CallProgram", name="scale", inputs=inputs)).detail
