"""Other web servers on loopback."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextlib.contextmanager
def site(answer):
    """Gives its address. `answer` takes a GET's path, and gives the status, the headers and the body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = answer(self.path)
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            with contextlib.suppress(ConnectionError):
                self.wfile.write(body)

        def log_message(self, *details):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def under_prefix(prefix, server, token):
    """A proxy that has the server under a path, and nothing anywhere else."""

    def answer(path):
        if not path.startswith(f"{prefix}/"):
            return 404, {}, b""
        response = server.get(path.removeprefix(prefix), token)
        return response.status_code, response.headers, response.content

    return site(answer)
