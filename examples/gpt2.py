"""Continue a text with GPT-2, written with tt.nn.

    python examples/gpt2.py "The meaning of life is" --temperature 0.8

Each token is one call of a compiled step. The cache of keys and values and the choice of the token stay on the server,
so the loop runs ahead of what it prints, and a slow link costs one round trip in all.
It starts an embedded server, unless TELETENSOR_URL names another.
"""

import argparse
import collections
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

import teletensor as tt
from teletensor import nn
from teletensor.nn import functional

MODEL = "distilbert/distilgpt2"
FILES = ["config.json", "model.safetensors", "tokenizer.json"]
# The server is never idle if these take it longer than a round trip.
TOKENS_AHEAD = 8
# What a config may say, or leave out, for this code to be the model that it describes.
IMPLEMENTED = {
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}

Config = Mapping[str, Any]
Step = Callable[[tt.Tensor, tt.Tensor], tuple[tt.Tensor, tt.Tensor]]


class Cache(NamedTuple):
    """A layer's keys and values for the whole text. Its shape never changes, so one recording serves every token."""

    pairs: tt.Tensor
    # Where the new tokens go, and which places each of them may attend to.
    positions: tt.Tensor
    visible: tt.Tensor


class Projection(nn.Module):
    """A linear layer whose weight is stored as GPT-2's checkpoints have it: (inputs, outputs)."""

    def __init__(self, inputs: int, outputs: int) -> None:
        self.weight = nn.Parameter(tt.random.normal(0, 0.02, (inputs, outputs)))
        self.bias = nn.Parameter(tt.zeros(outputs))

    def forward(self, x: tt.Tensor) -> tt.Tensor:
        return functional.linear(x, self.weight.T, self.bias)


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        self.heads, self.dropout_p = config["n_head"], config["attn_pdrop"]
        self.c_attn = Projection(config["n_embd"], 3 * config["n_embd"])
        self.c_proj = Projection(config["n_embd"], config["n_embd"])

    def forward(self, x: tt.Tensor, cache: Cache | None) -> tt.Tensor:
        batch, length, _ = x.shape
        parts = self.c_attn(x).reshape(batch, length, 3, self.heads, -1).transpose(2, 0, 3, 1, 4)
        query, key, value = parts
        if cache is None:
            dropout_p = self.dropout_p if self.training else 0
            attended = functional.scaled_dot_product_attention(query, key, value, dropout_p=dropout_p, is_causal=True)
        else:
            cache.pairs[:, :, :, cache.positions] = parts[1:]
            attended = functional.scaled_dot_product_attention(query, cache.pairs[0], cache.pairs[1], cache.visible)
        mixed: tt.Tensor = self.c_proj(attended.swapaxes(1, 2).reshape(x.shape))
        return mixed


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        width, inner = config["n_embd"], config.get("n_inner") or 4 * config["n_embd"]
        self.ln_1 = nn.LayerNorm(width, config["layer_norm_epsilon"])
        self.attn = Attention(config)
        self.ln_2 = nn.LayerNorm(width, config["layer_norm_epsilon"])
        self.mlp = nn.Sequential(
            {"c_fc": Projection(width, inner), "act": nn.GELU("tanh"), "c_proj": Projection(inner, width)}
        )
        self.drop = nn.Dropout(config["resid_pdrop"])

    def forward(self, x: tt.Tensor, cache: Cache | None) -> tt.Tensor:
        x = x + self.drop(self.attn(self.ln_1(x), cache))
        result: tt.Tensor = x + self.drop(self.mlp(self.ln_2(x)))
        return result


