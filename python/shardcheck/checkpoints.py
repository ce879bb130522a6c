"""python checkpoints.py FOLDER PATH...: list where the values of each PyTorch or NumPy checkpoint lie.

`compare` runs this script alone, in the user's Python. For path N it writes FOLDER/N.jsonl, which
src/checkpoint/listing.c reads, and copies to FOLDER/N.bin only such values as cannot be read in place.
Nothing that a file names is called, except what PyTorch allows with `weights_only=True`.
"""

import argparse
import array
import ast
import contextlib
import ctypes
import gc
import io
import json
import math
import os
import pickle
import re
import shutil
import struct
import sys
import tarfile
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

Line = dict[str, Any]
NO_PYTORCH = 3
AGAIN = "save, copy or download the checkpoint again"
AT_ONCE = 1 << 22  # bytes
LONGEST_HEADER = 1 << 16
MOST_ENTRIES = 1 << 22
MOST_REPEATS = 1 << 28  # values in a tensor that only repeats a few stored ones
NUMPY_TYPES = {"f8": "F64", "f4": "F32", "f2": "F16", "b1": "BOOL", "c8": "F32", "c16": "F64"}
NUMPY_TYPES |= {f"{kind}{size}": f"{kind.upper()}{8 * size}" for kind in "iu" for size in (1, 2, 4, 8)}


class Refusal(Exception):
    def __init__(self, message: str, hint: str = AGAIN, file: str | None = None) -> None:
        self.line = {"error": message, "hint": hint} | ({"name": file} if file else {})


def _strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _tensor(name: str, kind: str, size: int, shape: Sequence[int], strides: Sequence[int], file: str, at: int) -> Line:
    chunk = {"file": file, "offset": at, "at": [0] * len(shape), "shape": list(shape), "strides": list(strides)}
    return {"name": name, "type": kind, "size": size, "shape": list(shape), "chunks": [chunk] if all(shape) else []}


class Window(io.RawIOBase):
    """Part of a file, as a file."""

    def __init__(self, file: IO[bytes], start: int, length: int) -> None:
        self._file, self._start, self._length, self._at = file, start, length, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max((0, self._at, self._length)[whence] + offset, 0)
        return self._at

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._start + self._at)
        data = self._file.read(max(min(len(buffer), self._length - self._at), 0))
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)


def _archive(file: Any) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(file)
    except zipfile.BadZipFile:
        raise Refusal("the file is cut or damaged: it is a zip archive, and lacks its directory") from None


def _data_offset(file: Any, member: zipfile.ZipInfo) -> int:
    file.seek(member.header_offset + 26)
    return member.header_offset + 30 + int(sum(struct.unpack("<HH", file.read(4))))


def _npy(name: str, stream: IO[bytes], length: int, place: tuple[str, int] | None, spill: IO[bytes]) -> Line:
    """`place` is where the stream lies in a file, unless it is compressed."""
    try:
        magic = stream.read(8)
        (header_size,) = struct.unpack("<H", stream.read(2)) if magic[6] == 1 else struct.unpack("<I", stream.read(4))
        header = ast.literal_eval(stream.read(min(header_size, LONGEST_HEADER)).decode())
        code, shape = header["descr"], [int(size) for size in header["shape"]]
    except (ValueError, SyntaxError, LookupError, TypeError, struct.error):
        raise Refusal(f"the file is cut or damaged: the header of `{name}` cannot be read") from None
    if not isinstance(code, str) or code[1:] not in NUMPY_TYPES:
        return {"name": name}  # such as objects, which are a pickle
    kind, size = NUMPY_TYPES[code[1:]], int(code[2:])
    strides = _strides(shape[::-1])[::-1] if header["fortran_order"] else _strides(shape)
    if code[1] == "c":
        size, shape, strides = size // 2, [*shape, 2], [2 * stride for stride in strides] + [1]
    if (left := size * math.prod(shape)) > length - stream.tell():
        raise Refusal(f"the file is cut: it ends before `{name}` does")
    if place and code[0] != ">":
        return _tensor(name, kind, size, shape, strides, place[0], place[1] + stream.tell())
    line = _tensor(name, kind, size, shape, strides, spill.name, _make_room(spill, left))
    for done in range(0, left, AT_ONCE):
        values = array.array({1: "B", 2: "H", 4: "I", 8: "Q"}[size], stream.read(min(left - done, AT_ONCE)))
        if code[0] == ">":
            values.byteswap()
        spill.write(values)
    return line


