"""python file_operations.py OPERATIONS.json FOLDER...: do each list in its folder, and print the results."""

import errno
import glob
import io
import json
import os
import shutil
import sys
from pathlib import Path


def write(mode):
    def operation(path, text):
        with open(path, mode) as file:
            file.write(text)

    return operation


def write_raw(path, text):
    with io.FileIO(path, "w") as file:
        file.write(text.encode())


def inside(folder, _):
    home = os.getcwd()
    os.chdir(folder)
    try:
        Path("made_inside").write_text("new")
        return os.path.relpath(os.getcwd(), home)
    finally:
        os.chdir(home)


def copy_tree(source, target):
    if not (os.path.realpath(target) + "/").startswith(os.path.realpath(source) + "/"):
        shutil.copytree(source, target, symlinks=True)


OPERATIONS = {
    **{mode: write(mode) for mode in ("w", "a", "x", "r+")},
    "raw": write_raw,
    "inside": inside,
    "read": lambda path, _: Path(path).read_text(),
    "size": lambda path, _: os.path.isfile(path) and os.path.getsize(path),
    "real": lambda path, _: os.path.relpath(os.path.realpath(path)),
    "list": lambda path, _: sorted(os.listdir(path)),
    "glob": lambda path, _: sorted(glob.glob(f"{path}/*")),
    "mkdir": lambda path, _: os.mkdir(path),
    "makedirs": lambda path, _: os.makedirs(path, exist_ok=True),
    "remove": lambda path, _: os.remove(path),
    "rmdir": lambda path, _: os.rmdir(path),
    "rmtree": lambda path, _: shutil.rmtree(path),
    "truncate": lambda path, _: os.truncate(path, 2),
    "touch": lambda path, _: Path(path).touch(),
    "chmod": lambda path, _: os.chmod(path, 0o700),
    "replace": os.replace,
    "copy": shutil.copy2,
    "copytree": copy_tree,
    "symlink": lambda path, target: os.symlink(os.path.basename(target), path),
}


def attempt(name, first, second):
    try:
        return OPERATIONS[name](first, second)
    except OSError as error:  # where a call has two faults, which one the system names is its own choice
        return "refused" if name in ("replace", "rmtree") else errno.errorcode.get(error.errno, "refused")


def describe(path):
    return os.readlink(path) if os.path.islink(path) else os.path.isfile(path) and Path(path).read_text()


results = []
for operations, folder in zip(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2:], strict=True):
    os.chdir(folder)
    outcomes = [attempt(*operation) for operation in operations]
    paths = [os.path.join(top, name) for top, folders, files in os.walk(".") for name in folders + files]
    results.append([outcomes, {path: describe(path) for path in paths}])
print(json.dumps(results))
