"""python bench/guard/slurm.py [-v]: shardcheck under real Slurm, with two nodes on this machine's loopback address.

Run it as root, with Debian's `slurmctld`, `slurmd`, `slurm-client` and `munge`. It uses none of their own settings, and
ends the daemons that it starts.
"""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from jobs import case, project

SETTINGS = """
ClusterName=shardcheck
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
NodeName=node1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=2
NodeName=node2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=2
PartitionName=all Nodes=ALL Default=YES MaxTime=15
"""


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


@contextlib.contextmanager
def cluster() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as daemons, open(f"{folder}/log", "w") as log:

        def start(*words: str) -> None:
            daemon = daemons.enter_context(subprocess.Popen(words, stdout=log, stderr=log))
            daemons.callback(daemon.terminate)
            time.sleep(1)

        os.chmod(folder, 0o755)
        os.environ["SLURM_CONF"] = f"{folder}/slurm.conf"
        host, ports = socket.gethostname().partition(".")[0], [free_port() for _ in range(3)]
        Path(folder, "slurm.conf").write_text(SETTINGS.format(host=host, folder=folder, ports=ports))
        subprocess.run(["mungekey", "--create", "--keyfile", f"{folder}/key"], check=True)
        files = (f"--{name}-file={folder}/{name}" for name in ("key", "pid", "seed"))
        start("munged", "--foreground", "--force", f"--socket={folder}/munge", *files)
        start("slurmctld", "-D")
        for node in ("node1", "node2"):
            start("slurmd", "-D", "-N", node)
        if subprocess.run(["timeout", "60", "srun", "-N2", "true"]).returncode:
            sys.exit(f"Slurm did not start:\n{Path(folder, 'log').read_text()}")
        daemons.callback(subprocess.run, ["scancel", "--partition=all"])
        yield


def signalled(name: str, flags: str) -> str:
    return f"""
        rm -f ready? saved?
        job=$(sbatch --parsable -N2 --wrap "srun shardcheck record -o watched -- python train.py --steps 5 \\
            --await-signal SIG{name}")
        timeout 200 sh -c 'until [ -e ready0 -a -e ready1 ]; do sleep 0.2; done'
        scancel {flags} $job
        while squeue -h | grep -q .; do sleep 0.5; done
        cat slurm-$job.out; [ "$(cat saved0 saved1)" = 11 ]; shardcheck show watched"""


STEERED = "shardcheck record -o test --steer --ref ref --"
TORCHRUN = "torchrun --nnodes 2 --node-rank $SLURM_NODEID --master-addr 127.0.0.1 --master-port $MASTER_PORT"
CASES = (
    ("the reference, in one task", "srun shardcheck record -o ref --steer -- python train.py", True),
    (
        "a `record` for each rank, in a script that cleans up",
        f"srun -N2 {STEERED} 'python train.py && rm -rf run'; shardcheck compare ref test",
        True,
    ),
    (
        "a `record` for each node, around torchrun",
        f"srun -N2 {STEERED} '{TORCHRUN} train.py'; shardcheck compare ref test",
        True,
    ),
    (
        "`check` around srun, which leaves no job behind",
        """shardcheck check --ref ref --test "srun -N2 bash -c 'python train.py; rm -rf run' && rm -rf run"
        timeout 40 sh -c 'while squeue -h | grep -q .; do sleep 0.5; done'""",
        True,
    ),
    (
        "an `audit` for each rank, and one for each node: all give the verdict",
        f"""srun -N2 shardcheck audit -o audited -- python train.py >ranks
        srun -N2 shardcheck audit -o audited -- '{TORCHRUN} train.py' >nodes
        cat ranks nodes; [ $(cat ranks nodes | grep -c 'CONSISTENT.*all 6 probes') = 4 ]""",
        True,
    ),
    (
        "two `record`s into one folder in one step",
        """srun -N2 bash -ec 'for n in 3 2; do shardcheck record -o twice --steps $n -- python train.py --steps 4; done'
        shardcheck show twice | grep '2 steps'""",
        False,
    ),
    ("USR1 reaches each rank once, and it saves", signalled("USR1", "--signal=USR1"), False),
    ("so does the TERM of `scancel`", signalled("TERM", ""), False),
)

os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
with cluster(), project():
    results = [case(*one) for one in CASES]
sys.exit(not all(results))
