"""Outside programs on loopback, with the configuration that is committed."""

import contextlib
import socket
import subprocess

from tests.support.server import eventually


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def substituted(text, replacements):
    for old, new in replacements.items():
        assert old in text, f"the file no longer has {old!r}"
        text = text.replace(old, str(new))
    return text


@contextlib.contextmanager
def listening(command, port, log, **options):
    """The process, once it takes connections."""
    with log.open("a") as output, subprocess.Popen(command, stdout=output, stderr=output, **options) as process:

        def takes_connections():
            assert process.poll() is None, log.read_text()
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        try:
            eventually(takes_connections, 60)
            yield process
        finally:
            process.terminate()
            try:
                process.wait(30)
            finally:
                process.kill()
