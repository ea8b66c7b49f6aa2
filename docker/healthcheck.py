"""Exits with 0 if the server in this container takes work. The image has no curl.

It cannot see the server's flags, so it finds out by trying whether the port has TLS.
"""

import contextlib
import http.client
import os
import ssl
import sys

# Two tries fit into the Dockerfile's timeout.
SECONDS = 4
HUNG_UP = (ConnectionResetError, BrokenPipeError, ssl.SSLError)


def readiness(connection: http.client.HTTPConnection) -> int:
    with contextlib.closing(connection):
        connection.request("GET", "/readyz")
        return connection.getresponse().status


def readiness_over_tls(port: int) -> int | None:
    """None if the server shakes hands but wants a client certificate, and there is none to show."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    # The certificate is for the server's public name, and nothing secret is sent.
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if certificate := os.environ.get("TELETENSOR_CERT_FILE"):
        try:
            context.load_cert_chain(certificate, os.environ.get("TELETENSOR_KEY_FILE") or None, password="")
        except OSError as error:
            sys.exit(f"TELETENSOR_CERT_FILE and TELETENSOR_KEY_FILE must be a PEM certificate and its key: {error}")
    connection = http.client.HTTPSConnection("127.0.0.1", port, timeout=SECONDS, context=context)
    # In TLS 1.3 the client's side of the handshake ends before the server judges its certificate.
    connection.connect()
    try:
        return readiness(connection)
    except HUNG_UP:
        if certificate:
            raise
        return None


def main() -> None:
    port = int(os.environ.get("TELETENSOR_HTTP_PORT") or 8000)
    status: int | None
    try:
        try:
            # Unlike urllib, http.client ignores the proxy settings that Docker may pass into a container.
            status = readiness(http.client.HTTPConnection("127.0.0.1", port, timeout=SECONDS))
        except (*HUNG_UP, http.client.BadStatusLine):
            status = readiness_over_tls(port)
    except (OSError, http.client.HTTPException) as error:
        sys.exit(f"no answer on port {port}: {error}")
    if status is None:
        print("the server answers a TLS handshake; to ask /readyz, set TELETENSOR_CERT_FILE and TELETENSOR_KEY_FILE")
    elif status != 200:
        sys.exit(f"/readyz answered {status}")


if __name__ == "__main__":
    main()
