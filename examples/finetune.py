"""Fine-tune GPT-2 on a text file, save a checkpoint, and draw the loss curve.

    python examples/finetune.py book.txt --output finetuned
    python examples/gpt2.py "Once upon a time" --checkpoint finetuned/checkpoint.safetensors

Stop it with Ctrl-C and run it again, and it goes on with the losses that it would have had without the stop.
It starts an embedded server, unless TELETENSOR_URL names another.
"""

import argparse
import codecs
import contextlib
import hashlib
import math
import signal
import sys
import threading
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray
from tqdm import tqdm

import teletensor as tt
from gpt2 import GPT2, MODEL, at_least, load

WARMUP_STEPS = 10
MAX_GRADIENT_NORM = 1.0
STEPS_PER_READ = 5


@dataclass(frozen=True)
class Settings:
    """All that decides the losses. A run resumes only with the same."""

    model: str
    text_sha256: str
    batch_size: int
    length: int
    learning_rate: float
    autocast: str | None
    seed: int


def read_text(path: Path) -> str:
    data = path.read_bytes()
    text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    if "\0" in text:
        raise UnicodeError("it has zero bytes")
    return text.replace("\r\n", "\n")


def learning_rate(settings: Settings, step: int) -> float:
    """It rises, and then falls with the step's square root. It needs no last step, so a run can be extended."""
    return settings.learning_rate * min((step + 1) / WARMUP_STEPS, math.sqrt(WARMUP_STEPS / (step + 1)))


def batch(tokens: NDArray[np.int64], settings: Settings, step: int) -> NDArray[np.int64]:
    """Pieces from random places of the text, each with one more token to predict."""
    starts = np.random.default_rng([settings.seed, step]).integers(
        0, len(tokens) - settings.length, settings.batch_size
    )
    return np.stack([tokens[start : start + settings.length + 1] for start in starts])


class Trainer:
    def __init__(self, model: GPT2, tokens: NDArray[np.int64], settings: Settings) -> None:
        self.model, self.tokens, self.settings = model.train(), tokens, settings
        self.optimizer = tt.optim.AdamW(model.parameters())
        self.scaler = tt.GradScaler(enabled=settings.autocast == "float16")
        self.losses: list[float] = []
        self.compiled_update = tt.compile(self.update)

    def step(self, step: int) -> tt.Tensor:
        """Queue one step and give its loss. Its randomness comes from its number, so no random state is saved."""
        tt.random.seed(self.settings.seed << 32 | step)
        self.optimizer.param_groups[0]["lr"] = learning_rate(self.settings, step)
        return self.compiled_update(tt.asarray(batch(self.tokens, self.settings, step)))

    def update(self, ids: tt.Tensor) -> tt.Tensor:
        """This runs once, to be recorded. The seed, the learning rate and the scale still change with each step."""
        with tt.autocast(self.settings.autocast) if self.settings.autocast else contextlib.nullcontext():
            loss = self.model.loss(ids)
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        tt.nn.utils.clip_grad_norm_(self.model.parameters(), MAX_GRADIENT_NORM)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return loss.detach()

    def advance(self, count: int) -> None:
        """Take some steps, with one round trip for all their losses."""
        done = len(self.losses)
        self.losses += tt.stack([self.step(step) for step in range(done, done + count)]).tolist()

    def save(self, path: Path) -> None:
        """One file, which `tt.save` replaces whole or not at all. The number of losses is the step."""
        states = {name: getattr(self, name).state_dict() for name in ("model", "optimizer", "scaler")}
        tt.save(path, {"losses": tt.asarray(self.losses), "settings": asdict(self.settings), **states})

    def resume(self, path: Path) -> None:
        checkpoint = tt.load(path)
        if not isinstance(checkpoint, dict) or not checkpoint.keys() >= {"losses", "settings"}:
            raise ValueError("it is not a checkpoint of this program")
        saved = checkpoint["settings"]
        for name, value in asdict(self.settings).items():
            if saved.get(name) != value:
                other = "another text" if name == "text_sha256" else f"--{name.replace('_', '-')} {saved.get(name)}"
                raise ValueError(f"it was trained with {other}")
        for name in ("model", "optimizer", "scaler"):
            getattr(self, name).load_state_dict(checkpoint[name])
        self.losses = checkpoint["losses"].tolist()


