"""python writers.py SEED CASES KINDS FOLDER: random changes to each FOLDER/N, from Python, a shell and C.

It prints how many of each kind of writer succeeded. `./writer` and `./writer.so` are built from writer.c.
"""

import collections
import contextlib
import ctypes
import json
import mmap
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

PATHS = ("a", "b", "c", "link", "a/a", "a/b", "a/c", "a/link", "a/b/a", "a/b/b", "link/a", "link/c", "c/a", "a/../b")
TOOLS = Path.cwd()


def map_file(path, _):
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        mapping[0] = 33


def then_write(make_link):
    return lambda a, b: (make_link(a, b), Path(b).write_text("false"))


PYTHON = (
    lambda a, _: Path(a).write_text("false"),
    lambda a, _: os.makedirs(a),
    lambda a, _: os.truncate(a, 1),
    lambda a, _: os.remove(a),
    lambda a, _: shutil.rmtree(a),
    lambda a, _: os.chmod(a, 0o700),
    map_file,
    os.replace,
    shutil.copy2,
    then_write(os.link),
    then_write(os.symlink),
)
SHELL = (
    "echo false > $1",
    "echo false >> $1",
    "cp $1 $2",
    "cp -a $1 $2",
    "mv $1 $2",
    "rm -rf $1",
    "mkdir -p $1 && cd $1 && echo false > a && rm -f ../b",
    "ln -f $1 $2 && echo false >> $2",
    "ln -sf $1 $2 && echo false >> $2",
    "sed -i s/user/false/ $1",
    "truncate -s 1 $1",
    "touch $1 && chmod 700 $1",
    "echo false | dd of=$1 conv=notrunc",
    "find $1 -type f -delete",
    "tar cf - $1 | tar xf -",
)
C = "write append map atomic truncate mode rename swap link symlink mkdir remove".split()  # noqa: SIM905
RAW = ("raw_write", "raw_map", "raw_rename", "raw_remove")


def command(*words, **options):
    return subprocess.run(
        words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=False, **options
    ).returncode


def from_python(draw, a, b):
    with contextlib.suppress(OSError, ValueError):
        draw.choice(PYTHON)(a, b)
        return 0
    return 1


WRITERS = {
    "python": from_python,
    "shell": lambda draw, a, b: command("sh", "-c", draw.choice(SHELL), "sh", a, b),
    "bare-shell": lambda draw, a, b: command("sh", "-c", draw.choice(SHELL), "sh", a, b, env={"PATH": os.defpath}),
    "c": lambda draw, a, b: command(TOOLS / "writer", draw.choice(C), a, b),
    "extension": lambda draw, a, b: ctypes.CDLL(TOOLS / "writer.so").act(*map(os.fsencode, (draw.choice(C), a, b))),
    "raw": lambda draw, a, b: command(TOOLS / "writer", draw.choice(RAW), a, b),
}

seed, cases, kinds, folder = sys.argv[1:]
draw, done = random.Random(int(seed)), collections.Counter()
for case in range(int(cases)):
    os.chdir(TOOLS / folder / str(case))
    for _ in range(12):
        kind = draw.choice(kinds.split(","))
        a, b = (draw.choice(("", f"{os.getcwd()}/")) + draw.choice(PATHS) for _ in "ab")
        done[kind] += WRITERS[kind](draw, a, b) == 0
print(json.dumps(done))