def _make_room(spill: IO[bytes], size: int) -> int:
    if size > shutil.disk_usage(spill.name).free:
        raise Refusal(f"unpacking it takes {size:,} bytes, more than is free", "set TMPDIR to a larger disk")
    return spill.tell()


def _npz(path: str, file: IO[bytes], archive: zipfile.ZipFile, spill: IO[bytes]) -> Iterator[Line]:
    for member in archive.infolist():
        place = (path, _data_offset(file, member)) if member.compress_type == zipfile.ZIP_STORED else None
        with archive.open(member) as stream:
            yield _npy(member.filename.removesuffix(".npy"), stream, member.file_size, place, spill)


def _torch() -> Any:
    """With the plain data that training scripts save beside their tensors allowed too."""
    try:
        import torch
    except ImportError:
        sys.exit(NO_PYTORCH)
    allowed: list[Any] = [argparse.Namespace]
    with contextlib.suppress(ImportError, AttributeError):
        import numpy

        allowed += [numpy.ndarray, numpy.dtype, numpy.zeros(0).__reduce__()[0]]
        allowed += [type(numpy.dtype(code)) for code in NUMPY_TYPES]
    if hasattr(torch.serialization, "add_safe_globals"):
        torch.serialization.add_safe_globals(allowed)
    return torch


def _load(torch: Any, source: Any, **options: Any) -> Any:
    try:
        return torch.load(source, weights_only=True, **options)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL ([\w.]+)|Unsupported class ([\w.]+)", str(error))
        what = f"names `{named[1] or named[2]}`" if named else "is damaged, or holds more than tensors and plain values"
        raise Refusal(
            f"PyTorch will not load it with `weights_only=True`: it {what}",
            "save only tensors and plain values, such as `model.state_dict()`; nothing in a checkpoint is ever run",
        ) from None


def _type_name(dtype: Any) -> str:
    name = str(dtype).removeprefix("torch.").removesuffix("fn").upper()
    for long, short in (("BFLOAT", "BF"), ("FLOAT", "F"), ("UINT", "U"), ("INT", "I"), ("E8M0FNU", "E8M0")):
        name = name.replace(long, short)
    return name


