"""One line for each event, as text or as JSON. A record's `fields` are data, and never start a line of their own."""

import contextvars
import datetime
import enum
import json
import logging
import re
from typing import Any

request_id: contextvars.ContextVar[str | None] = contextvars.ContextVar("request_id", default=None)

_PLAIN = re.compile(r"[A-Za-z0-9_./:{}-]+")
# No event is given a token, but the message of an unexpected error may quote what a caller sent.
_TOKEN = re.compile(r"tt_[0-9a-f]{16,}")


class Format(enum.StrEnum):
    TEXT = "text"
    JSON = "json"


class Level(enum.StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    fields = {"request_id": request_id.get(), **getattr(record, "fields", {})}
    return {name: value for name, value in fields.items() if value is not None}


def _without_tokens(line: str) -> str:
    return _TOKEN.sub("tt_...", line)


def _printable(text: str) -> str:
    return text if text.isprintable() else json.dumps(text)


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        pairs = (
            f" {name}={value if _PLAIN.fullmatch(str(value)) else json.dumps(value)}"
            for name, value in _fields(record).items()
        )
        line = f"{self.formatTime(record)} teletensor {record.levelname} {_printable(record.getMessage())}"
        # Indented, so that a newline in an error's message cannot start what looks like an event.
        traceback = self.formatException(record.exc_info).split("\n") if record.exc_info else []
        return _without_tokens("\n    ".join([line + "".join(pairs), *map(_printable, traceback)]))


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.datetime.fromtimestamp(record.created, datetime.UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname.lower(), "message": record.getMessage(), **_fields(record)}
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return _without_tokens(json.dumps(line))


def _is_worth_a_line(record: logging.LogRecord) -> bool:
    """grpcio ignores a send to a caller who has left, but logs an error if the send fails before it hears of that."""
    error = record.exc_info[1] if record.exc_info else None
    return not (record.name.startswith("grpc.") and type(error).__name__ == "ExecuteBatchError")


def configure(style: Format, level: Level) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if style is Format.JSON else _Text())
    handler.addFilter(_is_worth_a_line)
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger(__package__).setLevel(level.upper())
