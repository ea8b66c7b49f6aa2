"""Transfers that are cut short or overtaken."""

import contextlib
import queue
import socket

import numpy as np
import pytest

from teletensor_proto.v1 import tensor_service_pb2 as pb
from tests.api.callers import NPY, RAW, batch, npy_file
from tests.support.server import eventually

# More than the buffers of a loopback connection hold, so that the server has to wait for the reader.
SIZE = 48 << 20


@contextlib.contextmanager
def half_read(http, tensor):
    with http.connection.stream("GET", f"/v1/tensors/{tensor}/data", headers={"accept": RAW}) as response:
        pieces = response.iter_raw()
        next(pieces)
        yield pieces


@contextlib.contextmanager
def half_sent(server, http, path, content_type, content):
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\nteletensor-session: {http.session}\r\n"
    head += f"content-type: {content_type}\r\ncontent-length: {len(content)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.http_port)) as connection:
        connection.sendall(head.encode() + content[: len(content) // 2])
        yield


def test_a_reader_who_disconnects_leaks_nothing(http):
    (tensor,) = http.op("ones", shape=[SIZE], dtype="uint8")
    with half_read(http, tensor):
        http.free(tensor)
        assert http.held() == (1, SIZE)
        assert http.get("/v1/tensors") == {"tensors": []}
    eventually(lambda: http.held() == (0, 0))


def test_a_write_during_a_download_is_not_seen_in_it(http):
    (tensor,) = http.op("ones", shape=[SIZE], dtype="uint8")
    with half_read(http, tensor) as rest:
        http.op("assign", tensor, 0)
        assert not any(0 in piece for piece in rest)


def test_a_download_whose_session_is_closed_is_cut_short_without_a_traceback(server, http):
    http.session = http.open_session()
    with half_read(http, *http.op("ones", shape=[SIZE], dtype="uint8")) as rest:
        http.close_session(http.session)
        with pytest.raises(Exception, match="without sending complete message body"):
            list(rest)
    assert "Traceback" not in server.log


@pytest.mark.parametrize(
    ("path", "content_type", "encode"),
    [
        ("/v1/tensors?shape=2048,2048&dtype=uint8", RAW, np.ndarray.tobytes),
        ("/v1/tensors", NPY, npy_file),
        ("/v1/tensors", NPY, lambda array: npy_file(array.T)),
    ],
    ids=["raw", "npy", "Fortran order"],
)
def test_an_uploader_who_disconnects_leaks_nothing(server, http, path, content_type, encode):
    array = np.ones((2048, 2048), "uint8")
    with half_sent(server, http, path, content_type, encode(array)):
        eventually(lambda: http.held() == (1, array.nbytes))
        assert http.get("/v1/tensors") == {"tensors": []}
    eventually(lambda: http.held() == (0, 0))


def test_a_cancelled_grpc_create_leaks_nothing(rpc):
    request = pb.CreateRequest(shape=[SIZE], dtype="uint8", values={"raw": bytes(SIZE)}, ttl_seconds=0.1)
    call = rpc.stub.Create.future(request, metadata=[("teletensor-session", rpc.session)])
    eventually(lambda: rpc.stats()["allocations"])
    call.cancel()
    eventually(lambda: rpc.held() == (0, 0))


def test_a_session_outlives_a_broken_stream_and_repeats_its_reply(rpc):
    first = batch(1, [["ones", [1], [], {"shape": [2], "dtype": "uint8"}, None]], ["read", [[1, 0, 2]]])
    frames = queue.SimpleQueue()
    frames.put(pb.Frame(content=first))
    stream = rpc.stub.Exchange(iter(frames.get, None), metadata=[("teletensor-session", rpc.session)])
    next(stream)
    stream.cancel()
    frames.put(None)
    assert rpc.exchange(first) == [(1, None, None, b"\1\1")]
