import json
import runpy
import subprocess
import sys

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import teletensor as tt
from examples.gpt2 import GPT2
from tests.support.server import Server, clean_environment

TINY_GPT2 = {
    **{"model_type": "gpt2", "vocab_size": 256, "n_positions": 32, "n_embd": 16, "n_head": 2, "n_layer": 2},
    **{"attn_pdrop": 0.1, "embd_pdrop": 0.1, "resid_pdrop": 0.1, "layer_norm_epsilon": 1e-5, "eos_token_id": None},
}


@pytest.fixture(scope="session")
def roomy_server():
    """Real models need more memory than the shared server allows."""
    with Server() as running:
        yield running
        assert "Traceback" not in running.log, running.log


@pytest.fixture
def roomy_session(roomy_server):
    with tt.connect(roomy_server.grpc_url, new=True) as session:
        yield session


@pytest.fixture(scope="session")
def tiny_gpt2(roomy_server, tmp_path_factory):
    """A model folder with random weights, whose tokens are bytes."""
    folder = tmp_path_factory.mktemp("tiny-gpt2")
    (folder / "config.json").write_text(json.dumps(TINY_GPT2))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    with tt.connect(roomy_server.grpc_url, new=True):
        tt.random.seed(0)
        weights = {name: tt.random.normal(0, 0.3, x.shape) for name, x in GPT2(TINY_GPT2).state_dict().items()}
        tt.save(folder / "model.safetensors", weights)
    return folder


@pytest.fixture
def call(pytestconfig, roomy_server, monkeypatch, capsys):
    """Runs an example's command line in this process, which saves the time of its imports."""

    def run(name, *arguments):
        script = str(pytestconfig.rootpath / "examples" / name)
        monkeypatch.setenv("TELETENSOR_URL", roomy_server.grpc_url)
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        try:
            runpy.run_path(script, run_name="__main__")
            status = 0
        except SystemExit as stop:
            status = stop.code
        return subprocess.CompletedProcess(sys.argv, status, *capsys.readouterr())

    return run


@pytest.fixture
def start(pytestconfig, tmp_path):
    """Starts an example as a user would, with an embedded server, where PyTorch cannot be imported."""
    blocked = tmp_path / "blocked"
    blocked.mkdir()
    for module in ("torch", "transformers"):
        (blocked / f"{module}.py").write_text("raise RuntimeError('an example must not need this')")
    processes = []

    def run(name, *arguments):
        command = [sys.executable, pytestconfig.rootpath / "examples" / name, *map(str, arguments)]
        environment = clean_environment(PYTHONPATH=str(blocked))
        processes.append(subprocess.Popen(command, env=environment, cwd=tmp_path, stdout=subprocess.PIPE, text=True))
        return processes[-1]

    yield run
    for process in processes:
        with process:
            process.kill()
