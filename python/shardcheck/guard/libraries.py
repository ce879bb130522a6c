"""Libraries that open files outside Python. They are handed the overlay's path instead of the program's."""

import functools
import hashlib
import inspect
import os
import posix
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from ..inject.imports import after_import
from .overlay import Overlay

Mapping = Callable[[Overlay, str], str]


def _read(overlay: Overlay, path: str) -> str:
    try:
        return overlay.find(path).actual
    except OSError:
        return path  # for the library to report


def _load(overlay: Overlay, path: str) -> str:
    """The loader searches for a bare name, and looks for a library's neighbours beside the path that it is given."""
    actual = _read(overlay, path) if "/" in path else path
    return actual if actual.startswith(overlay.scratch) else path


def _write(overlay: Overlay, path: str) -> str:
    return overlay.writable(overlay.find(path), keep_contents=False)


def _update(overlay: Overlay, path: str) -> str:
    if path.startswith(":"):  # SQLite's ":memory:"
        return path
    if path.startswith("file:"):
        name, mark, query = path.removeprefix("file:").partition("?")
        return path if "mode=memory" in query else f"file:{_update(overlay, name)}{mark}{query}"
    return overlay.writable(overlay.find(path))


def _rendezvous(overlay: Overlay, path: str) -> str:
    """A stopped run leaves its rendezvous file behind, and the next would hang on it."""
    place = overlay.find(path)
    if place.free:
        return path
    folder = os.path.join(overlay.scratch, "stores")
    os.makedirs(folder, exist_ok=True)
    return os.path.join(folder, hashlib.sha256(os.fsencode(place.path)).hexdigest())


# The module, the function in it, the position and name of its path argument, and what it does there.
FUNCTIONS: tuple[tuple[str, str, int, str, Mapping], ...] = (
    ("torch", "_C.PyTorchFileWriter.__init__", 1, "", _write),
    ("torch", "_C.PyTorchFileReader.__init__", 1, "", _read),
    ("torch", "_C.import_ir_module", 1, "", _read),
    ("torch", "_C.ScriptModule.save", 1, "filename", _write),
    ("torch", "_C.ScriptFunction.save", 1, "filename", _write),
    ("torch", "_C._autograd._ProfilerResult.save", 1, "", _write),
    ("torch", "UntypedStorage.from_file", 0, "filename", _read),
    ("torch", "distributed.FileStore.__init__", 1, "file_name", _rendezvous),
    ("safetensors", "serialize_file", 1, "filename", _write),
    ("safetensors", "safe_open", 0, "filename", _read),
    ("tokenizers", "Tokenizer.save", 1, "path", _write),
    ("tokenizers", "Tokenizer.from_file", 0, "path", _read),
    ("pyarrow.parquet", "ParquetWriter.__init__", 1, "where", _write),
    ("pyarrow.parquet", "read_table", 0, "source", _read),
    ("pyarrow", "memory_map", 0, "path", _read),
    ("ctypes", "CDLL.__init__", 1, "name", _load),
    ("sqlite3.dbapi2", "connect", 0, "database", _update),
)


def _is_local_path(value: object) -> bool:
    return isinstance(value, (str, bytes, os.PathLike)) and bool(name := os.fsdecode(value)) and "://" not in name


def _redirect(overlay: Overlay, name: str, position: int, keyword: str, mapping: Mapping, module: ModuleType) -> None:
    *owners, attribute = name.split(".")
    try:
        owner = functools.reduce(getattr, owners, module)
        original = getattr(owner, attribute)
    except AttributeError:  # another version of the library
        return

    def mapped(value: Any) -> Any:
        return mapping(overlay, os.fsdecode(value)) if _is_local_path(value) else value

    @functools.wraps(original, updated=())
    def function(*args: Any, **options: Any) -> Any:
        if position < len(args):
            args = (*args[:position], mapped(args[position]), *args[position + 1 :])
        elif keyword in options:
            options[keyword] = mapped(options[keyword])
        return original(*args, **options)

    setattr(owner, attribute, staticmethod(function) if inspect.isclass(owner) and position == 0 else function)
    package = module.__name__.partition(".")[0]
    for other, loaded in list(sys.modules.items()) if not owners else ():  # modules that have imported it by name
        if other.partition(".")[0] == package and getattr(loaded, "__dict__", {}).get(attribute) is original:
            setattr(loaded, attribute, function)


def _redirect_hdf5(overlay: Overlay, h5py: Any) -> None:
    original = h5py.File.__init__

    @functools.wraps(original)
    def start(self: Any, name: Any, mode: str = "r", *args: Any, **options: Any) -> None:
        if _is_local_path(name):
            name = {"r": _read, "w": _write}.get(mode, _update)(overlay, os.fsdecode(name))
        original(self, name, mode, *args, **options)

    h5py.File.__init__ = start


def _redirect_numpy_text(datasource: Any) -> None:
    """`savetxt` and `loadtxt` keep the `open` that they found when NumPy was imported."""
    datasource._file_openers._file_openers[None] = open


class _WrittenModules:
    """Finds what the program has generated or compiled, as Megatron does its dataset helpers."""

    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if self._overlay.untouched():
            return None
        entries = (entry for entry in (sys.path if path is None else path) if isinstance(entry, str))
        folders = [folder for entry in entries if posix.access(folder := self._overlay.ours(entry), os.F_OK)]
        return PathFinder.find_spec(name, folders)


def redirect(overlay: Overlay) -> None:
    sys.meta_path.append(_WrittenModules(overlay))
    for module, *how in FUNCTIONS:
        after_import(module, functools.partial(_redirect, overlay, *how))  # type: ignore[arg-type]
    after_import("h5py", functools.partial(_redirect_hdf5, overlay))
    after_import("numpy.lib._datasource", _redirect_numpy_text)
