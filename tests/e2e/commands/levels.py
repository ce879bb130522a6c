"""The guard's levels, and whether this system has them, found without shardcheck."""

import ctypes
import functools
import shutil
import subprocess
import sys
import tempfile

import pytest

LEVELS = ("overlay", "landlock", "redirect")
NOBODY = 65534
LANDLOCK_CREATE_RULESET = 444


def as_user(user):
    return {} if user is None else {"user": user, "group": user, "extra_groups": []}


@functools.cache
def has_mounts(user=None):
    mounts = "mount -t tmpfs none $0 && cd $0 && mkdir l u w"
    mounts += " && mount -t overlay -o userxattr,lowerdir=l,upperdir=u,workdir=w none l"
    command = ["unshare", "-rm", "sh", "-c", mounts, tempfile.gettempdir()]
    return (
        bool(shutil.which("unshare")) and not subprocess.run(command, capture_output=True, **as_user(user)).returncode
    )


def need_level(level, user=None):
    """The environment that selects a level. Skips the test where the system lacks it."""
    if sys.platform != "linux":
        pytest.skip("only Linux guards commands and native code")
    if level == "overlay" and not has_mounts(user):
        pytest.skip("this system gives no private mount namespace with overlays")
    if level == "landlock" and ctypes.CDLL(None).syscall(LANDLOCK_CREATE_RULESET, None, 0, 1) < 3:
        pytest.skip("this kernel has no Landlock of version 3 or later")
    return {"SHARDCHECK_GUARD": level}
