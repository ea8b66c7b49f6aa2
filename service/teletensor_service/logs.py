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


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        message = record.message if record.message.isprintable() else json.dumps(record.message)
        pairs = (
            f" {name}={value if _PLAIN.fullmatch(str(value)) else json.dumps(value)}"
            for name, value in _fields(record).items()
        )
        return f"{self.formatTime(record)} teletensor {record.levelname} {message}{''.join(pairs)}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.datetime.fromtimestamp(record.created, datetime.UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname.lower(), "message": record.getMessage(), **_fields(record)}
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


def configure(style: Format, level: Level) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if style is Format.JSON else _Text())
    logging.basicConfig(handlers=[handler])
    logging.getLogger(__package__).setLevel(level.upper())
