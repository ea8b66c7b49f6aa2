"""A clean virtual environment, and commands that run as they would for someone who had activated it."""

import json
import os
import subprocess
import sys

from tests.support.server import clean_environment

# Far more than an install takes, unless the package index is slow.
INSTALL_SECONDS = 1200


def run(*command, check=True, **options):
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, **options)
    assert not (check and done.returncode), f"{command} failed:\n{done.stdout}\n{done.stderr}"
    return done


class Environment:
    def __init__(self, folder):
        self.bin = folder / "venv/bin"
        self.workdir = folder / "work"
        self.workdir.mkdir()
        run(sys.executable, "-m", "venv", self.bin.parent)

    def variables(self, **extra):
        variables = clean_environment(PATH=f"{self.bin}{os.pathsep}{os.environ['PATH']}", **extra)
        variables.pop("PYTHONPATH", None)
        return variables

    def run(self, program, *arguments, check=True, **variables):
        return run(self.bin / program, *arguments, check=check, cwd=self.workdir, env=self.variables(**variables))

    def install(self, *requirements):
        self.run("pip", "install", "--quiet", "--no-compile", *requirements)
        return self

    def packages(self):
        listing = json.loads(self.run("pip", "list", "--format", "json").stdout)
        return {package["name"].lower().replace("_", "-"): package["version"] for package in listing}
