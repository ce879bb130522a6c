"""Running the executable as a user does."""

import json
import os
import shlex
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
SHARDCHECK = ROOT / "build" / "shardcheck"
PROGRAMS = Path(__file__).resolve().parent / "programs"

# The built-in GPT stands in wherever the program does not matter: a launch takes milliseconds.
ENGINE = f"{shlex.quote(str(SHARDCHECK))} train --use-cpu-initialization --vocab-size 1024"
ENGINE += " --hidden-dropout 0 --attention-dropout 0"
ENGINE_TP2 = f"{ENGINE} --tensor-model-parallel-size 2"
ENGINE_FAULTY = f"{ENGINE_TP2} --fault input_grad_not_reduced"


def run(*words, env=None, program=SHARDCHECK, **options):
    command = [os.fspath(program), *(word if isinstance(word, bytes) else str(word) for word in words)]
    settings = {"capture_output": True, "text": True, "errors": "replace", "timeout": 300} | options
    return subprocess.run(command, env=os.environ | (env or {}), stdin=subprocess.DEVNULL, check=False, **settings)


def succeed(*words, **options):
    done = run(*words, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def start(*words, env=None, **options):
    command = [SHARDCHECK, *map(str, words)]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, env=os.environ | (env or {}), **streams | options)


def report(command, *words, **options):
    """The JSON document, after checking that the exit code fits it."""
    done = run(command, "--json", *words, **options)
    document = json.loads(done.stdout)
    codes = {
        "rounding": 0,
        "consistent": 0,
        "bug": 1,
        "setup": 3,
        "inconclusive": 4,
        None: 2 if "failure" in document else 0,
    }
    works_only = command in ("record", "show") and "verdict" in document
    assert done.returncode == (0 if works_only else codes[document.get("verdict")]), done.stderr
    return document


def failure(command, *words, **options):
    document = report(command, *words, **options)
    assert document.keys() == {"schema", "failure"}, document
    return document["failure"]


def line(*words):
    return shlex.join(map(str, words))


def write_launchers(folder, launcher):
    """A `python` and a `torchrun` that go through the fork server."""
    folder.mkdir()
    client = line(*launcher(1)[:-1])
    for name, script in (("python", f'exec {client} 1 "$@"'), ("torchrun", f'shift; exec {client} "$@"')):
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True, check=False).stdout
    return bool(state.strip()) and not state.strip().startswith("Z")


def snapshot(folder):
    """Everything below a folder: contents, link targets, modes and times of change."""
    return {
        path.relative_to(folder): (
            os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes(),
            path.lstat().st_mode,
            path.lstat().st_mtime_ns,
        )
        for path in folder.rglob("*")
    }


def need(found, what):
    """Skip a test whose tool is missing, except in CI, which installs them all."""
    import pytest

    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not installed")
    return found
