"""Strings, bytes and dims, and the layouts that a server must check itself, over both plain protocols."""

import msgpack
import numpy as np
import pytest

from tests.api.callers import MSGPACK, NPY, refusal


@pytest.mark.parametrize(
    ("dtype", "given", "read"),
    [
        ("string", [["NaN", "é\n"]], [["NaN", "é\n"]]),
        ("bytes", ["AP8=", ""], ["AP8=", ""]),
        ("dim", ["S + S", 3, "4"], ["2*S", 3, 4]),
        ("string", "alone", "alone"),
    ],
)
def test_json_carries_them(dtype, given, read, http):
    tensor = http.post("/v1/tensors", {"data": given, "dtype": dtype})["id"]
    assert http.get(f"/v1/tensors/{tensor}/data") == {"data": read, "shape": list(np.shape(read)), "dtype": dtype}
    assert refusal(http.get, f"/v1/tensors/{tensor}/data", accept=NPY).status == 406
    http.free(tensor)
    assert http.held() == (0, 0)


def test_msgpack_carries_bytes_as_they_are(http):
    body = msgpack.packb({"data": [b"\xff", b""], "dtype": "bytes"})
    tensor = http.post("/v1/tensors", content=body, content_type=MSGPACK)["id"]
    answer = http.request("GET", f"/v1/tensors/{tensor}/data", accept=MSGPACK)
    assert msgpack.unpackb(answer.content)["data"] == [b"\xff", b""]


def test_a_run_evaluates_dims(http):
    program = {
        "inputs": {"shape": {"data": ["(S + 1) // 2", "N"], "dtype": "dim"}},
        "ops": [{"op": "eval", "args": [{"tensor": "shape"}], "kwargs": {"values": {"S": 5}}, "outputs": ["y"]}],
        "outputs": ["y"],
    }
    assert http.post("/v1/run", program)["outputs"]["y"]["data"] == [3, "N"]
    assert http.held() == (0, 0)


def test_grpc_carries_them_and_reads_a_range(rpc):
    text = rpc.call("Create", shape=[3], values={"strings": ["1", "S+1", "é"]}).id
    (encoded,) = rpc.op("astype", text, dtype="bytes")
    assert list(rpc.call("Read", id=encoded, start=1).values.blobs) == [b"S+1", "é".encode()]
    assert list(rpc.call("Read", id=rpc.op("astype", text, dtype="dim")[0], count=2).values.strings) == ["1", "S + 1"]
    assert "'S+1' at index 1" in refusal(rpc.op, "astype", text, dtype="int8").detail
    assert refusal(rpc.read, text).code == "invalid_type"


@pytest.mark.parametrize(
    ("packed", "cause"),
    [(b"", "too few"), (b"\xff" * 16, "too few"), (bytes(17), "take 16 bytes"), (b"\1" + bytes(15) + b"\xff", "UTF-8")],
)
def test_a_bad_packed_form_is_refused(packed, cause, api, untouched):
    data = api.create(np.frombuffer(packed, np.uint8))
    with untouched(api):
        assert cause in refusal(api.op, "unpack", data, shape=[2], dtype="string").detail
        assert refusal(api.create_raw, bytes(8), [1], "string").code == "invalid_type"


@pytest.mark.parametrize("layout", [{"strides": [6]}, {"strides": [-1]}, {"strides": [1], "storage_offset": 5}])
def test_a_strided_view_cannot_leave_its_storage(layout, api, untouched):
    with untouched(api) as x:
        assert refusal(api.op, "as_strided", x, shape=[2], **layout).code == "index_out_of_range"


def test_text_without_a_dtype_is_refused_with_the_dtype_to_add(http):
    assert '"dtype": "string"' in refusal(http.post, "/v1/tensors", {"data": ["a", "b"]}).detail