def draw(losses: list[float], title: str, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    steps, window = np.arange(1, len(losses) + 1), min(len(losses) // 5, 50)
    axes.plot(steps, losses, ".-", color="C0", alpha=0.4 if window > 1 else 1, linewidth=1, label="each step")
    if window > 1:
        means = np.convolve(losses, np.ones(window) / window, "valid")
        axes.plot(steps[: len(means)] + (window - 1) / 2, means, color="C0", label=f"mean of {window} steps")
        axes.legend()
    axes.set_title(title, parse_math=False)
    axes.set(xlabel="step", ylabel="training loss (nats per token)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=150)


@contextlib.contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """The first Ctrl-C only sets the event, so that no step is cut in half. The second ends the program."""
    interrupted = threading.Event()

    def on_interrupt(*_: object) -> None:
        interrupted.set()
        signal.signal(signal.SIGINT, previous)

    previous = signal.signal(signal.SIGINT, on_interrupt)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, previous)


def train(trainer: Trainer, steps: int, save_every: int, checkpoint: Path) -> None:
    done = len(trainer.losses)
    with deferred_interrupt() as interrupted, tqdm(total=steps, initial=done, unit="step", disable=None) as bar:
        while done < steps:
            count = min(STEPS_PER_READ, steps - done, save_every - done % save_every)
            trainer.advance(count)
            done += count
            if not math.isfinite(trainer.losses[-1]):
                sys.exit(f"error: the loss is {trainer.losses[-1]} at step {done}; try a lower --learning-rate")
            bar.set_postfix(loss=f"{trainer.losses[-1]:.3f}", refresh=False)
            bar.update(count)
            stops = interrupted.is_set() or done == steps
            if stops or done % save_every == 0:
                trainer.save(checkpoint)
                tqdm.write(f"step {done}: loss {trainer.losses[-1]:.4f}, saved {checkpoint}")
                sys.stdout.flush()
            if stops:
                return


def command_line() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description="Fine-tune GPT-2 on a text file.",
        epilog="Ctrl-C saves and stops within a few steps. The same command then resumes, also with more --steps.",
    )
    add = parser.add_argument
    add("text", type=Path, help="a file of UTF-8 text")
    add("--output", type=Path, default="finetuned", help="folder for checkpoint.safetensors and loss.png (%(default)s)")
    add("--steps", type=at_least(1, 2**32), default=100, help="the step to train up to (%(default)s)")
    add("--save-every", type=at_least(1), default=50, help="steps between checkpoints (%(default)s)")
    add("--batch-size", type=at_least(1), default=4, help="pieces of text in a step (%(default)s)")
    add("--length", type=at_least(1), default=128, help="tokens in a piece (%(default)s)")
    add("--learning-rate", type=at_least(0.0), default=1e-4, help=f"its peak, at step {WARMUP_STEPS} (%(default)s)")
    add("--autocast", choices=["bfloat16", "float16"], help="multiply matrices in half precision, for a GPU")
    add("--seed", type=at_least(0, 2**32), default=0, help="chooses the pieces and the dropout (%(default)s)")
    add("--model", default=MODEL, help="a folder or a name on the Hugging Face Hub (%(default)s)")
    return parser


def main() -> None:
    parser = command_line()
    arguments = parser.parse_args()
    try:
        text = read_text(arguments.text)
    except OSError as error:
        parser.error(f"cannot read {arguments.text}: {error.strerror}")
    except UnicodeError as error:
        parser.error(f"{arguments.text} is not UTF-8 text: {error}")
    chosen = {name: value for name, value in vars(arguments).items() if name in Settings.__annotations__}
    settings = Settings(text_sha256=hashlib.sha256(text.encode()).hexdigest(), **chosen)
    checkpoint, picture = arguments.output / "checkpoint.safetensors", arguments.output / "loss.png"

    with tt.connect():
        try:
            model, tokenizer = load(arguments.model)
        except (OSError, ValueError, tt.TeletensorError) as error:
            parser.error(f"cannot load the model: {error}")
        if settings.length > (most := model.config["n_positions"]):
            parser.error(f"--length is {settings.length}, but the model reads at most {most} tokens")
        tokens = np.array(tokenizer.encode(text).ids, np.int64)
        if len(tokens) <= settings.length:
            parser.error(f"{arguments.text} has {len(tokens)} tokens, and needs more than --length, {settings.length}")
        try:
            arguments.output.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            parser.error(f"cannot make the folder {arguments.output}: {error.strerror}")

        trainer = Trainer(model, tokens, settings)
        if checkpoint.exists():
            try:
                trainer.resume(checkpoint)
            except (OSError, ValueError, tt.TeletensorError) as error:
                parser.error(f"cannot resume from {checkpoint}: {error}; to start anew, choose another --output")
            print(f"resuming after step {len(trainer.losses)}")
        train(trainer, arguments.steps, arguments.save_every, checkpoint)

    draw(trainer.losses, f"{Path(arguments.model).name} on {arguments.text.name}", picture)
    print(f"drew the losses of {len(trainer.losses)} steps in {picture}")
    if len(trainer.losses) < arguments.steps:
        print("stopped early; run the same command to go on", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    try:
        main()
    except tt.TeletensorError as error:
        raise SystemExit(f"error: {error}") from None
