"""Real models through the server, against transformers on PyTorch in this process, eager and with the same threads.

Each benchmark first checks that both sides compute the same thing.
"""

import contextlib
import functools
import multiprocessing
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from huggingface_hub import snapshot_download
from huggingface_hub.utils import disable_progress_bars

import teletensor as tt
from examples import embed, gpt2, resnet
from teletensor_service.backends.cpu.machine import usable_cores
from tests.examples import oracles
from tests.support.relay import Relay
from tests.support.server import Server

from .measure import Bench, Benchmark, Row, medians, milliseconds

MIB = 1 << 20
LEARNING_RATE = 1e-4
# The model reads 4 x 128 tokens, and predicts the one after each.
BATCH = np.random.default_rng(0).integers(50_000, size=(4, 129))
TRAINING = "distilgpt2 AdamW step on 4 x 128 tokens"
NEW_TOKENS = 50
ADDED_SECONDS = 0.01


@functools.cache
def _folder(example: Any) -> str:
    disable_progress_bars()
    return snapshot_download(example.MODEL, allow_patterns=example.FILES)


def download() -> None:
    """For a caller that is about to lose the network."""
    for example in (embed, gpt2, resnet):
        _folder(example)


def _torch(device: str) -> tuple[Any, str]:
    """PyTorch with the threads that a server takes by default, and the device on which it competes."""
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(usable_cores())
    # The server multiplies in full float32, which PyTorch's convolutions on a GPU by default do not.
    torch.backends.cudnn.allow_tf32 = False
    return torch, device if device.startswith("cuda") and torch.cuda.is_available() else "cpu"


def _timed(work: str, times: list[float], device: str, target: float, show: Callable[[float], str]) -> Row:
    ours, theirs = times
    baseline = f"PyTorch on {device} {show(theirs)}"
    return Row(work, show(ours), baseline, f"{ours / theirs:.2f} of the time", str(target), ours <= target * theirs)


class _Training(NamedTuple):
    model: Any
    step: Callable[[], Any]

    def warm_up(self) -> list[float]:
        """The losses of two steps without dropout, in which any two sides must agree. Later steps have dropout."""
        self.model.eval()
        losses = [self.step().item() for _ in range(2)]
        self.model.train()
        return losses


def _training(model: Any, optimizer: Any, loss_of_batch: Callable[[], Any]) -> _Training:
    def step() -> Any:
        loss = loss_of_batch()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return _Training(model, step)


def our_training() -> _Training:
    model, _ = gpt2.load(_folder(gpt2))
    return _training(model, tt.optim.AdamW(model.parameters(), LEARNING_RATE), lambda: model.loss(tt.asarray(BATCH)))


def _their_training(torch: Any, device: str) -> _Training:
    from transformers import GPT2LMHeadModel

    model = GPT2LMHeadModel.from_pretrained(_folder(gpt2)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    return _training(model, optimizer, lambda: oracles.gpt2_loss(model, torch.tensor(BATCH, device=device)))


def _require_same_losses(ours: list[float], theirs: list[float]) -> None:
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-3)


def train(bench: Bench) -> Iterator[Row]:
    torch, device = _torch(bench.device)
    with tt.connect(bench.server.grpc_url, new=True) as session:
        ours, theirs = our_training(), _their_training(torch, device)
        _require_same_losses(ours.warm_up(), theirs.warm_up())
        times = medians(lambda: (ours.step(), session.sync()), lambda: theirs.step().item(), rounds=3)
    yield _timed(TRAINING, times, device, 1.6, milliseconds)


