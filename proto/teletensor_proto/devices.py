"""The names of devices: a backend's name, and perhaps a colon and a number."""

from collections.abc import Sequence

from .errors import ArgumentError, shown


def canonical(name: str) -> str:
    """A backend's name alone stands for its device 0."""
    name = name.strip().lower()
    return name if ":" in name else f"{name}:0"


def find_device(name: object, devices: Sequence[str]) -> str:
    """The one of a server's devices that a user means."""
    if isinstance(name, str):
        for device in devices:
            if name == device or canonical(name) == canonical(device):
                return device
    raise ArgumentError(f"there is no device {shown(name)}; the server has {', '.join(devices)}")
