"""Every error that can cross the wire. Each is also the builtin that a NumPy user would catch."""

import errno
import reprlib
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

_BY_CODE: dict[str, type["TeletensorError"]] = {}


class TeletensorError(Exception):
    """Base of all teletensor errors.

    `code` is a stable name for the kind of error, and `op` names the op that failed, if one did.
    """

    code: ClassVar[str] = "internal"

    def __init__(self, message: str, op: str | None = None, site: int | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.op = op
        # The sender's number for the place that issued the op, and that place once it is looked up.
        self.site = site
        self.location: str | None = None

    def __init_subclass__(cls) -> None:
        _BY_CODE.setdefault(cls.code, cls)

    def __str__(self) -> str:
        text = f"{self.op}: {self.message}" if self.op else self.message
        return f"{text} ({self.location})" if self.location else text


class InternalError(TeletensorError, RuntimeError):
    code = "internal"


class MalformedError(TeletensorError, ValueError):
    code = "malformed"


class ArgumentError(TeletensorError, ValueError):
    code = "invalid_argument"


class AxisError(ArgumentError, IndexError):
    code = "invalid_axis"


class ScalarOverflowError(ArgumentError, OverflowError):
    code = "overflow"


class DTypeError(TeletensorError, TypeError):
    code = "invalid_type"


class OutOfRangeError(TeletensorError, IndexError):
    code = "index_out_of_range"


class LinAlgError(TeletensorError, np.linalg.LinAlgError):
    """A matrix is singular, is not positive definite, or cannot be factored."""

    code = "invalid_matrix"


class ExchangeError(TeletensorError, BufferError):
    """DLPack cannot carry a tensor in the way that was asked for. Only a client raises this."""

    code = "invalid_argument"


class GradientError(TeletensorError, RuntimeError):
    """A gradient cannot be given, or could not be right. Only a client raises this."""

    code = "invalid_argument"


class StateError(ArgumentError, RuntimeError):
    """A saved state does not fit, or calls came in the wrong order. Only a client raises this."""


class ReadOnlyError(ArgumentError):
    code = "read_only"


class WaitTimeoutError(TeletensorError, TimeoutError):
    """A wait has lasted for the session's `timeout`. Only a client raises this."""

    code = "timeout"


class BacklogError(TeletensorError, RuntimeError):
    """An asyncio session has queued all that it may. Only a client raises this."""

    code = "backlog"


class UnknownOpError(TeletensorError, ValueError):
    code = "unknown_op"


class NotFoundError(TeletensorError, ValueError):
    code = "not_found"


class NotPublishedError(TeletensorError, KeyError):
    code = "not_published"


class TooLargeError(TeletensorError, ValueError):
    code = "too_large"


class MediaTypeError(TeletensorError, ValueError):
    code = "unsupported_media_type"


class OutOfMemoryError(TeletensorError, MemoryError):
    code = "out_of_memory"


class FileFormatError(TeletensorError, ValueError):
    """A file is truncated, damaged or foreign; or its format cannot hold what is to be saved."""

    code = "invalid_file"


class FileError(TeletensorError, OSError):
    code = "file_error"


class MissingFileError(FileError, FileNotFoundError):
    code = "file_not_found"
    errno = errno.ENOENT


class ForbiddenPathError(FileError, PermissionError):
    code = "file_forbidden"
    errno = errno.EACCES


class DiskFullError(FileError):
    code = "disk_full"
    errno = errno.ENOSPC


class UnavailableError(TeletensorError, ConnectionError):
    code = "unavailable"


class TooManyError(UnavailableError):
    """A tenant is at a limit that time, or its own other calls, will lift."""

    code = "too_many"


class UnauthorizedError(TeletensorError, PermissionError):
    code = "unauthorized"


class ForbiddenError(TeletensorError, PermissionError):
    code = "forbidden"


class VersionError(TeletensorError, ConnectionError):
    code = "version_mismatch"


class DeviceLostError(TeletensorError, ConnectionError):
    """The worker that held a tensor has died. The session goes on."""

    code = "device_lost"


class SessionEndedError(TeletensorError, ConnectionError):
    code = "session_ended"


class ServerRestartedError(SessionEndedError):
    code = "server_restarted"


def error_to_wire(error: TeletensorError) -> dict[str, Any]:
    return {"code": error.code, "message": error.message, "op": error.op, "site": error.site}


def error_from_wire(fields: Mapping[str, Any]) -> TeletensorError:
    """Rebuild an error. A code from a newer peer becomes the base class."""
    kind = _BY_CODE.get(fields.get("code", ""), TeletensorError)
    return kind(str(fields.get("message")), fields.get("op"), fields.get("site"))


class _Short(reprlib.Repr):
    def repr_Tensor(self, tensor: Any, level: int) -> str:
        """Its own repr would wait for the server."""
        return f"a {tensor.dtype} tensor of shape {tuple(tensor.shape)}"

    repr_Parameter = repr_Tensor


_SHORT = _Short()
_SHORT.maxstring = _SHORT.maxother = 80
_SHORT.maxlevel = 3


def shown(value: object) -> str:
    """A user's value for a message: quoted, on one line, and short however large it is."""
    try:
        return _SHORT.repr(value)
    except ValueError:  # an integer with too many digits to print
        return f"a huge {type(value).__name__}"


def format_bytes(count: int) -> str:
    for power, unit in ((50, "PiB"), (40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 1 << power:
            return f"{count / (1 << power):.1f} {unit}"
    return f"{count} bytes"
