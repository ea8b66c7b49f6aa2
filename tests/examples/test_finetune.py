import signal

import numpy as np
import pytest
from PIL import Image

import teletensor as tt
from examples.finetune import MAX_GRADIENT_NORM, Settings, Trainer, batch, learning_rate, read_text
from examples.gpt2 import MODEL, load
from tests.examples import oracles

pytestmark = pytest.mark.slow

TEXT = "".join(f"{number} green bottles hang on the wall, and one of them may fall.\n" for number in range(40))


@pytest.fixture
def command(tiny_gpt2, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    settings = ("--model", tiny_gpt2, "--length", 16, "--learning-rate", 0.02, "--output", tmp_path / "out")
    return ("finetune.py", tmp_path / "text.txt", *settings)


@pytest.fixture
def losses_in(roomy_session, tmp_path):
    return lambda folder: tt.load(tmp_path / folder / "checkpoint.safetensors")["losses"].tolist()


@pytest.mark.full
def test_distilgpt2_has_the_losses_of_pytorch_and_waits_once_for_all_steps(roomy_session):
    import torch
    from transformers import AutoModelForCausalLM

    model, tokenizer = load()
    tokens, settings = np.array(tokenizer.encode(TEXT).ids), Settings(MODEL, "", 2, 24, 1e-3, None, 0)
    trainer = Trainer(model, tokens, settings)
    model.eval()  # The two would drop different elements.
    before = roomy_session.stats().round_trips

    trainer.advance(4)

    assert roomy_session.stats().round_trips - before == 1
    theirs, losses = AutoModelForCausalLM.from_pretrained(MODEL).eval(), []
    optimizer = torch.optim.AdamW(theirs.parameters())
    for step in range(4):
        optimizer.param_groups[0]["lr"] = learning_rate(settings, step)
        loss = oracles.gpt2_loss(theirs, torch.tensor(batch(tokens, settings, step)))
        loss.backward()
        assert torch.nn.utils.clip_grad_norm_(theirs.parameters(), MAX_GRADIENT_NORM) > MAX_GRADIENT_NORM
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    np.testing.assert_allclose(trainer.losses, losses, rtol=0, atol=2e-4)
    assert losses[-1] < losses[0] - 1


@pytest.mark.parametrize("options", [(), ("--autocast", "bfloat16"), ("--autocast", "float16")], ids=str)
def test_a_resumed_run_has_the_losses_of_an_unbroken_one(call, command, losses_in, tmp_path, options):
    call(*command, *options, "--steps", 12, "--output", tmp_path / "unbroken")
    call(*command, *options, "--steps", 7)

    done = call(*command, *options, "--steps", 12)

    assert "resuming after step 7" in done.stdout
    assert losses_in("out") == losses_in("unbroken")
    assert losses_in("out")[-1] < losses_in("out")[0] - 0.5


def test_ctrl_c_saves_the_program_s_steps_and_draws_their_losses(start, call, command, losses_in, tmp_path):
    program = start(*command, "--steps", 1_000_000, "--save-every", 7)
    assert program.stdout.readline().startswith("step 7: loss")

    program.send_signal(signal.SIGINT)

    program.communicate()
    assert program.returncode == 130
    with Image.open(tmp_path / "out/loss.png") as picture:
        assert picture.format == "PNG"
    steps = len(losses_in("out")) + 2
    call(*command, "--steps", steps)
    call(*command, "--steps", steps, "--output", tmp_path / "unbroken")
    assert losses_in("out") == losses_in("unbroken")


def test_generation_takes_the_fine_tuned_weights(call, command, tiny_gpt2, tmp_path):
    call(*command, "--steps", 20)
    generate = ("gpt2.py", "green", "--model", tiny_gpt2, "--tokens", 10)

    tuned = call(*generate, "--checkpoint", tmp_path / "out/checkpoint.safetensors")

    assert tuned.returncode == 0
    assert set(tuned.stdout) <= set(TEXT)
    assert not set(call(*generate).stdout) <= set(TEXT)


def test_a_checkpoint_of_other_settings_or_another_text_is_refused_and_kept(call, command, losses_in):
    call(*command, "--steps", 1)

    assert "it was trained with --batch-size 4" in call(*command, "--batch-size", 2).stderr
    command[1].write_text(TEXT.upper())
    assert "it was trained with another text" in call(*command).stderr
    assert len(losses_in("out")) == 1


def test_a_damaged_checkpoint_is_reported_and_not_overwritten(call, command, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/checkpoint.safetensors").write_text("damaged")

    assert "cannot resume from" in call(*command).stderr
    assert (tmp_path / "out/checkpoint.safetensors").read_text() == "damaged"


def test_a_run_that_diverges_stops_without_saving(call, command, tmp_path):
    done = call(*command, "--learning-rate", 1e30, "--steps", 5)

    assert "try a lower --learning-rate" in done.returncode
    assert not (tmp_path / "out/checkpoint.safetensors").exists()


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, (), "No such file"),
        ("café au lait".encode("latin-1"), (), "is not UTF-8 text"),
        (TEXT.encode("utf-16-le"), (), "is not UTF-8 text"),
        (b"", (), "has 0 tokens"),
        (b"x" * 16, (), "has 16 tokens, and needs more than --length, 16"),
        (TEXT.encode(), ("--length", 33), "the model reads at most 32 tokens"),
    ],
    ids=["missing", "latin-1", "zero bytes", "empty", "one token short", "pieces too long"],
)
def test_a_text_that_cannot_be_trained_on_is_explained(call, command, content, options, message):
    command[1].unlink()
    if content is not None:
        command[1].write_bytes(content)

    done = call(*command, *options)

    assert done.returncode == 2
    assert message in done.stderr


def test_the_shortest_text_is_one_token_longer_than_a_piece(call, command, losses_in):
    command[1].write_text("x" * 17)

    call(*command, "--steps", 1)

    assert len(losses_in("out")) == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_and_windows_line_ends_are_not_trained_on(tmp_path, encoding):
    (tmp_path / "text.txt").write_bytes("café\r\n".encode(encoding))

    assert read_text(tmp_path / "text.txt") == "café\n"
