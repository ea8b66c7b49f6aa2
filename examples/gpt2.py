"""Continue a text with GPT-2, written with tt.nn.

    python examples/gpt2.py "The meaning of life is" --temperature 0.8

The cache of keys and values and the choice of each token stay on the server, so the loop does not wait for each token.
It starts an embedded server, unless TELETENSOR_URL names another.
"""

import argparse
import itertools
import json
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer
from tqdm import tqdm

import teletensor as tt
from teletensor import nn
from teletensor.nn import functional

MODEL = "distilbert/distilgpt2"
FILES = ["config.json", "model.safetensors", "tokenizer.json"]
TOKENS_PER_READ = 8
# What a config may say, or leave out, for this code to be the model that it describes.
IMPLEMENTED = {
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}

Config = Mapping[str, Any]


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

    def forward(self, x: tt.Tensor, cache: tt.Tensor | None, start: int) -> tt.Tensor:
        batch, length, _ = x.shape
        query, key, value = self.c_attn(x).reshape(batch, length, 3, self.heads, -1).transpose(2, 0, 3, 1, 4)
        if cache is not None:
            end = start + length
            cache[0, :, :, start:end], cache[1, :, :, start:end] = key, value
            key, value = cache[0, :, :, :end], cache[1, :, :, :end]
        attended = functional.scaled_dot_product_attention(
            query, key, value, dropout_p=self.dropout_p if self.training else 0, is_causal=start == 0
        )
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

    def forward(self, x: tt.Tensor, cache: tt.Tensor | None, start: int) -> tt.Tensor:
        x = x + self.drop(self.attn(self.ln_1(x), cache, start))
        result: tt.Tensor = x + self.drop(self.mlp(self.ln_2(x)))
        return result


class Transformer(nn.Module):
    def __init__(self, config: Config) -> None:
        self.wte = nn.Embedding(config["vocab_size"], config["n_embd"])
        self.wpe = nn.Embedding(config["n_positions"], config["n_embd"])
        self.drop = nn.Dropout(config["embd_pdrop"])
        self.h = nn.ModuleList(Block(config) for _ in range(config["n_layer"]))
        self.ln_f = nn.LayerNorm(config["n_embd"], config["layer_norm_epsilon"])

    def forward(self, ids: tt.Tensor, caches: list[tt.Tensor] | None = None, start: int = 0) -> tt.Tensor:
        """With `caches`, the first call takes the prompt, and each later one the single token at position `start`."""
        x = self.drop(self.wte(ids) + self.wpe.weight[start : start + ids.shape[1]])
        for number, block in enumerate(self.h):
            x = block(x, caches[number] if caches else None, start)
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

    @tt.no_grad()
    def generate(self, ids: tt.Tensor, count: int, temperature: float = 0, top_k: int = 50) -> Iterator[tt.Tensor]:
        """The next `count` tokens, each of shape (batch, 1). They are only queued: nothing here waits."""
        batch, length = ids.shape
        heads, dtype = self.config["n_head"], self.transformer.wte.weight.dtype
        shape = (2, batch, heads, length + count - 1, self.config["n_embd"] // heads)
        caches, start = [tt.zeros(shape, dtype=dtype) for _ in self.transformer.h], 0
        for _ in range(count):
            last = self.transformer(ids, caches, start)[:, -1]
            start += ids.shape[1]
            ids = choose(self.head(last), temperature, top_k)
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


def read_until(tokens: Iterator[tt.Tensor], count: int, end: int | None) -> list[int]:
    """The tokens before the first `end`, read several at a time."""
    ids: list[int] = []
    with tqdm(total=count, unit="token", leave=False, disable=None) as bar:
        while end not in ids and (some := list(itertools.islice(tokens, TOKENS_PER_READ))):
            ids += tt.concat(some, axis=1).tolist()[0]
            bar.update(len(some))
    return list(itertools.takewhile(lambda token: token != end, ids))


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
        print(arguments.prompt + tokenizer.decode(read_until(tokens, arguments.tokens, model.config["eos_token_id"])))


if __name__ == "__main__":
    try:
        main()
    except tt.TeletensorError as error:
        raise SystemExit(f"error: {error}") from None
