import itertools
import json
import shutil

import numpy as np
import pytest
from tokenizers import Tokenizer

import teletensor as tt
from examples.gpt2 import MODEL, TOKENS_AHEAD, choose, load, pieces_of_text, read_ahead

PROMPT = "In a shocking finding, scientists discovered a herd of"


@pytest.fixture(scope="module")
def continuation_by_transformers():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL)
    prompt = tokenizer(PROMPT, return_tensors="pt")
    ids = model.generate(**prompt, max_new_tokens=50, do_sample=False)[0, prompt.input_ids.shape[1] :].tolist()
    assert len(ids) == 50
    assert len(set(ids)) > 10
    return ids, tokenizer.decode(ids)


@pytest.mark.full
def test_distilgpt2_gives_the_50_greedy_tokens_of_transformers_in_one_round_trip(
    roomy_session, continuation_by_transformers
):
    model, tokenizer = load()
    before = roomy_session.stats().round_trips

    tokens = tt.concat(list(model.generate(tt.asarray([tokenizer.encode(PROMPT).ids]), 50)), axis=1).tolist()

    assert tokens == [continuation_by_transformers[0]]
    assert roomy_session.stats().round_trips - before == 1


@pytest.mark.full
def test_the_program_prints_the_text_of_transformers_without_pytorch(start, continuation_by_transformers):
    program = start("gpt2.py", PROMPT)

    assert program.communicate()[0] == f"{PROMPT}{continuation_by_transformers[1]}\n"
    assert program.returncode == 0


@pytest.mark.parametrize("length", [1, 5])
def test_the_cache_gives_the_tokens_of_a_whole_forward_pass(roomy_session, tiny_gpt2, length):
    model, _ = load(str(tiny_gpt2))
    tt.random.seed(0)
    prompts = tt.random.integers(256, size=(8, length))

    ids = tt.concat([prompts, *model.generate(prompts, 32 - length)], axis=1)

    assert ids[:, length:].tolist() == model(ids[:, :-1]).argmax(-1)[:, length - 1 :].tolist()


def test_samples_follow_the_tempered_softmax_of_the_top_logits(roomy_session):
    tt.random.seed(0)
    logits = tt.broadcast_to(tt.log(tt.asarray([2.0, 0.9, 3.0, 1.0])), (20_000, 4))

    shares = np.bincount(choose(logits, temperature=0.5, top_k=3).into_data().ravel()) / len(logits)

    np.testing.assert_allclose(shares, np.array([4, 0, 9, 1]) / 14, atol=0.01)


def test_each_token_after_the_first_ones_is_one_instruction(roomy_session, tiny_gpt2):
    tokens = load(str(tiny_gpt2))[0].generate(tt.asarray([[1, 2, 3]]), 20)
    next(tokens), next(tokens)
    before = roomy_session.stats().ops

    assert len(list(tokens)) == 18 == roomy_session.stats().ops - before


def test_tokens_are_read_in_order_with_a_few_queued_ahead(roomy_session):
    tokens = (tt.asarray([[number]]) for number in range(100))

    assert list(itertools.islice(read_ahead(tokens), 3)) == [0, 1, 2]
    assert list(read_ahead(tokens)) == list(range(2 + TOKENS_AHEAD, 100))


def test_text_comes_in_whole_characters_and_stops_before_the_end_token(tiny_gpt2):
    tokenizer = Tokenizer.from_file(str(tiny_gpt2 / "tokenizer.json"))
    ids, (end,) = tokenizer.encode("a漢b.c").ids, tokenizer.encode(".").ids

    assert list(pieces_of_text(ids, tokenizer, end)) == ["a", "漢", "b", ""]
    assert "".join(pieces_of_text(ids[:3], tokenizer, end)) == tokenizer.decode(ids[:3])


def test_a_seed_makes_sampling_repeatable(call, tiny_gpt2):
    arguments = ("gpt2.py", "Hi", "--model", tiny_gpt2, "--tokens", 20, "--temperature", 1, "--top-k", 1000, "--seed")

    first, again, other = (call(*arguments, seed).stdout for seed in (1, 1, 2))

    assert first == again != other


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([""], "the prompt is empty"),
        (["caf\udce9"], "bytes that are not text"),
        (["x" * 30, "--tokens", 3], "the prompt's 30 tokens and 3 new ones are more than the model's 32"),
        (["--tokens", 0], "--tokens: must be at least 1"),
        (["--temperature", "nan"], "--temperature: must be at least 0"),
        (["--checkpoint", "no-such-file"], "no-such-file"),
    ],
)
def test_bad_arguments_are_explained(call, tiny_gpt2, arguments, message):
    done = call("gpt2.py", "--model", tiny_gpt2, *arguments)

    assert done.returncode == 2
    assert message in done.stderr


def test_a_variant_that_the_example_does_not_implement_is_refused(tiny_gpt2, tmp_path):
    config = shutil.copytree(tiny_gpt2, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"activation_function": "relu"}))

    with pytest.raises(ValueError, match="is not a plain GPT-2"):
        load(str(config.parent))
