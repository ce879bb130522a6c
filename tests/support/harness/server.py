"""python server.py SOCKET: import PyTorch once, then fork real ranks for each client until standard input closes."""

import _imp
import atexit
import contextlib
import gc
import importlib
import marshal
import os
import runpy
import select
import signal
import socket
import sys
import threading
import traceback
from importlib.machinery import PathFinder, SourceFileLoader
from importlib.util import module_from_spec
from pathlib import Path

import numpy
import torch
import torch.distributed as dist

PRELOADED = (
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.optim",
    "torch.distributed.pipelining",
    "torch.distributed.tensor.parallel",
    "torch.profiler._cupti_monitor",
    "torch.utils.checkpoint",
)
LOOPBACK = "127.0.0.1"


def rank_variables(rank, size, port):
    """What torchrun sets. As there, the launcher holds the store, so no rank waits for another to open it."""
    variables = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": size,
        "LOCAL_WORLD_SIZE": size,
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": port,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "TORCHELASTIC_RESTART_COUNT": 0,
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    return {name: str(value) for name, value in variables.items()}


def start_like_python(request, variables):
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"] | variables)
    sys.argv = request["argv"]
    # A new process starts its generators from entropy, where a forked one would repeat the server's.
    torch.default_generator.seed()
    numpy.random.seed()
    entries = [os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    sys.path[:1] = entries
    if spec := PathFinder.find_spec("sitecustomize", entries):
        sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])
    sys.path.insert(0, os.path.dirname(os.path.abspath(sys.argv[0])))


def run_script(request, variables):
    try:
        start_like_python(request, variables)
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    finally:
        atexit._run_exitfuncs()
    return 0


def fork(work, *arguments):
    """Run `work` in a child that exits with its result, and return the child's id."""
    if child := os.fork():
        return child
    status = 1
    try:
        status = work(*arguments)
    except BaseException:
        traceback.print_exc()
    finally:
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)


def wait_for_ranks(ranks, client):
    """The status of the first rank to fail, or 0. A failure, or the client's death, ends the other ranks."""

    def kill_ranks():
        for rank in list(ranks):
            with contextlib.suppress(ProcessLookupError):
                os.kill(rank, signal.SIGKILL)

    def watch_client():
        with contextlib.suppress(OSError):
            client.recv(1)
        kill_ranks()

    threading.Thread(target=watch_client, daemon=True).start()
    failure = 0
    while ranks:
        rank, status = os.wait()
        ranks.remove(rank)
        if status and not failure:
            code = os.waitstatus_to_exitcode(status)
            failure = code if code > 0 else 128 - code
            kill_ranks()
    return failure


def launch(listener, client):
    listener.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _, outputs, _, _ = socket.recv_fds(client, 1, 2)
    for target, source in enumerate([os.open(os.devnull, os.O_RDONLY), *outputs]):
        os.dup2(source, target)
        os.close(source)
    with client.makefile("rb") as stream:
        request = marshal.load(stream)
    size = request["processes"]
    rendezvous = socket.create_server((LOOPBACK, 0))
    port = rendezvous.getsockname()[1]

    def run_rank(rank):
        client.close()
        rendezvous.close()
        return run_script(request, rank_variables(rank, size, port) if size > 1 else {})

    ranks = {fork(run_rank, rank) for rank in range(size)}
    # The store starts a thread, so it comes after the forks; early ranks wait in the socket's queue.
    _store = size > 1 and dist.TCPStore(LOOPBACK, port, is_master=True, master_listen_fd=rendezvous.detach())
    status = wait_for_ranks(ranks, client)
    with contextlib.suppress(OSError):
        client.sendall(bytes([status]))
    os._exit(0)  # without waiting for the store's thread


def compile_ahead():
    """Each `check` unpacks the capture code afresh, and every rank would compile it again."""
    sources = [path.read_bytes() for path in (Path(__file__).resolve().parents[3] / "python").rglob("*.py")]
    compiled = {source: compile(source, "", "exec", dont_inherit=True) for source in sources if source}
    source_to_code = SourceFileLoader.source_to_code

    def look_up(loader, source, path, **options):
        if source not in compiled:
            return source_to_code(loader, source, path, **options)
        _imp._fix_co_filename(compiled[source], path)
        return compiled[source]

    SourceFileLoader.source_to_code = look_up


def main():
    compile_ahead()
    for name in PRELOADED:
        with contextlib.suppress(ImportError):  # they only save time, and differ between versions
            importlib.import_module(name)
    for script in sys.argv[2:]:
        runpy.run_path(script, run_name="preload")
    atexit._clear()
    gc.freeze()  # or each child's collector copies every page
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(sys.argv[1])
        listener.listen()
        print("ready", flush=True)
        while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
            with listener.accept()[0] as client:
                fork(launch, listener, client)
    os._exit(0)


if __name__ == "__main__":
    main()
