"""TLS and mutual TLS, on both protocols."""

import numpy as np
import pytest

import teletensor as tt
from tests.support.certificates import issue
from tests.support.programs import run_program
from tests.support.relay import Relay
from tests.support.server import Server


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certificates")
    pairs = {name: issue(folder, name) for name in ("ca", "other-ca")}
    pairs |= {name: issue(folder, name, pairs["ca"]) for name in ("server", "client")}
    return {**pairs, "stranger": issue(folder, "stranger", pairs["other-ca"])}


@pytest.fixture(scope="module")
def secure(pairs):
    with Server("--tls-cert", pairs["server"].cert, "--tls-key", pairs["server"].key) as running:
        yield running


@pytest.fixture(scope="module")
def mutual(pairs):
    server = pairs["server"]
    with Server("--tls-cert", server.cert, "--tls-key", server.key, "--tls-client-ca", pairs["ca"].cert) as running:
        yield running


def test_data_travels_over_tls_and_resumes_after_a_cut(secure, pairs, transport):
    values = np.arange(1 << 20)
    with Relay(secure.port(transport)) as relay:
        with tt.connect(f"{transport}s://localhost:{relay.port}", ca_file=pairs["ca"].cert):
            relay.cut_after_bytes = 3_000_000
            np.testing.assert_array_equal(tt.asarray(values).into_data(), values)
        assert relay.cuts == 1


def test_a_server_that_is_not_trusted_is_refused(secure, pairs, transport):
    for options in ({}, {"ca_file": pairs["other-ca"].cert}):
        with pytest.raises(ConnectionError, match="give that as ca_file"):
            tt.connect(secure.url(transport), **options)


def test_the_wrong_scheme_gets_advice(secure, server, transport):
    with pytest.raises(ConnectionError, match=f"if it has TLS, use {transport}s://"):
        tt.connect(f"{transport}://127.0.0.1:{secure.port(transport)}")
    with pytest.raises(ConnectionError, match=f"if it has no TLS, use {transport}://"):
        tt.connect(f"{transport}s://127.0.0.1:{server.port(transport)}")


def test_mutual_tls_lets_in_only_a_certificate_of_its_authority(mutual, pairs, transport):
    ca_file, client, stranger = pairs["ca"].cert, pairs["client"], pairs["stranger"]
    with pytest.raises(ConnectionError, match="give cert_file and key_file"):
        tt.connect(mutual.url(transport), ca_file=ca_file)
    with pytest.raises(ConnectionError):
        tt.connect(mutual.url(transport), ca_file=ca_file, cert_file=stranger.cert, key_file=stranger.key)
    files = {"TELETENSOR_CA_FILE": ca_file, "TELETENSOR_CERT_FILE": client.cert, "TELETENSOR_KEY_FILE": client.key}
    assert run_program("print(tt.ones(1).item())", mutual.url(transport), **files) == "1.0"


def test_a_bad_file_is_named(secure, server, pairs, transport):
    url = secure.url(transport)
    with pytest.raises(OSError, match="ca_file: there is no file"):
        tt.connect(url, ca_file="missing.pem")
    with pytest.raises(ValueError, match="ca_file must be a PEM certificate"):
        tt.connect(url, ca_file=__file__)
    with pytest.raises(ValueError, match="a PEM certificate and its key"):
        tt.connect(url, cert_file=pairs["client"].cert, key_file=pairs["server"].key)
    with pytest.raises(ValueError, match="https:// or grpcs://"):
        tt.connect(server.url(transport), ca_file=pairs["ca"].cert)