class Transformer(nn.Module):
    def __init__(self, config: Config) -> None:
        self.wte = nn.Embedding(config["vocab_size"], config["n_embd"])
        self.wpe = nn.Embedding(config["n_positions"], config["n_embd"])
        self.drop = nn.Dropout(config["embd_pdrop"])
        self.h = nn.ModuleList(Block(config) for _ in range(config["n_layer"]))
        self.ln_f = nn.LayerNorm(config["n_embd"], config["layer_norm_epsilon"])

    def forward(self, ids: tt.Tensor, caches: list[Cache] | None = None) -> tt.Tensor:
        x = self.drop(self.wte(ids) + (self.wpe(caches[0].positions) if caches else self.wpe.weight[: ids.shape[1]]))
        for number, block in enumerate(self.h):
            x = block(x, caches[number] if caches else None)
        normalized: tt.Tensor = self.ln_f(x)
        return normalized


class GPT2(nn.Module):
    """The language model, with the parameter names of Hugging Face's GPT2LMHeadModel."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.transformer = Transformer(config)

    def head(self, x: tt.Tensor) -> tt.Tensor:
        return functional.linear(x, self.transformer.wte.weight)

    def forward(self, ids: tt.Tensor) -> tt.Tensor:
        """For ids of shape (batch, length), the logits of the token after each."""
        return self.head(self.transformer(ids))

    def loss(self, ids: tt.Tensor) -> tt.Tensor:
        """The mean cross entropy of each token but the first, given those before it."""
        return functional.cross_entropy(self(ids[:, :-1]).reshape(-1, self.config["vocab_size"]), ids[:, 1:].ravel())

    def decoder(self, batch: int, capacity: int, temperature: float = 0, top_k: int = 50) -> Step:
        """A step with a cache of its own. From tokens and their positions, it gives the next token and its position."""
        heads, dtype = self.config["n_head"], self.transformer.wte.weight.dtype
        shape = (2, batch, heads, capacity, self.config["n_embd"] // heads)
        layers, places = [tt.zeros(shape, dtype=dtype) for _ in self.transformer.h], tt.arange(capacity)

        @tt.no_grad()
        def step(ids: tt.Tensor, positions: tt.Tensor) -> tuple[tt.Tensor, tt.Tensor]:
            visible = places <= positions[:, None]
            last = self.transformer(ids, [Cache(pairs, positions, visible) for pairs in layers])[:, -1]
            return choose(self.head(last), temperature, top_k), positions[-1:] + 1

        return step

    def generate(self, ids: tt.Tensor, count: int, temperature: float = 0, top_k: int = 50) -> Iterator[tt.Tensor]:
        """The next `count` tokens, each of shape (batch, 1). They are only queued: nothing here waits."""
        batch, length = ids.shape
        step = self.decoder(batch, length + count - 1, temperature, top_k)
        compiled, positions = tt.compile(step), tt.arange(length)
        for number in range(count):
            # The prompt's shape comes only once, and so is not worth a recording.
            ids, positions = (compiled if number else step)(ids, positions)
            yield ids


def choose(logits: tt.Tensor, temperature: float, top_k: int) -> tt.Tensor:
    """For each row, a sample from the softmax of its `top_k` logits over the temperature; at 0, the likeliest."""
    if temperature == 0:
        return logits.argmax(-1, keepdims=True)
    values, indices = tt.topk(logits, min(top_k, logits.shape[-1]))
    # The greatest logit after adding Gumbel noise is a sample from the softmax.
    noise = -tt.log(-tt.log(tt.random.uniform(size=values.shape)))
    return tt.take_along_axis(indices, (values + temperature * noise).argmax(-1, keepdims=True))


def load(name: str = MODEL) -> tuple[GPT2, Tokenizer]:
    """A model in eval mode and its tokenizer, from a folder or from a name on the Hugging Face Hub."""
    folder = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=FILES))
    if missing := [file for file in FILES if not (folder / file).is_file()]:
        raise ValueError(f"{name} has no {', '.join(missing)}")
    config = json.loads((folder / "config.json").read_bytes())
    if config.get("model_type") != "gpt2" or any(config.get(key, own) != own for key, own in IMPLEMENTED.items()):
        raise ValueError(f"{name} is not a plain GPT-2, which is all that this example implements")
    # Some checkpoints lack the prefix, and some also store the causal masks or the tied head.
    weights = {
        f"transformer.{key.removeprefix('transformer.')}": weight
        for key, weight in tt.load(folder / "model.safetensors").items()
        if not key.endswith((".attn.bias", ".attn.masked_bias", "lm_head.weight"))
    }
    model = GPT2(config)
    model.load_state_dict(weights)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return model.eval(), tokenizer


def at_least(least: float, below: float = math.inf) -> Callable[[str], float]:
    """An argparse type for numbers of the same type as `least`."""

    def number(text: str) -> float:
        if not least <= (value := type(least)(text)) < below:
            raise argparse.ArgumentTypeError(f"must be at least {least} and less than {below}, not {text}")
        return value

    return number


def read_ahead(tokens: Iterator[tt.Tensor]) -> Iterator[int]:
    """Each token as soon as it has arrived, while the server works on the next ones."""
    ahead = collections.deque(token.prefetch() for token in itertools.islice(tokens, TOKENS_AHEAD))
    while ahead:
        yield int(ahead.popleft().item())
        ahead.extend(token.prefetch() for token in itertools.islice(tokens, 1))


def pieces_of_text(ids: Iterable[int], tokenizer: Tokenizer, end: int | None) -> Iterator[str]:
    """The text before the first `end`. A character can take several tokens, and is held back until it is whole."""
    held: list[int] = []
    for token in itertools.takewhile(lambda token: token != end, ids):
        held.append(token)
        if not (text := tokenizer.decode(held)).endswith("\N{REPLACEMENT CHARACTER}"):
            held.clear()
            yield text
    yield tokenizer.decode(held)


def main() -> None:
    parser = argparse.ArgumentParser(description="Continue a text with GPT-2.")
    add = parser.add_argument
    add("prompt", nargs="?", default="The meaning of life is", help="the text to continue (%(default)s)")
    add("--tokens", type=at_least(1), default=50, help="the most tokens to add (%(default)s)")
    add("--temperature", type=at_least(0.0), default=0.0, help="0 takes the likeliest token, more samples (0)")
    add("--top-k", type=at_least(1), default=50, help="sample from this many of the likeliest tokens (%(default)s)")
    add("--seed", type=at_least(0, 2**32), help="makes sampling repeatable")
    add("--model", default=MODEL, help="a folder or a name on the Hugging Face Hub (%(default)s)")
    add("--checkpoint", type=Path, help="take the model's weights from this file, which finetune.py wrote")
    arguments = parser.parse_args()
    if not arguments.prompt:
        parser.error("the prompt is empty; give at least one character")
    if arguments.prompt.encode(errors="replace").decode() != arguments.prompt:
        parser.error("the prompt has bytes that are not text in this terminal's encoding")

    with tt.connect():
        try:
            model, tokenizer = load(arguments.model)
            if arguments.checkpoint:
                checkpoint = tt.load(arguments.checkpoint)
                if not isinstance(checkpoint, dict) or "losses" not in checkpoint:
                    raise ValueError(f"{arguments.checkpoint} is not a checkpoint of finetune.py")
                model.load_state_dict(checkpoint["model"])
                del checkpoint
        except (OSError, ValueError, tt.TeletensorError) as error:
            parser.error(f"cannot load the model: {error}")
        prompt, most = tokenizer.encode(arguments.prompt).ids, model.config["n_positions"]
        if len(prompt) + arguments.tokens > most:
            parser.error(
                f"the prompt's {len(prompt)} tokens and {arguments.tokens} new ones are more than the model's {most}; "
                "shorten the prompt or lower --tokens"
            )
        if arguments.seed is not None:
            tt.random.seed(arguments.seed)
        tokens = model.generate(tt.asarray([prompt]), arguments.tokens, arguments.temperature, arguments.top_k)
        print(arguments.prompt, end="", flush=True)
        for piece in pieces_of_text(read_ahead(tokens), tokenizer, model.config["eos_token_id"]):
            print(piece, end="", flush=True)
        print()


if __name__ == "__main__":
    try:
        main()
    except tt.TeletensorError as error:
        raise SystemExit(f"error: {error}") from None