def _leaves(value: Any, name: str, inside: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    if isinstance(value, argparse.Namespace):
        value = vars(value)
    if not isinstance(value, (Mapping, list, tuple)) or id(value) in inside:
        yield name, value
        return
    if not value:  # so that every branch counts against the limit on entries
        yield name, None
    for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
        yield from _leaves(item, f"{name}.{key}" if name else str(key), (*inside, id(value)))


def _in_place(torch: Any, name: str, tensor: Any, file: str, start: int) -> Line:
    """`start` is where the tensor's storage lies in the file."""
    if tensor.numel() > max(MOST_REPEATS, tensor.untyped_storage().nbytes()):
        raise Refusal(f"`{name}` only repeats its values, past the limit of {MOST_REPEATS:,}", "save it contiguous")
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    size = tensor.element_size()
    at = start + size * tensor.storage_offset()
    return _tensor(name, _type_name(tensor.dtype), size, tensor.shape, tensor.stride(), file, at)


def _lines(torch: Any, loaded: Any, top: str, path: str, starts: dict[int, int], spill: IO[bytes]) -> Iterator[Line]:
    """`starts` has the offsets in `path` of mapped storages, by their addresses."""
    for number, (found, value) in enumerate(_leaves(loaded, top)):
        name, tensor = found or "tensor", value
        if number > MOST_ENTRIES:
            raise Refusal(f"it has more than {MOST_ENTRIES:,} entries", "save long lists as tensors")
        if value is None or isinstance(value, (bool, int, float, str)):
            yield {"name": name, "value": value}
        elif isinstance(value, (torch.dtype, torch.device, set, frozenset, bytes, complex)):
            yield {
                "name": name,
                "value": str(sorted(map(str, value)) if isinstance(value, (set, frozenset)) else value),
            }
        elif (tensor := _dense(torch, value)) is None:
            yield {"name": name}
        elif (start := starts.get(tensor.untyped_storage().data_ptr())) is not None:
            yield _in_place(torch, name, tensor, path, start)
        else:
            start = _make_room(spill, tensor.numel() * tensor.element_size())
            tensor = tensor.clone(memory_format=torch.contiguous_format)
            yield _in_place(torch, name, tensor, spill.name, start)
            spill.write((ctypes.c_char * tensor.untyped_storage().nbytes()).from_address(tensor.data_ptr()))


def _dense(torch: Any, value: Any) -> Any:
    """None for anything whose values cannot be had."""
    with contextlib.suppress(TypeError):
        value = torch.from_numpy(value.copy()) if type(value).__name__ == "ndarray" else value
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.is_meta or value.is_nested:
        return None
    if value.layout != torch.strided:
        return value.detach().to_dense() if value.numel() <= MOST_REPEATS else None
    return value.dequantize() if value.is_quantized else value.detach().resolve_conj().resolve_neg()


def _pt(path: str, file: IO[bytes], archive: zipfile.ZipFile | None, spill: IO[bytes]) -> Iterator[Line]:
    members = archive.infolist() if archive else []
    if any(member.filename.endswith("/constants.pkl") for member in members):
        raise Refusal("this is a TorchScript program, and loading it would run it", "save its `state_dict()`")
    if not archive and tarfile.is_tarfile(path):  # before 2.6, PyTorch ran code from these despite `weights_only`
        raise Refusal("this is a tar archive, which cannot be loaded safely", "save it again with `torch.save`")
    torch, addresses = _torch(), set()
    stored = [member for member in members if member.filename.split("/")[1:-1] == ["data"] and member.file_size]
    mapped = bool(stored) and all(member.compress_type == zipfile.ZIP_STORED for member in members)

    def keep_on_cpu(storage: Any, _: str) -> Any:
        addresses.update([storage.data_ptr()] if storage.nbytes() else [])
        return storage

    loaded = _load(torch, path, map_location=keep_on_cpu, mmap=mapped)
    # One mapping holds all storages, so their addresses are as far apart as their places in the file.
    starts = dict(zip(sorted(addresses), sorted(_data_offset(file, member) for member in stored), strict=False))
    swapped = archive and any(m.filename.endswith("/byteorder") and archive.read(m) != b"little" for m in members)
    if swapped or len(addresses) != len(stored) or len({address - at for address, at in starts.items()}) != 1:
        starts = {}
    yield from _lines(torch, loaded, "", path, starts if mapped else {}, spill)


class Inert:
    """Stands for any class or function that a `.metadata` file names, and only keeps what it is given."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *arguments: Any, **_: Any) -> "Inert":
        made = super().__new__(cls)
        made.arguments = arguments
        return made

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, *_: Any) -> None:
        pass

    def extend(self, _: Any) -> None:
        pass


class _InertUnpickler(pickle.Unpickler):
    """PyTorch's own reader of `.metadata` is a plain `pickle.load`, which would run anything."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] in ("os", "posix", "nt", "subprocess", "sys") or name in ("eval", "exec", "open"):
            raise Refusal(
                f"its metadata names `{module}.{name}`, as no checkpoint does", "do not load it: it is a program"
            )
        return type(name, (Inert,), {})


def _sizes(size: Any) -> list[int]:
    """Of a `torch.Size`."""
    return [int(number) for number in (size.arguments[0] if isinstance(size, Inert) else size or ())]


def _read_metadata(folder: str) -> tuple[dict[str, Any], dict[str, dict[tuple[int, ...], dict[str, Any]]]]:
    """Each entry's description, and where its chunks are stored, by their offsets in it."""
    names = [name for name in sorted(os.listdir(folder)) if re.fullmatch(r"(__\d+)?\.metadata", name)]
    if not names:
        raise Refusal("`.metadata` is missing: the save did not finish, or a copy left out hidden files")
    entries: dict[str, Any] = {}
    places: dict[str, dict[tuple[int, ...], dict[str, Any]]] = {}
    for path in (os.path.join(folder, name) for name in ([".metadata"] if ".metadata" in names else names)):
        try:
            with open(path, "rb") as file:
                metadata = _InertUnpickler(file).load().state
            entries |= metadata["state_dict_metadata"]
            for index, place in metadata["storage_data"].items():
                places.setdefault(index.state["fqn"], {})[tuple(_sizes(index.state.get("offset")))] = place.state
        except (pickle.UnpicklingError, EOFError, AttributeError, LookupError, TypeError, ValueError):
            raise Refusal("the file is cut, or is not a distributed checkpoint's metadata", file=path) from None
    return entries, places


@contextlib.contextmanager
def _stored_at(folder: str, name: str, place: dict[str, Any]) -> Iterator[tuple[str, Window]]:
    shard = os.path.normpath(place["relative_path"])
    path = os.path.join(folder, shard)
    if os.path.isabs(shard) or shard.startswith(".."):
        raise Refusal(f"its metadata gives `{name}` no file within its folder")
    if not os.path.isfile(path):
        raise Refusal(f"the shard `{shard}` is missing", file=path)
    if os.path.getsize(path) < place["offset"] + place["length"]:
        raise Refusal(f"the file is cut: it ends before `{name}` does", file=path)
    if place.get("transform_descriptors"):
        raise Refusal("its shards are compressed or encoded", "save it without extensions", path)
    with open(path, "rb") as file:
        window = Window(file, place["offset"], place["length"])
        if not zipfile.is_zipfile(window):
            raise Refusal(f"the file is damaged where `{name}` lies, or is from another save", file=path)
        if any(member.endswith("/constants.pkl") for member in _archive(window).namelist()):
            raise Refusal(f"`{name}` is a TorchScript program, and loading it would run it", file=path)
        window.seek(0)
        yield path, window


def _distributed(folder: str, spill: IO[bytes]) -> Iterator[Line]:
    entries, places = _read_metadata(folder)
    torch = _torch()
    for name, entry in entries.items():
        line: Line = {"name": name}
        for at, place in places.get(name, {}).items():
            with _stored_at(folder, name, place) as (path, window):
                if type(entry).__name__ != "TensorStorageMetadata":
                    with contextlib.suppress(Refusal):  # an object of the program's is then listed as not read
                        yield from _lines(torch, _load(torch, window, map_location="cpu"), name, path, {}, spill)
                        line = {}
                    continue
                tensor = _load(torch, window, map_location="meta")
                (data,) = (one for one in _archive(window).infolist() if one.filename.split("/")[1:-1] == ["data"])
                part = _in_place(torch, name, tensor, path, place["offset"] + _data_offset(window, data))
            pairs = [2] * tensor.is_complex()
            chunks = [chunk | {"at": [*at] + [0] * (len(part["shape"]) - len(at))} for chunk in part["chunks"]]
            line = part | {"shape": _sizes(entry.state["size"]) + pairs, "chunks": line.get("chunks", []) + chunks}
        if line:
            yield line


def _list(path: str, spill: IO[bytes]) -> Iterator[Line]:
    if os.path.isdir(path):
        yield from _distributed(path, spill)
        return
    with open(path, "rb") as file:
        start = file.read(2)
        file.seek(0)
        archive = _archive(file) if start == b"PK" else None
        if start == b"\x93N":
            yield _npy("tensor", file, os.path.getsize(path), (path, 0), spill)
        elif archive and all(name.endswith(".npy") for name in archive.namelist()):
            yield from _npz(path, file, archive, spill)
        else:
            yield from _pt(path, file, archive, spill)


def main(folder: str, *paths: str) -> None:
    warnings.simplefilter("ignore")
    for number, path in enumerate(paths):
        stem = os.path.join(folder, str(number))
        with open(f"{stem}.jsonl", "w", encoding="utf-8") as listing, open(f"{stem}.bin", "wb") as spill:
            try:
                lines = list(_list(path, spill))
            except Refusal as refusal:
                lines = [{"name": path} | refusal.line]
            except Exception as error:
                said = str(error).partition("\n")[0][:200] or type(error).__name__
                lines = [{"name": path, "error": f"the file is cut or damaged: {said}", "hint": AGAIN}]
            listing.writelines(f"{json.dumps(line)}\n" for line in lines)


if __name__ == "__main__":
    gc.set_threshold(100_000)  # this and the abrupt end halve the cost of having PyTorch
    main(*sys.argv[1:])
    os._exit(0)
