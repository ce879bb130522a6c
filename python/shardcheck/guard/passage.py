"""The paths that a steered program may really write to: devices, caches and temporary files."""

import functools
import os
import re
import sys
import zlib
from collections.abc import Sequence
from typing import Any

from ..inject.imports import after_import

# Compilers and downloaders write here from other processes and other languages, which must see the same files.
CACHE_VARIABLES = (
    "CUDA_CACHE_PATH",
    "HF_DATASETS_CACHE",
    "HF_HUB_CACHE",
    "HF_MODULES_CACHE",
    "HUGGINGFACE_HUB_CACHE",
    "PYTHONPYCACHEPREFIX",
    "TORCHINDUCTOR_CACHE_DIR",
    "TORCH_EXTENSIONS_DIR",
    "TRANSFORMERS_CACHE",
    "TRITON_CACHE_DIR",
)
TEMP_VARIABLES = ("TMPDIR", "TEMP", "TMP")
VARIABLES = (*CACHE_VARIABLES, *TEMP_VARIABLES, "HOME", "HF_HOME", "TORCH_HOME", "XDG_CACHE_HOME")
# Not all of ~/.cache: some programs keep their checkpoints there.
HOME_CACHES = ("flashinfer", "fontconfig", "huggingface", "matplotlib", "pip", "torch", "torch_extensions", "vllm")
SHARED_TEMP_NAME = re.compile(r"torchinductor_|torch_\d+_\d+|torch-shm-|psm_[0-9a-f]+$|sem\.|nccl-|ray$")
SYSTEM = re.compile(r"/(proc|sys)(/|$)|/dev/(?!shm/)|.*/__pycache__(/|$)")


def _spellings(folders: Sequence[str | None]) -> tuple[str, ...]:
    """Each folder as it was named and as it resolves, ending in a slash."""
    named = [os.path.abspath(folder) for folder in folders if folder]
    return tuple({os.path.join(folder, "") for folder in (*named, *map(_resolved, named))})


def _resolved(folder: str) -> str:
    """As `os.path.realpath`, which would call the functions that the guard replaces."""
    import posix

    for _ in range(40):
        parts = folder.split("/")
        for count in range(2, len(parts) + 1):
            try:
                target = posix.readlink("/".join(parts[:count]))
            except OSError:
                continue
            folder = os.path.normpath(os.path.join("/".join(parts[: count - 1]) or "/", target, *parts[count:]))
            break
        else:
            break
    return folder


@functools.cache
def _folders(values: tuple[str | None, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The caches and the temporary folders, for these values of VARIABLES."""
    given = dict(zip(VARIABLES, values, strict=True))
    home = os.path.expanduser("~")
    cache = given["XDG_CACHE_HOME"] or os.path.join(home, ".cache")
    caches = [given[name] for name in CACHE_VARIABLES]
    caches += [os.path.join(cache, name) for name in HOME_CACHES]
    caches += [os.path.join(home, name) for name in (".triton", ".nv")]
    caches += [entry for entry in sys.path if entry.endswith(("/site-packages", "/dist-packages"))]
    if hub := given["HF_HOME"]:
        caches += [os.path.join(hub, name) for name in ("hub", "datasets", "modules", "xet", "assets")]
    if torch := given["TORCH_HOME"]:
        caches.append(os.path.join(torch, "hub"))
    temporary = _spellings([*(given[name] for name in TEMP_VARIABLES), "/tmp", "/var/tmp", "/dev/shm"])
    broad = (*temporary, *_spellings([home, os.curdir]))  # a cache variable that names one of these would open it all
    return tuple(folder for folder in _spellings(caches) if not any(b.startswith(folder) for b in broad)), temporary


class Passage:
    def __init__(self, scratch: str, ours: Sequence[str]) -> None:
        self._ours = _spellings([scratch, *ours])
        # Users keep their own folders under /tmp too. The tag tells `tempfile`'s names apart, in every process.
        self._tag = f"{zlib.crc32(os.fsencode(scratch)):08x}"
        after_import("tempfile", self._tag_temporary_names)

    def _tag_temporary_names(self, tempfile: Any) -> None:
        draw = tempfile._RandomNameSequence.__next__
        tempfile._RandomNameSequence.__next__ = lambda names: draw(names) + self._tag

    def allows(self, path: str) -> bool:
        """`path` is absolute and normal."""
        path += "/"
        if path.startswith(self._ours) or SYSTEM.match(path):
            return True
        caches, temporary = _folders(tuple(map(os.environ.get, VARIABLES)))
        if path.startswith(caches):
            return True
        names = [path[len(folder) :].partition("/")[0] for folder in temporary if path.startswith(folder)]
        return any(self._tag in name or SHARED_TEMP_NAME.match(name) for name in names)
