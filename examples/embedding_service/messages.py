"""What a caller sends and gets, and the bounds on it."""

from typing import Annotated

from fastapi import HTTPException, Request
from pydantic import BaseModel, ConfigDict, Field, ValidationError

MOST_BYTES = 1 << 20
MOST_SENTENCES = 64
MOST_CHARACTERS = 8192


class Sentences(BaseModel):
    model_config = ConfigDict(extra="forbid")

    sentences: list[Annotated[str, Field(max_length=MOST_CHARACTERS)]] = Field(
        min_length=1, max_length=MOST_SENTENCES, fail_fast=True
    )


class Embeddings(BaseModel):
    embeddings: list[list[float]]


async def read_sentences(request: Request) -> list[str]:
    """FastAPI's own parsing would read a body of any size, and send it back in its error."""
    # A web page cannot send this type to another site without asking first.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, "send the header 'content-type: application/json'")
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MOST_BYTES:
            raise HTTPException(413, f"a request has at most {MOST_BYTES} bytes")
    try:
        return Sentences.model_validate_json(body).sentences
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))[:80] or "the body"
        raise HTTPException(422, f"{where}: {first['msg']}") from None