def generate(bench: Bench) -> Iterator[Row]:
    from transformers import GPT2LMHeadModel

    torch, device = _torch(bench.device)
    reference = GPT2LMHeadModel.from_pretrained(_folder(gpt2)).to(device)
    with tt.connect(bench.server.grpc_url, new=True):
        model, tokenizer = gpt2.load(_folder(gpt2))
        prompt = [tokenizer.encode("In a shocking finding, scientists discovered a herd of").ids]

        def ours() -> Any:
            return tt.concat(list(model.generate(tt.asarray(prompt), NEW_TOKENS)), axis=1).tolist()

        # The same bare loop: `generate` would add bookkeeping that ours does not do.
        @torch.inference_mode()
        def theirs() -> Any:
            ids, cache = [torch.tensor(prompt, device=device)], None
            for _ in range(NEW_TOKENS):
                output = reference(ids[-1], cache=cache, use_cache=True, logits_to_keep=1)
                ids.append(output.logits.argmax(-1))
                cache = output.past_key_values
            return torch.cat(ids[1:], 1).tolist()

        np.testing.assert_array_equal(ours(), theirs())
        times = medians(ours, theirs, rounds=3)
    work = f"distilgpt2, {NEW_TOKENS} greedy tokens with a key-value cache"
    yield _timed(work, times, device, 1.6, lambda seconds: f"{NEW_TOKENS / seconds:.1f} tokens/s")


def minilm(bench: Bench) -> Iterator[Row]:
    from transformers import BertModel

    torch, device = _torch(bench.device)
    reference = BertModel.from_pretrained(_folder(embed), add_pooling_layer=False).to(device)
    sentences = [" ".join(embed.SENTENCES[(number + at) % 3] for at in range(1 + number % 5)) for number in range(32)]
    with tt.connect(bench.server.grpc_url, new=True):
        encoder = embed.Encoder(_folder(embed))

        def ours() -> Any:
            return encoder(sentences).into_data()

        @torch.inference_mode()
        def theirs() -> Any:
            encodings = encoder.tokenizer.encode_batch(sentences)
            ids = torch.tensor([encoding.ids for encoding in encodings], device=device)
            mask = torch.tensor([encoding.attention_mask for encoding in encodings], device=device)
            pooled = (reference(ids, attention_mask=mask).last_hidden_state * mask[..., None]).sum(1)
            return torch.nn.functional.normalize(pooled).cpu().numpy()

        np.testing.assert_allclose(ours(), theirs(), rtol=0, atol=1e-4)
        times = medians(ours, theirs, rounds=15)
    longest = max(map(len, encoder.tokenizer.encode_batch(sentences)))
    yield _timed(f"MiniLM on 32 sentences of up to {longest} tokens", times, device, 1.6, milliseconds)


def resnet18(bench: Bench) -> Iterator[Row]:
    torch, device = _torch(bench.device)
    reference = oracles.resnet18(_folder(resnet)).to(device)
    images = np.random.default_rng(0).standard_normal((8, 3, 224, 224), np.float32)
    with tt.connect(bench.server.grpc_url, new=True), tt.no_grad(), torch.inference_mode():
        model, _ = resnet.load(_folder(resnet))

        def ours() -> Any:
            return model(tt.asarray(images)).into_data()

        def theirs() -> Any:
            return reference(torch.from_numpy(images).to(device)).logits.cpu().numpy()

        np.testing.assert_allclose(ours(), theirs(), rtol=0, atol=1e-3)
        times = medians(ours, theirs, rounds=15)
    yield _timed("ResNet-18 on 8 images", times, device, 2.5, milliseconds)


class _Footprint(NamedTuple):
    """In bytes: resident memory after the imports, its peak, and the peak of tensors on a GPU."""

    idle: int
    peak: int
    on_gpu: int | None
    losses: list[float]


def _resident(field: str, *pids: int) -> int:
    """Linux keeps the peak itself, so no short spike is missed as it would be by sampling."""
    statuses = (Path(f"/proc/{pid}/status").read_text() for pid in pids)
    return sum(int(re.findall(rf"{field}:\s+(\d+) kB", status)[0]) << 10 for status in statuses)


