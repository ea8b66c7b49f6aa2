"""What the pickle in a PyTorch file may name, and how its tensors are arranged."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from .. import dtypes
from ..dtypes import DType
from ..errors import FileFormatError, shown
from ..layout import Shape
from .entries import MAX_HEADER_BYTES, TENSOR, Tree, require_few
from .pickles import Container

_DEEPEST = 64
# A pickle can refer to one value many times, so what it unfolds to is paid for: this for a value, 1 for a character.
_VALUE_COST = 32

_STORAGE_DTYPES = {
    **{"Bool": "bool", "Byte": "uint8", "Char": "int8", "Short": "int16", "Int": "int32", "Long": "int64"},
    **{"Half": "float16", "BFloat16": "bfloat16", "Float": "float32", "Double": "float64"},
    **{"ComplexFloat": "complex64", "ComplexDouble": "complex128"},
}
_STORAGES = {
    f"{module}.{kind}Storage": dtype for module in ("torch", "torch.cuda") for kind, dtype in _STORAGE_DTYPES.items()
} | {"torch.storage.UntypedStorage": "uint8"}
_DTYPES = {f"torch.{name}": name for name in dtypes.NAMES}
# TorchScript's own classes. Their code is in the archive, and is never opened.
_SCRIPT_CLASS = "__torch__."


@dataclass(eq=False, repr=False)
class _Global:
    name: str


@dataclass(eq=False, repr=False)
class Storage:
    key: str
    dtype: DType
    nbytes: int


@dataclass(eq=False, repr=False)
class View:
    """A tensor. Its offset and strides count elements."""

    storage: Storage
    dtype: DType
    offset: int
    shape: Shape
    strides: Shape
    # PyTorch leaves these two to be done when the values are used.
    conjugated: bool
    negated: bool


def _small(values: object) -> Shape:
    if not isinstance(values, tuple) or len(values) > 64 or not all(type(n) is int and n >= 0 for n in values):
        raise ValueError("a tensor's layout is not made of natural numbers")
    return values


def _items(container: object) -> list[Any]:
    if isinstance(container, Container) and container.kind in ("list", "dict"):
        return container.items
    raise ValueError("a list or a dict is missing")


def _view(storage: object, offset: object, shape: object, strides: object, flags: object, dtype: DType | None) -> View:
    if not isinstance(storage, Storage) or len(_small(shape)) != len(_small(strides)):
        raise ValueError("a tensor lacks a storage, or a stride for each axis")
    pairs = [] if flags is None else _items(flags)[:8]
    set_flags = [name for name, is_set in zip(pairs[::2], pairs[1::2], strict=True) if is_set and type(name) is str]
    layout = _small((offset,))[0], _small(shape), _small(strides)
    return View(storage, storage.dtype if dtype is None else dtype, *layout, "conj" in set_flags, "neg" in set_flags)


def _tensor(
    storage: object, offset: object, shape: object, strides: object, _: Any = 0, __: Any = 0, flags: object = None
) -> View:
    return _view(storage, offset, shape, strides, flags, None)


def _tensor_with_dtype(
    storage: object, offset: object, shape: object, strides: object, _: Any, __: Any, dtype: Any, flags: object = None
) -> View:
    if not (isinstance(dtype, _Global) and dtype.name in _DTYPES):
        raise ValueError("a tensor lacks a dtype")
    return _view(storage, offset, shape, strides, flags, dtypes.as_dtype(_DTYPES[dtype.name]))


def _first(value: object, *_: object) -> object:
    return value


def _device(kind: object, index: object = None) -> str:
    if type(kind) is not str or len(kind) > 64:
        raise ValueError("a device has no name")
    return kind if index is None else f"{kind}:{_small((index,))[0]}"


class TorchVocabulary:
    """Tensors, plain containers and the modules of a TorchScript archive. It notes each storage that it meets."""

    def __init__(self) -> None:
        self.storages: dict[str, Storage] = {}
        self._budget = MAX_HEADER_BYTES
        self._functions: dict[str, Callable[..., object]] = {
            "torch._utils._rebuild_tensor": _tensor,
            "torch._utils._rebuild_tensor_v2": _tensor,
            "torch._utils._rebuild_tensor_v3": _tensor_with_dtype,
            "torch._utils._rebuild_parameter": _first,
            "torch._utils._rebuild_parameter_with_state": _first,
            "torch._tensor._rebuild_from_type_v2": lambda function, _, arguments, __: self.call(function, arguments),
            "torch.Size": _small,
            "torch.device": _device,
            "torch.jit._pickle.restore_type_tag": _first,
            **{f"torch.jit._pickle.build_{kind}list": _first for kind in ("int", "double", "bool", "tensor")},
            "collections.OrderedDict": self._dict,
            "collections.Counter": self._dict,
            "__builtin__.set": lambda items: Container("set", _items(items)),
            "__builtin__.bytes": lambda: b"",
            "_codecs.encode": self._bytes,
        }

    def _spend(self, cost: int) -> None:
        self._budget -= cost
        if self._budget < 0:
            raise FileFormatError("its pickle unfolds to far more values than a checkpoint has")

    def _dict(self, given: object = None) -> Container:
        items = [] if given is None else _items(given)
        self._spend(len(items) * _VALUE_COST)
        if isinstance(given, Container) and given.kind == "list":  # of pairs, as Python 2 wrote it
            pairs = (pair if isinstance(pair, tuple) else _items(pair) for pair in items)
            return Container("dict", [part for key, value in pairs for part in (key, value)])
        return Container("dict", list(items))

    def _bytes(self, text: object, encoding: object) -> bytes:
        if type(text) is not str or encoding != "latin1":
            raise ValueError("bytes are not written as Latin-1")
        self._spend(len(text))
        return text.encode("latin-1")

    def find(self, name: str) -> object:
        self._spend(len(name))
        known = name in self._functions or name in _STORAGES or name in _DTYPES or name == "torch.Tensor"
        if known or name.startswith(_SCRIPT_CLASS):
            return _Global(name)
        raise FileFormatError(
            f"its pickle names {shown(name)}, which is refused: only dense tensors of teletensor's dtypes and plain "
            "containers are read. If you trust the file, load it in PyTorch and save its state_dict()"
        )

    def call(self, function: object, arguments: tuple[Any, ...]) -> object:
        if isinstance(function, _Global) and isinstance(arguments, tuple) and len(arguments) <= 8:
            if function.name.startswith(_SCRIPT_CLASS):
                return Container("object", [])
            if function.name in self._functions:
                return self._functions[function.name](*arguments)
        raise ValueError("it calls what is no function")

    def persistent(self, reference: object) -> object:
        match reference:
            case ("storage", _Global(name), str(key), _, int(size), *rest) if name in _STORAGES and size >= 0:
                if rest and rest[0] is not None:
                    raise FileFormatError("it has a view of a storage, from before PyTorch 0.4; save it again")
                dtype = dtypes.as_dtype(_STORAGES[name])
                storage = Storage(key, dtype, size * dtype.itemsize)
                if self.storages.setdefault(key, storage).nbytes != storage.nbytes:
                    raise ValueError("one storage has two sizes")
                return storage
        raise ValueError("it refers to what is no storage")

    def arranged(self, root: object) -> tuple[Tree, list[tuple[str, View]]]:
        """The tree of a pickle's value, and its tensors with their dotted names."""
        views: list[tuple[str, View]] = []
        if not (isinstance(root, Container) and root.kind == "object"):
            return self._tree(root, "", 0, views), views
        # Of a module only the tensors count. tch-rs writes "|" for ".", and libtorch calls a lone tensor "0".
        self._tree(root, "", 0, views)
        views = [(name.replace("|", "."), view) for name, view in views]
        if [name for name, _ in views] == ["0"]:
            return [TENSOR, 0], views
        return ["dict", *(part for at, (name, _) in enumerate(views) for part in (name, [TENSOR, at]))], views

    def _tree(self, value: object, name: str, depth: int, views: list[tuple[str, View]] | None) -> Tree:
        """`views` is None within a key, which must be hashable."""
        self._spend(_VALUE_COST + (len(value) if isinstance(value, str | bytes) else 0))
        if depth > _DEEPEST:
            raise FileFormatError(f"its containers are nested more than {_DEEPEST} deep")
        match value:
            case None | str() | int() | float():
                return value
            case bytes():
                return ["bytes", value.decode("latin-1")]
            case _Global(dtype) if dtype in _DTYPES:
                return _DTYPES[dtype]
            case tuple():
                return ["tuple", *self._numbered(list(value), name, depth, views)]
            case View() if views is not None:
                views.append((name, value))
                require_few(len(views))
                return [TENSOR, len(views) - 1]
            case Container(kind="list" | "set") if views is not None:
                return [value.kind, *self._numbered(value.items, name, depth, views if value.kind == "list" else None)]
            case Container() if views is not None:
                tree: list[Tree] = ["dict"]
                for key, item in zip(value.items[::2], value.items[1::2], strict=True):
                    tree.append(self._tree(key, name, depth + 1, None))
                    tree.append(self._tree(item, self._within(name, tree[-1]), depth + 1, views))
                return tree
        raise FileFormatError(f"it has what is neither a tensor nor plain data at {shown(name)}")

    def _numbered(
        self, items: list[Any], name: str, depth: int, views: list[tuple[str, View]] | None
    ) -> Iterator[Tree]:
        return (self._tree(item, self._within(name, at), depth + 1, views) for at, item in enumerate(items))

    def _within(self, name: str, key: object) -> str:
        inner = f"{name}.{key}" if name else str(key)
        self._spend(len(inner))
        return inner
