"""Remote file systems of fsspec. Each is wrapped in one that reads through to it, and keeps its changes here."""

import os
import shutil
from typing import Any

from fsspec.spec import AbstractFileSystem

from .held import Held, note

REMOTE = {"s3", "gs", "gcs", "abfs", "adl", "oci", "oss", "lakefs", "dbfs", "hdfs", "webhdfs", "ftp", "sftp", "smb"}
# Methods that only some stores have, and that change them.
OWN_WRITES = {"chmod", "chown", "make_bucket_versioned", "merge", "put_tags", "setxattr", "setxattrs", "symlink"}


def _protocols(system: Any) -> list[str]:
    return [system.protocol] if isinstance(system.protocol, str) else list(system.protocol)


class HeldFileSystem(AbstractFileSystem):  # type: ignore[misc]
    """fsspec builds all other operations on these few."""

    cachable = False

    def __init__(self, real: Any, held: Held) -> None:
        super().__init__()
        self._real, self._held = real, held
        self.protocol, self.root_marker = real.protocol, real.root_marker
        self._strip_protocol, self._parent = real._strip_protocol, real._parent
        self._scheme = f"{_protocols(real)[0]}://"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # the asynchronous methods among them
            raise AttributeError(name)
        if name in OWN_WRITES:
            return lambda path, *_, **__: note(self._address(path))
        return getattr(self._real, name)

    def __reduce__(self) -> Any:
        return self._real.__reduce__()

    def _address(self, path: str) -> str:
        return f"{self._scheme}{self._strip_protocol(path)}"

    def _open(self, path: str, mode: str = "rb", **options: Any) -> Any:
        address = self._address(path)
        if mode == "rb" and not self._held.covers(address):
            return self._real._open(path, mode, **options)
        if mode == "rb":
            return open(self._held.path(address), mode)
        if "w" not in mode and not self._held.covers(address) and self._real.exists(path):
            with self._real.open(path, "rb") as source, self._held.create(address) as copy:
                shutil.copyfileobj(source, copy)
        return self._held.create(address, mode)

    def open(self, path: str, *args: Any, **options: Any) -> Any:
        self._intrans = False  # our files have no `commit`, and nothing needs one
        return super().open(path, *args, **options)

    def _entry(self, address: str) -> dict[str, Any]:
        name, is_file = address.removeprefix(self._scheme), self._held.has(address)
        status = os.stat(self._held.path(address)) if is_file else None
        if status is None:
            return {"name": name, "type": "directory", "size": 0}
        return {"name": name, "type": "file", "size": status.st_size, "mtime": status.st_mtime}

    def info(self, path: str, **options: Any) -> Any:
        address = self._address(path)
        if self._held.has(address) or self._held.below(f"{address}/"):
            return self._entry(address)
        if self._held.covers(address):
            raise FileNotFoundError(path)
        return self._real.info(path, **options)

    def ls(self, path: str, detail: bool = False, **options: Any) -> Any:
        address = self._address(path).rstrip("/")
        children = {other[len(address) + 1 :].partition("/")[0] for other in self._held.below(f"{address}/")}
        ours = [address] if self._held.has(address) else [f"{address}/{child}" for child in sorted(children)]
        try:
            real = self._real.ls(path, detail=True, **options)
        except FileNotFoundError:
            if not ours:
                raise
            real = []
        entries = {entry["name"]: entry for entry in real if not self._held.covers(self._address(entry["name"]))}
        entries |= {entry["name"]: entry for entry in map(self._entry, ours)}
        return list(entries.values()) if detail else list(entries)

    def cat_file(self, path: str, *args: Any, **options: Any) -> Any:
        reader: Any = super() if self._held.covers(self._address(path)) else self._real
        return reader.cat_file(path, *args, **options)

    def rm_file(self, path: str) -> None:
        self._held.remove(self._address(path))

    def cp_file(self, path1: str, path2: str, **_: Any) -> None:
        if not self.isdir(path1):
            with self.open(path1, "rb") as source, self.open(path2, "wb") as target:
                shutil.copyfileobj(source, target)

    def modified(self, path: str) -> Any:
        import datetime

        if not self._held.has(self._address(path)):
            return self._real.modified(path)
        return datetime.datetime.fromtimestamp(self.info(path)["mtime"], datetime.timezone.utc)

    def sign(self, *args: Any, **options: Any) -> Any:
        return self._real.sign(*args, **options)


def hold(held: Held) -> None:
    maker: Any = type(AbstractFileSystem)
    make = maker.__call__

    def make_held(kind: type, *args: Any, **options: Any) -> Any:
        system = make(kind, *args, **options)
        wraps = REMOTE.intersection(_protocols(system)) and not isinstance(system, HeldFileSystem)
        return HeldFileSystem(system, held) if wraps else system

    maker.__call__ = make_held
