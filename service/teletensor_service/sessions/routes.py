"""Which device each tensor of a session is on, and so which engine each instruction and query is for.

It does no I/O. Whatever it cannot place goes to the first device, whose engine then names what is wrong with it.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from teletensor_proto import wire
from teletensor_proto.ops.manipulation import TO_DEVICE
from teletensor_proto.ops.table import on_different_devices
from teletensor_proto.wire import Instruction, Query


class Move(NamedTuple):
    """A `to_device` from one engine to another."""

    source_device: str
    source_id: int
    target_device: str
    target_id: int
    attrs: dict[str, Any]
    site: int | None


class Stretch(NamedTuple):
    """Consecutive instructions for one device."""

    device: str
    instructions: list[Instruction]


class Routes:
    def __init__(self, devices: Sequence[str]) -> None:
        self._devices = devices
        self._homes: dict[int, str] = {}

    def _home(self, tensor_id: object) -> str:
        return self._homes.get(tensor_id, self._devices[0]) if type(tensor_id) is int else self._devices[0]

    def steps(self, instructions: Sequence[Any], strict: bool) -> Iterator[Stretch | Move]:
        stretch = None
        for instruction in instructions:
            for step in self._place(instruction, strict):
                if isinstance(step, Stretch) and stretch and step.device == stretch.device:
                    stretch.instructions.extend(step.instructions)
                    continue
                if stretch:
                    yield stretch
                stretch = step if isinstance(step, Stretch) else None
                if stretch is None:
                    yield step
        if stretch:
            yield stretch

    def _place(self, instruction: Any, strict: bool) -> Sequence[Stretch | Move]:
        if type(instruction) is int:
            # An id is forgotten here even if a failure keeps its free from running, so an unknown one may be anywhere.
            home = self._homes.pop(instruction, None)
            return [Stretch(device, [instruction]) for device in self._devices if home in (device, None)]
        if not wire.is_well_formed(instruction):
            return [Stretch(self._devices[0], [instruction])]
        name, outputs, operands, attrs, site = instruction
        # Negative ids are the server's own. A move is made of strict jobs, in which an engine would allow them.
        if not strict and any(output <= 0 for output in outputs):
            return [Stretch(self._devices[0], [instruction])]
        if taken := [output for output in outputs if output in self._homes]:
            return [Stretch(self._homes[taken[0]], [instruction])]
        homes = [self._homes[each] for each in operands if type(each) is int and each in self._homes]
        if name == wire.SNAPSHOT and len(set(homes)) > 1 and len(outputs) == len(operands):
            singles = ((name, (output,), (each,), attrs, site) for output, each in zip(outputs, operands, strict=True))
            return [step for single in singles for step in self._place(single, strict)]
        if strict and len(set(homes)) > 1:
            error = on_different_devices(set(homes))
            error.op, error.site = name, site
            raise error
        named = attrs.get("device") if attrs else None
        device = named if isinstance(named, str) and named in self._devices else self._devices[0]
        if name == TO_DEVICE.name and len(homes) == len(operands) == len(outputs) == 1 and homes[0] != device == named:
            self._homes[outputs[0]] = device
            return [Move(homes[0], operands[0], device, outputs[0], attrs, site)]
        device = homes[0] if homes else device
        self._homes.update(dict.fromkeys(outputs, device))
        return [Stretch(device, [instruction])]

    def parts(self, query: Query) -> list[tuple[str, Query]]:
        """The queries, each for one device, whose answers in this order make up the answer."""
        most_items = max(wire.MOST_DESCRIBED, len(self._homes))
        match query:
            case (wire.SYNC | wire.STATS,) | (wire.DESCRIBE, None) | (wire.PROFILE, _):
                return [(device, query) for device in self._devices]
            case (wire.FILL, tensor_id):
                return [(self._home(tensor_id), query)]
            case (wire.READ | wire.PEEK | wire.DESCRIBE | wire.BUFFERS as name, tuple(items)) if (
                0 < len(items) <= most_items
            ):
                runs: list[tuple[str, list[Any]]] = []
                for item in items:
                    device = self._home(item[0] if type(item) is tuple and item else item)
                    if not runs or runs[-1][0] != device:
                        runs.append((device, []))
                    runs[-1][1].append(item)
                return [(device, (name, tuple(run))) for device, run in runs]
        return [(self._devices[0], query)]
