"""Python's own file functions, sent through the overlay. `pathlib`, `shutil` and most libraries are built on them."""

import builtins
import contextlib
import errno
import functools
import io
import os
import posix
import stat
import sys
from collections.abc import Callable, Iterator
from typing import Any

from .overlay import Overlay, Place, refusal

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
READERS = ("stat", "lstat", "access", "readlink", "chdir", "statvfs", "listxattr", "getxattr")
CHANGERS = ("chmod", "chown", "lchown", "utime", "truncate", "setxattr", "removexattr")
# Modules that keep `open` under a name of their own, if they were imported before us.
ALIASES = (("tarfile", "bltn_open"), ("bz2", "_builtin_open"), ("tokenize", "_builtin_open"))

_open = io.open


class Replacement:
    """Like a built-in function, and unlike a Python one, it is not bound when a class keeps it."""

    def __init__(self, original: Any, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original, updated=())
        self._function = function

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self._function(*args, **options)

    def __reduce__(self) -> Any:
        return self.__wrapped__.__name__ if self.__module__ != "posix" else (_function_of_os, (self.__name__,))  # type: ignore[attr-defined]


def _function_of_os(name: str) -> Any:
    return getattr(os, name)


def _path_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return posix.readlink(f"/proc/self/fd/{descriptor}")


class Entry:
    """An `os.DirEntry` of a folder that the program has changed."""

    def __init__(self, folder: Any, name: str, place: Place) -> None:
        self.name = os.fsencode(name) if isinstance(folder, bytes) else name
        self.path = self.name if isinstance(folder, int) else os.path.join(folder, self.name)
        self._place = place

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._place.path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_symlink(self) -> bool:
        return stat.S_ISLNK(self._place.mode)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return (
            os.path.isdir(self._place.path) if follow_symlinks and self.is_symlink() else stat.S_ISDIR(self._place.mode)
        )

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return (
            os.path.isfile(self._place.path)
            if follow_symlinks and self.is_symlink()
            else stat.S_ISREG(self._place.mode)
        )


class Entries(Iterator[Entry]):
    def __init__(self, entries: list[Entry]) -> None:
        self._entries = iter(entries)

    def __next__(self) -> Entry:
        return next(self._entries)

    def __enter__(self) -> "Entries":
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def close(self) -> None:
        pass


