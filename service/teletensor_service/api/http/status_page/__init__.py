"""The status page, put together as one document so that it needs no other route and works under any path prefix."""

import base64
import hashlib
import string
from importlib import resources


def _read(*names: str) -> str:
    return "\n".join(resources.files(__name__).joinpath(name).read_text("utf-8") for name in names)


def _source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


_STYLE = _read("page.css")
_SCRIPT = _read("elements.js", "chart.js", "panels.js", "polling.js")
_POLICY = (
    "default-src 'none'",
    f"script-src {_source(_SCRIPT)}",
    f"style-src {_source(_STYLE)}",
    "connect-src 'self'",
    "img-src data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # The browser itself then refuses to parse a string as HTML, so no later change can turn a name into markup.
    "require-trusted-types-for 'script'",
)

HTML = string.Template(_read("page.html")).substitute(style=_STYLE, script=_SCRIPT)
HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-store",
}
