"""What routes need from the request beside its body."""

from typing import Annotated

from fastapi import Header, Request

from teletensor_proto import wire

from ..calls import TensorCalls

SessionId = Annotated[
    str | None,
    Header(alias=wire.SESSION_HEADER, description="The session that new tensors belong to; by default none."),
]


def calls_of(request: Request) -> TensorCalls:
    calls: TensorCalls = request.app.state.calls
    return calls
