"""Sentence embeddings from a pretrained BERT encoder, written in teletensor ops.

    python examples/embed.py "A cat sits on the mat." "A kitten rests on a rug." "Stocks fell on Monday."

The weights are uploaded once. After that only token ids go to the server and only embeddings come back.
It starts an embedded server, unless TELETENSOR_URL names another.
"""

import argparse
import json
from collections.abc import Callable, Sequence
from pathlib import Path

from huggingface_hub import snapshot_download
from tokenizers import Encoding, Tokenizer

import teletensor as tt
from teletensor.nn import functional

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
FILES = ["config.json", "model.safetensors", "sentence_bert_config.json", "tokenizer.json"]
SENTENCES = ["A cat sits on the mat.", "A kitten rests on a rug.", "Stocks fell on Monday."]
BATCH_SIZE = 32

Weights = dict[str, tt.Tensor]


class Encoder:
    """A sentence-transformers model that is a BERT with mean pooling, on the current session's server."""

    def __init__(self, model: str = MODEL, load: Callable[[Path], Weights] = tt.load) -> None:
        """`model` is a folder, or a name on the Hugging Face Hub. `load` gives the tensors of its file of weights."""
        folder = Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns=FILES))
        if missing := [name for name in FILES if not (folder / name).is_file()]:
            raise ValueError(f"{model} has no {', '.join(missing)}")
        self.config = json.loads((folder / "config.json").read_text())
        if (self.config.get("model_type"), self.config.get("hidden_act")) != ("bert", "gelu"):
            raise ValueError(f"{model} is not a BERT with GELU, which is all that this example implements")

        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.tokenizer.enable_padding(pad_id=self.config["pad_token_id"])
        self.tokenizer.enable_truncation(
            json.loads((folder / "sentence_bert_config.json").read_text())["max_seq_length"]
        )
        self.weights = load(folder / "model.safetensors")

    def __call__(self, sentences: Sequence[str]) -> tt.Tensor:
        """A unit vector for each sentence. The work is only queued: reading the result is the one round trip."""
        return tt.concat([self.encode_batch(batch) for batch in self.tokenize(sentences)])

    def tokenize(self, sentences: Sequence[str]) -> list[list[Encoding]]:
        """In batches, each padded to its longest sentence."""
        starts = range(0, len(sentences), BATCH_SIZE)
        return [self.tokenizer.encode_batch(list(sentences[start : start + BATCH_SIZE])) for start in starts]

    def encode_batch(self, encodings: Sequence[Encoding]) -> tt.Tensor:
        ids = tt.asarray([encoding.ids for encoding in encodings])
        return self.forward(ids, tt.asarray([encoding.attention_mask for encoding in encodings]) == 1)

    def forward(self, ids: tt.Tensor, is_token: tt.Tensor) -> tt.Tensor:
        """Both are of shape (sentences, length). `is_token` is false for padding."""
        x = self.embed(ids)
        for number in range(self.config["num_hidden_layers"]):
            x = self.layer(x, is_token, f"encoder.layer.{number}")

        # The sum over the tokens points the same way as their mean.
        pooled = tt.sum(tt.where(is_token[:, :, None], x, 0), axis=1)
        return pooled / tt.sqrt(tt.sum(pooled * pooled, axis=1, keepdims=True))

    def embed(self, ids: tt.Tensor) -> tt.Tensor:
        words = tt.embedding(ids, self.weights["embeddings.word_embeddings.weight"])
        first_segment = self.weights["embeddings.token_type_embeddings.weight"][0]
        positions = self.weights["embeddings.position_embeddings.weight"][: ids.shape[1]]
        return self.norm(words + first_segment + positions, "embeddings.LayerNorm")

    def layer(self, x: tt.Tensor, is_token: tt.Tensor, name: str) -> tt.Tensor:
        attended = self.attend(x, is_token, f"{name}.attention.self")
        x = self.norm(x + self.linear(attended, f"{name}.attention.output.dense"), f"{name}.attention.output.LayerNorm")
        hidden = tt.gelu(self.linear(x, f"{name}.intermediate.dense"))
        return self.norm(x + self.linear(hidden, f"{name}.output.dense"), f"{name}.output.LayerNorm")

    def attend(self, x: tt.Tensor, is_token: tt.Tensor, name: str) -> tt.Tensor:
        batch, length, _ = x.shape

        def heads(part: str) -> tt.Tensor:
            split = tt.reshape(
                self.linear(x, f"{name}.{part}"), (batch, length, self.config["num_attention_heads"], -1)
            )
            return tt.permute_dims(split, (0, 2, 1, 3))

        visible = is_token[:, None, None, :]
        attended = functional.scaled_dot_product_attention(heads("query"), heads("key"), heads("value"), visible)
        return tt.reshape(tt.permute_dims(attended, (0, 2, 1, 3)), x.shape)

    def linear(self, x: tt.Tensor, name: str) -> tt.Tensor:
        return x @ self.weights[f"{name}.weight"].T + self.weights[f"{name}.bias"]

    def norm(self, x: tt.Tensor, name: str) -> tt.Tensor:
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return tt.layer_norm(x, x.shape[-1], weight, bias, self.config["layer_norm_eps"])


def main() -> None:
    parser = argparse.ArgumentParser(description="Print each sentence's cosine similarity to the first.")
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--model", default=MODEL, help="a folder or a name on the Hugging Face Hub (%(default)s)")
    arguments = parser.parse_args()

    with tt.connect() as session:
        try:
            encoder = Encoder(arguments.model)
        except (OSError, ValueError) as error:
            parser.error(f"cannot load the model: {error}")
        before = session.stats()
        embeddings = encoder(arguments.sentences).into_data()
        after = session.stats()

    print(f"embeddings of shape {embeddings.shape}; cosine similarity to the first:")
    for similarity, sentence in zip(embeddings @ embeddings[0], arguments.sentences, strict=True):
        print(f"{similarity:7.3f}  {sentence}")
    print(f"ops sent: {after.ops - before.ops}")
    print(f"round trips: {after.round_trips - before.round_trips}")


if __name__ == "__main__":
    main()
