"""The guard of a process outside the launcher's private view, or of a rank that must share what it writes."""

import functools
import os
import sys
from typing import Any

from ..inject.imports import after_import
from . import calls, libraries
from .overlay import Overlay
from .rules import Rules

# Compilers write there from other processes, which must see the same files.
COMPILE_CACHES = ("CUDA_CACHE_PATH", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR")
CHILDRENS_VARIABLES = ("LD_PRELOAD", "SHARDCHECK_PLAN", "SHARDCHECK_REDIRECTED")


def _confine() -> None:
    """Load what a remote shell did not preload. As it loads, it puts this process under Landlock."""
    library = os.path.join(os.path.dirname(os.environ["SHARDCHECK_LIBRARY"]), "writes.so")
    preloads = os.environ.get("LD_PRELOAD", "")
    if not os.path.exists(library):  # not Linux
        return
    import ctypes

    ctypes.CDLL(library)
    if "/writes.so" not in preloads and " " not in library:
        os.environ["LD_PRELOAD"] = f"{library}:{preloads}".rstrip(":")


def _use_own_folders(rules: Rules) -> None:
    os.makedirs(rules.temporary, mode=0o700, exist_ok=True)
    os.environ["TMPDIR"] = rules.temporary
    if tempfile := sys.modules.get("tempfile"):
        tempfile.tempdir = None  # type: ignore[attr-defined]
    for folder in rules.writable:
        if os.path.basename(folder.rstrip("/")).startswith("torchinductor_"):  # it would follow TMPDIR
            os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", folder.rstrip("/"))
    for name in COMPILE_CACHES:
        if os.environ.get(name) and not rules.allows(os.path.realpath(os.environ[name])):
            os.environ[name] = os.path.join(rules.temporary, name.lower())


def _keep_children_guarded(subprocess: Any) -> None:
    """Even those that get an environment of their own."""
    start = subprocess.Popen.__init__
    ours = {name: os.environ[name] for name in CHILDRENS_VARIABLES if name in os.environ}

    @functools.wraps(start)
    def start_guarded(*args: Any, **options: Any) -> None:
        if options.get("env") is not None:
            options["env"] = ours | dict(options["env"])
        start(*args, **options)

    subprocess.Popen.__init__ = start_guarded


def install(rules: Rules, in_view: bool) -> None:
    if in_view:
        os.environ["SHARDCHECK_REDIRECTED"] = "1"  # so that its commands see what it writes
    else:
        _confine()
    after_import("subprocess", _keep_children_guarded)
    _use_own_folders(rules)
    overlay = Overlay(rules)
    overlay.adopt(rules.layers)
    calls.redirect(overlay)
    libraries.redirect(overlay)
