"""A stand-in for a Docker engine that has every image and nothing else, and refuses to create a container."""

import contextlib
import http.server
import json
import re
import threading
import urllib.parse

ANSWERS = {
    "HEAD /_ping": (200, {}),
    "GET /(_ping|version|info)": (200, {"ApiVersion": "1.48", "OSType": "linux"}),
    "GET /(containers/json|images/json|networks)": (200, []),
    "GET /volumes": (200, {"Volumes": []}),
    "GET /images/.*/json": (200, {"Id": "sha256:" + "0" * 64, "Os": "linux", "Config": {}}),
    "POST /(networks|volumes)/create": (201, {"Id": "new"}),
    "POST /containers/create": (400, {"message": "this engine runs nothing"}),
    ".*": (404, {"message": "not found"}),
}


class _Handler(http.server.BaseHTTPRequestHandler):
    def answer(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        path = re.sub(r"^/v[\d.]+/", "/", urllib.parse.urlsplit(self.path).path)
        status, body = next(ANSWERS[each] for each in ANSWERS if re.fullmatch(each, f"{self.command} {path}"))
        self.send_response(status)
        self.send_header("api-version", "1.48")
        self.send_header("content-type", "application/json")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(json.dumps(body).encode())

    do_GET = do_HEAD = do_POST = answer

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def empty_engine():
    """Its address, for DOCKER_HOST."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as listener:
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        try:
            yield f"tcp://127.0.0.1:{listener.server_port}"
        finally:
            listener.shutdown()
