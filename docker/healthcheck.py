"""Exits with 0 if the server in this container takes work. The image has no curl."""

import http.client
import os
import sys


def main() -> None:
    port = int(os.environ.get("TELETENSOR_HTTP_PORT") or 8000)
    # Unlike urllib, http.client ignores the proxy settings that Docker may pass into a container.
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=5)
    try:
        connection.request("GET", "/readyz")
        status = connection.getresponse().status
    except (OSError, http.client.HTTPException) as error:
        sys.exit(f"no answer on port {port}: {error}")
    if status != 200:
        sys.exit(f"/readyz answered {status}")


if __name__ == "__main__":
    main()
