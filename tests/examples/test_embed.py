import json
import re
import subprocess
import sys

import numpy as np
import pytest
from huggingface_hub import snapshot_download

from examples.embed import BATCH_SIZE, FILES, MODEL, Encoder
from tests.support.server import clean_environment

SENTENCES = [
    "Hello.",
    "The quick brown fox jumps over the lazy dog, twice, before the farmer wakes up.",
    "",
    "Ünïcödé, 漢字 and emoji 🙂 are tokens too",
    " ".join(f"word{number}" for number in range(400)),
]
# What the model's card says that it reads of a sentence.
MOST_TOKENS = 256


@pytest.fixture(scope="module")
def embed_with_transformers():
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL)
    assert len(tokenizer(SENTENCES[-1], verbose=False).input_ids) > model.config.max_position_embeddings

    @torch.no_grad()
    def embed(sentences):
        batch = tokenizer(sentences, padding=True, truncation=True, max_length=MOST_TOKENS, return_tensors="pt")
        mask = batch.attention_mask[..., None]
        mean = (model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)
        return torch.nn.functional.normalize(mean).numpy()

    return embed


@pytest.fixture
def run_example(pytestconfig):
    def run(*arguments, python_flags=()):
        command = [sys.executable, *python_flags, pytestconfig.rootpath / "examples/embed.py", *arguments]
        return subprocess.run(command, env=clean_environment(), capture_output=True, text=True)

    return run


@pytest.mark.full
@pytest.mark.parametrize(
    "sentences",
    [SENTENCES, SENTENCES[:1], [f"{'very ' * number}long" for number in range(BATCH_SIZE + 3)]],
    ids=["padded and truncated", "one sentence", "more than a batch"],
)
def test_a_forward_pass_agrees_with_transformers_and_takes_one_round_trip(session, embed_with_transformers, sentences):
    encoder = Encoder()
    before = session.stats()

    embeddings = encoder(sentences).into_data()

    after = session.stats()
    assert after.round_trips - before.round_trips == 1
    assert after.bytes_in_use == before.bytes_in_use
    np.testing.assert_allclose(embeddings, embed_with_transformers(sentences), rtol=0, atol=1e-4, strict=True)


@pytest.mark.full
def test_the_command_ranks_sentences_by_meaning_without_importing_torch(run_example):
    sentences = ["A dog barks.", "A puppy yelps.", "Interest rates rose."]
    folder = snapshot_download(MODEL, allow_patterns=FILES)

    done = run_example("--model", folder, *sentences, python_flags=("-X", "importtime"))

    assert done.returncode == 0, done.stderr
    same, near, far = (float(re.search(rf"(\S+)  {sentence}", done.stdout)[1]) for sentence in sentences)
    assert same == 1 > near > far + 0.3
    imported = set(re.findall(r"^import time:.*\| +(\w+)", done.stderr, re.MULTILINE))
    assert "teletensor" in imported
    assert not imported & {"torch", "transformers"}


def test_the_command_names_the_files_that_a_model_folder_lacks(run_example, tmp_path):
    done = run_example("--model", tmp_path)

    assert done.returncode == 2
    assert f"{tmp_path} has no config.json, model.safetensors" in done.stderr


def test_a_model_of_another_architecture_is_refused(tmp_path):
    for name in FILES:
        (tmp_path / name).write_text(json.dumps({"model_type": "mpnet", "hidden_act": "gelu"}))

    with pytest.raises(ValueError, match="is not a BERT"):
        Encoder(str(tmp_path))
