"""Many `record` processes for one job: torchrun nodes on loopback, and one writer a rank as under srun."""

import os
import shutil
import signal
import socket
import sys
from pathlib import Path

from .tool import PROGRAMS, failure, line, report, start, succeed, wait_until

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "MASTER_ADDR": "127.0.0.1"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def start_nodes(folders, record_flags=(), program_flags=()):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes", len(folders), "--nproc-per-node", 1]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    program = [PROGRAMS / "tiny.py", *program_flags]
    return [
        start("record", "-o", folder, *record_flags, "--", *torchrun, "--node-rank", node, *program, env=LOOPBACK)
        for node, folder in enumerate(folders)
    ]


def start_tasks(launcher, folders, *record_flags):
    port = free_port()
    command = [*launcher(1), PROGRAMS / "tiny.py", "--steps", 10**6 if "--steer" in record_flags else 4]
    variables = LOOPBACK | {"MASTER_PORT": str(port), "WORLD_SIZE": str(len(folders))}
    return [
        start("record", "-o", folder, *record_flags, "--", *command, env=variables | {"RANK": str(rank)})
        for rank, folder in enumerate(folders)
    ]


def finish(processes):
    outputs = [process.communicate(timeout=200)[0] for process in processes]
    assert [process.returncode for process in processes] == [0] * len(processes), outputs
    return outputs


def merge(target, *folders):
    for folder in folders:
        shutil.copytree(folder, target, dirs_exist_ok=True)
    return target


def test_torchrun_nodes_share_a_folder_and_one_that_dies_spoils_the_trace(tiny):
    succeed("record", "-o", "ref", "--steer", "--", tiny())
    finish(start_nodes(["shared"] * 2, ["--steer", "--ref", "ref"]))
    assert report("compare", "ref", "shared")["verdict"] == "rounding"

    stall = "import time\nif step == 2 and rank == 1: open('stalled', 'w').close(); time.sleep(200)"
    survivor, victim = start_nodes(["shared"] * 2, program_flags=["--each", stall])
    wait_until(Path("stalled").exists)
    victim.send_signal(signal.SIGKILL)
    victim.communicate(timeout=60)
    survivor.communicate(timeout=200)
    assert survivor.returncode == 2
    assert "rank" in failure("compare", "ref", "shared")["message"]


def test_a_writer_for_each_rank_replaces_a_larger_trace(launcher):
    finish(start_tasks(launcher, ["shared"] * 4))
    first = report("show", "shared")
    finish(start_tasks(launcher, ["shared"] * 2))
    second = report("show", "shared")
    assert (first["world"], second["world"]) == (4, 2) and first["run"] != second["run"]
    assert not Path("shared/rank2.jsonl").exists()


def test_folders_merge_only_within_one_launch(launcher, tiny):
    succeed("record", "-o", "ref", "--steer", "--", tiny())
    for launch in "ab":
        outputs = finish(start_tasks(launcher, [f"{launch}0", f"{launch}1"], "--steer", "--ref", "ref"))
        assert all("recorded 1 of 2 ranks" in output for output in outputs)
    assert "rank 1 is missing" in failure("show", "a0")["message"]
    assert report("compare", "ref", merge("whole", "a0", "a1"))["verdict"] == "rounding"
    assert "another run" in failure("compare", "ref", merge("mixed", "a0", "b1"))["message"]


def test_slurms_id_joins_ranks_that_never_meet(launcher):
    Path("alone.py").write_text("import torch; torch.nn.Linear(2, 2)(torch.ones(2))")

    def record(rank, step):
        slurm = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": step, "SLURM_NTASKS": "2", "RANK": rank, "WORLD_SIZE": "2"}
        succeed("record", "-o", "shared", "--", line(*launcher(1), "alone.py"), env=slurm)

    record("0", "0")
    record("1", "0")
    assert report("show", "shared")["world"] == 2
    record("0", "1")
    assert not os.path.exists("shared/rank1.jsonl")
