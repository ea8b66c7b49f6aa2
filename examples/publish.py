"""Publish MiniLM as a program that any language can call, and print a curl command that calls it.

    teletensor serve &
    python examples/publish.py "A cat sits on the mat."

The server gets a list of ops and the weights, and goes on serving them after this program has ended. Callers send token
ids, which Hugging Face's tokenizers give in most languages. TELETENSOR_URL and TELETENSOR_TOKEN name another server.
"""

import argparse
import json
import os
import shlex

import teletensor as tt
from embed import MODEL, SENTENCES, Encoder

NAME = "minilm"
URL = "http://127.0.0.1:8000"
# A program takes the shapes that it was recorded for, so callers pad to one of these.
BATCH_SIZES = (1, 8)
LENGTHS = (16, 32, 64, 128, 256)


def publish(encoder: Encoder) -> None:
    @tt.compile
    def embed(ids: tt.Tensor) -> dict[str, tt.Tensor]:
        return {"embeddings": encoder.forward(ids, ids != encoder.config["pad_token_id"])}

    for batch_size in BATCH_SIZES:
        for length in LENGTHS:
            embed(tt.ones((batch_size, length), dtype=tt.int64))
    embed.publish(NAME)


def curl_command(url: str, encoder: Encoder, sentence: str, has_token: bool) -> str:
    ids = encoder.tokenizer.encode(sentence).ids[: LENGTHS[-1]]
    length = next(length for length in LENGTHS if length >= len(ids))
    body = json.dumps({"inputs": {"ids": [ids + [encoder.config["pad_token_id"]] * (length - len(ids))]}})
    words = ["curl", "-sS", f"{url.rstrip('/')}/v1/programs/{NAME}", "-H", "Content-Type: application/json", "-d", body]
    # The shell fills in the token, which is never printed.
    return shlex.join(words) + ' -H "Authorization: Bearer $TELETENSOR_TOKEN"' * has_token


def main() -> None:
    parser = argparse.ArgumentParser(description="Publish a sentence encoder, and print a curl command that calls it.")
    parser.add_argument("sentence", nargs="?", default=SENTENCES[0], help="what that command embeds (%(default)s)")
    parser.add_argument("--model", default=MODEL, help="a folder or a name on the Hugging Face Hub (%(default)s)")
    arguments = parser.parse_args()
    url, token = os.environ.get("TELETENSOR_URL") or URL, os.environ.get("TELETENSOR_TOKEN") or None
    if not url.startswith(("http://", "https://")):
        parser.error("curl needs the server's HTTP port; give TELETENSOR_URL an http:// or https:// address")

    with tt.connect(url, token=token):
        try:
            encoder = Encoder(arguments.model)
        except (OSError, ValueError) as error:
            parser.error(f"cannot load the model: {error}")
        publish(encoder)
    print(f"# {NAME} takes ids of shape (batch, length), with a batch in {BATCH_SIZES} and a length in {LENGTHS}.")
    print(curl_command(url, encoder, arguments.sentence, token is not None))


if __name__ == "__main__":
    try:
        main()
    except tt.TeletensorError as error:
        raise SystemExit(f"error: {error}") from None
