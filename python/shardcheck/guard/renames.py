"""An overlay may refuse a rename that the real disk allows: of a real folder, or into another overlay."""

import errno
import os
import posix
from typing import Any

from .calls import replace_in_os


def _rename(src: Any, dst: Any, **folders: int | None) -> None:
    try:
        posix.rename(src, dst, **folders)
    except OSError as error:
        if error.errno != errno.EXDEV or any(folder is not None for folder in folders.values()):
            raise
        _move(os.fsdecode(src), os.fsdecode(dst))


def _move(source: str, target: str) -> None:
    """By way of a copy beside the target, so that the last step still succeeds or fails as a rename does."""
    import shutil

    draft = f"{target.rstrip('/')}.{os.urandom(4).hex()}.tmp"
    remove: Any = os.unlink
    if os.path.isdir(source) and not os.path.islink(source):
        shutil.copytree(source, draft, symlinks=True)
        remove = shutil.rmtree
    else:
        shutil.copy2(source, draft, follow_symlinks=False)
    try:
        posix.rename(draft, target)
    except OSError:
        remove(draft)
        raise
    remove(source)


def install() -> None:
    for name in ("rename", "replace"):
        replace_in_os(name, _rename)
