"""Runs a user's program in a process of its own."""

import subprocess
import sys
import textwrap

from tests.support.server import clean_environment


def run_program(source, url=None, **environment):
    """What it printed. It has `tt` imported, and must exit with 0 and nothing on standard error."""
    if url is not None:
        environment["TELETENSOR_URL"] = url
    finished = subprocess.run(
        [sys.executable, "-c", "import teletensor as tt\n" + textwrap.dedent(source)],
        env=clean_environment(**environment),
        capture_output=True,
        text=True,
        timeout=90,
    )
    assert (finished.returncode, finished.stderr) == (0, ""), finished.stderr
    return finished.stdout.strip()