class Calls:
    """Each public method replaces the function of its name in `os`."""

    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay

    def _find(self, path: Any, dir_fd: int | None = None, follow: bool = True, exists: bool | None = None) -> Place:
        name = _path_of(path) if isinstance(path, int) else os.fsdecode(path)
        if not name:
            raise refusal(errno.ENOENT, name)
        place = self._overlay.find(name if dir_fd is None else os.path.join(_path_of(dir_fd), name), follow)
        if exists is not None and exists != bool(place.mode):
            raise refusal(errno.ENOENT if exists else errno.EEXIST, name)
        return place

    def _read(self, call: Any, path: Any, *args: Any, **options: Any) -> Any:
        if isinstance(path, int) or self._overlay.untouched():
            return call(path, *args, **options)
        follow = options.get("follow_symlinks", call not in (posix.lstat, posix.readlink))
        try:
            place = self._find(path, options.pop("dir_fd", None), follow)
            return call(os.fsencode(place.actual) if isinstance(path, bytes) else place.actual, *args, **options)
        except OSError as error:
            if call is posix.access:
                return False
            error.filename = os.fspath(path)
            raise

    def _is_guarded_file(self, descriptor: int) -> bool:
        """Whether it is open on the user's own file, and not on a copy."""
        with contextlib.suppress(OSError):
            place = self._find(descriptor)
            return bool(place.mode) and not place.free and not _path_of(descriptor).startswith(self._overlay.scratch)
        return False

    def _change(self, call: Any, path: Any, *args: Any, **options: Any) -> Any:
        if isinstance(path, int) and not self._is_guarded_file(path):
            return call(path, *args, **options)
        follow = options.get("follow_symlinks", call is not posix.lchown)
        return call(
            self._overlay.writable(self._find(path, options.pop("dir_fd", None), follow, exists=True)), *args, **options
        )

    def open(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> Any:
        if not flags & WRITING:
            return self._read(lambda actual, **where: posix.open(actual, flags, mode, **where), path, dir_fd=dir_fd)
        exclusive = bool(flags & os.O_CREAT and flags & os.O_EXCL)
        exists = False if exclusive else None if flags & os.O_CREAT else True
        place = self._find(path, dir_fd, not (exclusive or flags & os.O_NOFOLLOW), exists)
        return posix.open(self._overlay.writable(place, keep_contents=not flags & os.O_TRUNC), flags, mode)

    def mkdir(self, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        posix.mkdir(self._overlay.slot(self._find(path, dir_fd, follow=False, exists=False)), mode | stat.S_IRWXU)

    def mkfifo(self, path: Any, mode: int = 0o666, *, dir_fd: int | None = None) -> None:
        posix.mkfifo(self._overlay.slot(self._find(path, dir_fd, follow=False, exists=False)), mode)

    def fchmod(self, fd: int, mode: int) -> None:
        self._change(posix.chmod, fd, mode)

    def fchown(self, fd: int, uid: int, gid: int) -> None:
        self._change(posix.chown, fd, uid, gid)

    def unlink(self, path: Any, *, dir_fd: int | None = None) -> None:
        place = self._find(path, dir_fd, follow=False, exists=True)
        if stat.S_ISDIR(place.mode):
            raise refusal(errno.EISDIR, path)
        self._overlay.remove(place)

    def rmdir(self, path: Any, *, dir_fd: int | None = None) -> None:
        place = self._find(path, dir_fd, follow=False, exists=True)
        if not stat.S_ISDIR(place.mode):
            raise refusal(errno.ENOTDIR, path)
        self._overlay.remove(place)

    def rename(self, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None) -> None:
        self._overlay.move(
            self._find(src, src_dir_fd, follow=False, exists=True), self._find(dst, dst_dir_fd, follow=False)
        )

    remove, replace = unlink, rename

    def link(
        self,
        src: Any,
        dst: Any,
        *,
        src_dir_fd: int | None = None,
        dst_dir_fd: int | None = None,
        follow_symlinks: bool = True,
    ) -> None:
        source = self._find(src, src_dir_fd, follow_symlinks, exists=True)
        target = self._find(dst, dst_dir_fd, follow=False, exists=False)
        if source.users or source.free != target.free:  # a true link would let writes reach the user's file
            self._overlay.duplicate(source, target)
        else:
            posix.link(source.actual, self._overlay.slot(target))

    def symlink(self, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: int | None = None) -> None:
        posix.symlink(src, self._overlay.slot(self._find(dst, dir_fd, follow=False, exists=False)))

    def getcwd(self) -> str:
        return self._overlay.seen(posix.getcwd())

    def _changed_entries(self, path: Any) -> list[Entry] | None:
        if self._overlay.untouched():
            return None
        folder = self._find(path)
        if folder.free or self._overlay.is_users_alone(folder):
            with contextlib.suppress(OSError):  # unless a link of the program's own led there
                if os.path.samestat(posix.stat(path), posix.stat(folder.actual)):
                    return None
        if not folder.mode:
            raise refusal(errno.ENOENT, path)
        named = path if isinstance(path, int) else os.fspath(path)
        return [Entry(named, name, place) for name, place in self._overlay.children(folder).items()]

    def listdir(self, path: Any = None) -> Any:
        entries = self._changed_entries(os.curdir if path is None else path)
        return posix.listdir(path) if entries is None else [entry.name for entry in entries]

    def scandir(self, path: Any = None) -> Any:
        entries = self._changed_entries(os.curdir if path is None else path)
        return posix.scandir(path) if entries is None else Entries(entries)


def replace_in_os(name: str, function: Callable[..., Any]) -> None:
    original = getattr(os, name, None)
    if original is None:
        return
    replacement = Replacement(original, function)
    setattr(os, name, replacement)
    for abilities in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if original in abilities:
            abilities.add(replacement)
    accessor = getattr(sys.modules.get("pathlib"), "_NormalAccessor", None)  # Python 3.10
    if hasattr(accessor, name) and name != "open":
        setattr(accessor, name, replacement)


def _replace_open(calls: Calls) -> None:
    def opener(path: Any, flags: int) -> Any:
        return calls.open(path, flags, 0o666)

    def guarded_open(file: Any, *args: Any, **options: Any) -> Any:
        if len(args) < 7 and options.get("opener") is None:  # an opener of the program's calls `os.open`
            options["opener"] = opener
        return _open(file, *args, **options)

    replacement = builtins.open = io.open = Replacement(_open, guarded_open)
    for module, name in ALIASES:
        if module in sys.modules:
            setattr(sys.modules[module], name, replacement)
    if accessor := getattr(sys.modules.get("pathlib"), "_NormalAccessor", None):
        accessor.open = replacement

    class FileIO(io.FileIO):
        def __init__(self, file: Any, mode: str = "r", closefd: bool = True, opener: Any = opener) -> None:
            super().__init__(file, mode, closefd, opener)

    class SameClass(type(io.FileIO)):  # type: ignore[misc]
        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, FileIO.__base__) if cls is io.FileIO else super().__instancecheck__(value)  # type: ignore[arg-type]

    io.FileIO = SameClass("FileIO", (FileIO,), {})  # type: ignore[misc]


def redirect(overlay: Overlay) -> None:
    calls = Calls(overlay)
    for names, method in ((READERS, calls._read), (CHANGERS, calls._change)):
        for name in names:
            replace_in_os(name, functools.partial(method, getattr(posix, name, None)))
    for name in vars(Calls):
        if not name.startswith("_"):
            replace_in_os(name, getattr(calls, name))
    _replace_open(calls)
