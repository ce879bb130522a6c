"""A copy-on-write view of the file system, kept in the scratch folder so that all ranks share it.

    files/PATH    what the program wrote at PATH; it hides the user's file
    gone/HASH     a link to a path that the program removed; it hides the user's file or folder

A user's file that the program renames is not copied: a link stands in for it until it is written.
This module calls `posix` itself, since the guard replaces the functions of `os`.
"""

import contextlib
import errno
import hashlib
import os
import posix
import stat
from typing import NamedTuple

from .rules import Rules

STAND_IN = "/./"  # starts the target of a link that stands in for a user's file
MOST_LINKS = 40


def refusal(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), path)


def _mode(path: str) -> int:
    try:
        return posix.lstat(path).st_mode
    except OSError:
        return 0


def _make_folders(path: str) -> None:
    if not _mode(path):
        _make_folders(os.path.dirname(path))
        with contextlib.suppress(FileExistsError):
            posix.mkdir(path)


class Place(NamedTuple):
    path: str  # as the program sees it: absolute, with no links
    actual: str  # where to read it
    mode: int = 0  # 0 if nothing is there
    free: bool = False  # the program may really change it
    users: bool = False  # `actual` is the user's own file or folder
    covered: bool = False  # whatever the user has at `path` is hidden


class Overlay:
    def __init__(self, rules: Rules) -> None:
        scratch = self.scratch = rules.scratch
        self._files = os.path.join(scratch, "files")
        self._gone = os.path.join(scratch, "gone")
        self._rules = rules

    def adopt(self, layers: str) -> None:
        """Show what the launch script wrote in the launcher's private view, if that is on this machine."""
        for name in os.listdir(layers) if os.path.isdir(layers) else ():
            upper, covered = os.path.join(layers, name, "upper"), posix.readlink(os.path.join(layers, name, "at"))
            for folder, folders, files in os.walk(upper):
                seen = os.path.normpath(os.path.join(covered, os.path.relpath(folder, upper)))
                folders[:] = [child for child in folders if child != "__pycache__"]
                if not _mode(seen):
                    _make_folders(self._files + seen)
                for file in files:
                    self._stand_in(os.path.join(folder, file), os.path.join(seen, file))

    def _stand_in(self, actual: str, path: str) -> None:
        if stat.S_ISCHR(_mode(actual)):  # how an overlay marks what was removed
            self._hide(Place(path, path))
            return
        with contextlib.suppress(FileExistsError):
            posix.symlink(STAND_IN + actual.lstrip("/"), self.slot(Place(path, path)))

    def seen(self, actual: str) -> str:
        """The path that the program knows for one inside the scratch folder."""
        return actual[len(self._files) :] if actual.startswith(self._files + "/") else actual

    def ours(self, folder: str) -> str:
        """Where the program's new files in this folder are."""
        return self._files + os.path.realpath(folder)

    def untouched(self) -> bool:
        return not (posix.access(self._files, os.F_OK) or posix.access(self._gone, os.F_OK))

    def _mark(self, path: str) -> str:
        return os.path.join(self._gone, hashlib.sha256(os.fsencode(path)).hexdigest())

    def _child(self, parent: Place, name: str) -> Place:
        path = os.path.join(parent.path, name)
        ours = self._files + path
        covered = parent.covered or bool(_mode(self._mark(path)))
        our_mode, users_mode = _mode(ours), 0 if covered else _mode(path)
        if stat.S_ISLNK(our_mode) and (target := posix.readlink(ours)).startswith(STAND_IN):
            return Place(path, target[2:], _mode(target), users=True, covered=covered)
        if users_mode and (not our_mode or (stat.S_ISDIR(our_mode) and stat.S_ISDIR(users_mode))):
            is_device = not (stat.S_ISREG(users_mode) or stat.S_ISDIR(users_mode) or stat.S_ISLNK(users_mode))
            return Place(path, path, users_mode, free=is_device, users=True)
        return Place(path, ours, our_mode, covered=covered)

    def find(self, path: str, follow: bool = True) -> Place:
        """Resolve a path as the system would. With `follow` false, a link at its end is the answer."""
        path = self.seen(os.path.join(posix.getcwd(), path) if not os.path.isabs(path) else path)
        trail = [Place("/", "/", stat.S_IFDIR, users=True)]
        names, links = path.split("/")[::-1], 0
        while names:
            name, parent = names.pop(), trail[-1]
            if name in ("", "."):
                continue
            if not stat.S_ISDIR(parent.mode):
                raise refusal(errno.ENOTDIR if parent.mode else errno.ENOENT, path)
            if name == "..":
                trail = trail[:-1] or trail
                continue
            child = os.path.join(parent.path, name)
            if child.startswith(("/proc/", "/dev/fd", "/dev/std")):  # whose links are no paths
                whole = os.path.join(child, *names[::-1])
                return Place(whole, whole, _mode(whole), free=True)
            free = self._rules.allows(child)
            place = Place(child, child, _mode(child), free=True) if free else self._child(parent, name)
            if not (stat.S_ISLNK(place.mode) and (names or follow)):
                trail.append(place)
                continue
            if (links := links + 1) > MOST_LINKS:
                raise refusal(errno.ELOOP, path)
            target = self.seen(posix.readlink(place.actual))
            names += target.split("/")[::-1]
            trail = trail[:1] if os.path.isabs(target) else trail
        return trail[-1]

    def children(self, folder: Place) -> dict[str, Place]:
        names = set(posix.listdir(folder.actual))
        with contextlib.suppress(OSError):
            names.update(posix.listdir(self._files + folder.path))
        places = {name: self._child(folder, name) for name in sorted(names)}
        return {name: place for name, place in places.items() if place.mode}

    def is_users_alone(self, folder: Place) -> bool:
        """Whether the program has changed nothing directly inside this folder."""
        return folder.users and not _mode(self._files + folder.path)

    def slot(self, place: Place) -> str:
        """Where something new at this place goes."""
        if place.free:
            return place.actual
        _make_folders(os.path.dirname(self._files + place.path))
        return self._files + place.path

    def writable(self, place: Place, keep_contents: bool = True) -> str:
        """Where to change what is at this place. A user's file is copied first."""
        slot = self.slot(place)
        if place.free or not place.users:
            return slot
        if stat.S_ISDIR(place.mode):
            _make_folders(slot)
            return slot
        draft = os.path.join(self.scratch, f"draft-{os.urandom(8).hex()}")
        self._copy(place, draft, keep_contents)
        if stat.S_ISLNK(_mode(slot)):
            posix.rename(draft, slot)
            return slot
        try:  # another rank may have got there first, and written since
            posix.link(draft, slot, follow_symlinks=False)
        except FileExistsError:
            pass
        except OSError:  # this file system has no hard links
            posix.rename(draft, slot)
            return slot
        posix.unlink(draft)
        return slot

    @staticmethod
    def _copy(place: Place, target: str, keep_contents: bool = True) -> None:
        if stat.S_ISLNK(place.mode):
            posix.symlink(posix.readlink(place.actual), target)
            return
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        with open(posix.open(target, flags, stat.S_IMODE(place.mode) | stat.S_IWUSR), "wb") as copy:
            if keep_contents:
                with open(posix.open(place.actual, os.O_RDONLY), "rb") as original:
                    while block := original.read(1 << 20):
                        copy.write(block)

    def _hide(self, place: Place) -> None:
        if not place.covered and _mode(place.path):
            self.slot(place)  # so that its folder counts as changed
            _make_folders(self._gone)
            with contextlib.suppress(FileExistsError):
                posix.symlink(place.path, self._mark(place.path))

    def remove(self, place: Place) -> None:
        """A file, or a folder that is empty."""
        place = place._replace(free=place.free and not place.users)  # a user's pipe or socket may be used, but stays
        is_folder = stat.S_ISDIR(place.mode)
        if is_folder and not place.free and self.children(place):
            raise refusal(errno.ENOTEMPTY, place.path)
        actual = place.actual if place.free else self._files + place.path
        if not place.free:
            self._hide(place)
        if _mode(actual) or not place.users:
            (posix.rmdir if is_folder else posix.unlink)(actual)

    def duplicate(self, source: Place, target: Place) -> None:
        """Put a file's contents at a place where nothing is."""
        if source.users and stat.S_ISREG(source.mode) and not target.free:
            posix.symlink(STAND_IN + source.actual.lstrip("/"), self.slot(target))
        else:
            self._copy(source, self.slot(target))

    def move(self, source: Place, target: Place) -> None:
        if source.path == target.path:
            return
        is_folder = stat.S_ISDIR(source.mode)
        if target.mode and stat.S_ISDIR(target.mode) != is_folder:
            raise refusal(errno.ENOTDIR if is_folder else errno.EISDIR, target.path)
        if target.path.startswith(source.path + "/"):
            raise refusal(errno.EINVAL, target.path)
        if target.mode and is_folder:
            self.remove(target)
        if not source.users and not (is_folder and target.free and not source.free):
            try:  # one step, since other ranks may be waiting for the name
                if not source.free:
                    self._hide(source)
                posix.rename(source.actual, self.slot(target))
                return
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
        self._move_by_parts(source, target)

    def _move_by_parts(self, source: Place, target: Place) -> None:
        if stat.S_ISDIR(source.mode):
            posix.mkdir(self.slot(target))
            for name in posix.listdir(source.actual) if source.free else self.children(source):
                self.move(*(self.find(os.path.join(end.path, name), follow=False) for end in (source, target)))
        else:
            if target.mode:
                self.remove(target)
            self.duplicate(source, target)
        self.remove(source)
