import json
import subprocess
import sys

import numpy as np
import pytest

from tests.support.server import Server, clean_environment

MODEL, TEXT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "It's a wonderful film!"


@pytest.mark.full
@pytest.mark.timeout(600)
def test_the_printed_curl_command_gives_pytorchs_logits_after_the_program_has_ended(pytestconfig):
    import transformers

    with Server() as server:
        environment = clean_environment(TELETENSOR_URL=server.http_url, no_proxy="127.0.0.1")
        program = [sys.executable, pytestconfig.rootpath / "examples/serve_huggingface.py", MODEL, TEXT]
        command = subprocess.check_output(program, env=environment, text=True)

        answer = json.loads(subprocess.check_output(["sh", "-c", command], env=environment))

    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL)
    expected = model(**transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt")).logits
    np.testing.assert_allclose(answer["outputs"]["logits"]["data"], expected.detach(), rtol=0, atol=1e-3)