def _our_footprint(device: str) -> _Footprint:
    with Server(device=device) as server, tt.connect(server.grpc_url, new=True) as session:
        pids = os.getpid(), server.process.pid
        idle = _resident("VmRSS", *pids)
        training = our_training()
        losses = training.warm_up()
        for _ in range(2):
            training.step()
        session.sync()
        on_gpu = session.stats().peak_bytes if device.startswith("cuda") else None
        return _Footprint(idle, _resident("VmHWM", *pids), on_gpu, losses)


def _their_footprint(device: str) -> _Footprint:
    # Both are imported on first use, which must not count as training.
    import torch._dynamo
    from transformers import GPT2LMHeadModel  # noqa: F401

    _, device = _torch(device)
    idle = _resident("VmRSS", os.getpid())
    training = _their_training(torch, device)
    losses = training.warm_up()
    for _ in range(2):
        training.step()
    on_gpu = None if device == "cpu" else torch.cuda.max_memory_allocated(device)
    return _Footprint(idle, _resident("VmHWM", os.getpid()), on_gpu, losses)


def train_memory(bench: Bench) -> Iterator[Row]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
        ours, theirs = (fresh.submit(side, bench.device).result() for side in (_our_footprint, _their_footprint))
    _require_same_losses(ours.losses, theirs.losses)

    def shown(side: _Footprint) -> str:
        return f"{(side.peak - side.idle) / MIB:,.0f} MiB more than after imports, {side.peak / MIB:,.0f} in all"

    ratio = (ours.peak - ours.idle) / (theirs.peak - theirs.idle)
    ratios = f"{ratio:.2f} of the growth, {ours.peak / theirs.peak:.2f} in all"
    # Where the tensors are on a GPU, that is the memory that the target is about.
    target = ("1.25", ratio <= 1.25) if ours.on_gpu is None else ()
    sides = f"server and client {shown(ours)}", f"PyTorch {shown(theirs)}"
    yield Row(f"peak resident memory, {TRAINING}", *sides, ratios, *target)
    if ours.on_gpu and theirs.on_gpu:
        ratio = ours.on_gpu / theirs.on_gpu
        sides = f"{ours.on_gpu / MIB:,.0f} MiB", f"PyTorch {theirs.on_gpu / MIB:,.0f} MiB"
        yield Row(f"peak of tensors on the GPU, {TRAINING}", *sides, f"{ratio:.2f} of it", "1.25", ratio <= 1.25)


def train_latency(bench: Bench) -> Iterator[Row]:
    # As in a loop that logs now and then. A GPU's steps are far shorter, and so it takes more between two looks.
    steps = 20 if bench.device.startswith("cuda") else 2

    def contender(url: str) -> tuple[list[float], Callable[[], object]]:
        sessions.enter_context(tt.connect(url))
        training = our_training()
        first_losses = training.warm_up()

        def run() -> None:
            # This shares the open session, and makes it the one that gets new tensors.
            with tt.connect(url):
                tt.stack([training.step() for _ in range(steps)]).tolist()

        return first_losses, run

    port = bench.server.grpc_port
    # A relay delays each direction.
    with Relay(port, ADDED_SECONDS / 2) as far, Relay(port) as near, contextlib.ExitStack() as sessions:
        (far_losses, far_run), (near_losses, near_run) = (
            contender(f"grpc://127.0.0.1:{relay.port}") for relay in (far, near)
        )
        _require_same_losses(far_losses, near_losses)
        slow, fast = (seconds / steps for seconds in medians(far_run, near_run, rounds=3))
    work = f"{TRAINING}, {ADDED_SECONDS * 1e3:.0f} ms added to each round trip, losses read every {steps} steps"
    times = milliseconds(slow), f"no delay {milliseconds(fast)}"
    yield Row(work, *times, f"{slow / fast:.3f} of the time", "1.05", slow <= 1.05 * fast)


BENCHMARKS: dict[str, Benchmark] = {
    "train": train,
    "generate": generate,
    "minilm": minilm,
    "resnet": resnet18,
    "train-memory": train_memory,
    "train-latency": train_latency,
}
