"""A certificate authority for one test, and certificates that it signs."""

import subprocess
from typing import NamedTuple


class Pair(NamedTuple):
    cert: str
    key: str


def issue(folder, name, authority=None):
    """Valid for loopback. Without an authority it is one itself."""
    pair = Pair(str(folder / f"{name}.crt"), str(folder / f"{name}.key"))
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    command += ["-days", "2", "-subj", f"/CN={name}", "-out", pair.cert, "-keyout", pair.key]
    if authority:
        command += ["-CA", authority.cert, "-CAkey", authority.key, "-addext", "basicConstraints=CA:FALSE"]
        command += ["-addext", "subjectAltName=IP:127.0.0.1,DNS:localhost"]
    else:
        command += ["-addext", "keyUsage=keyCertSign"]
    subprocess.run(command, check=True, capture_output=True)
    return pair
