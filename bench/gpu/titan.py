"""Checks a checkout of torchtitan 0.2.2, unchanged and with its default configuration, on ranks that share one GPU.

    python -m bench.gpu.titan CHECKOUT

The reference is one rank. Only the batch size is given, where the default would grow with the ranks.
"""

import os
import shlex
from pathlib import Path

from .rows import PYTHON, Row, check_all, parser

CONFIG = "torchtitan/models/llama3/train_configs/debug_model.toml"
FSDP, TP = "--training.local_batch_size 4", "--parallelism.tensor_parallel_degree 2"
FAULT, PLACE = "--experimental.custom_import bench.gpu.titan_fault", r"^layers\.3\.feed_forward\.w2"
HEALTHY = "(setup>)?rounding"  # by default it has no seed, and deals its documents by rank
NO_CLIP = "--training.max_norm 1000"
# A name, the test's ranks, the flags of both runs and of the test alone, the verdict and the place.
CASES = (
    ("fsdp", 2, "", FSDP, HEALTHY, ""),
    ("fsdp fault", 2, "", f"{FSDP} {FAULT}", "bug", PLACE),
    ("fsdp tp", 4, "", f"{FSDP} {TP}", "bug", r"\.w[qk]\.weight"),  # PyTorch 2.11 gives these two equal shards
    ("tp", 2, "", TP, "bug", r"norm\.weight"),  # PyTorch 2.11 does not clip gradients that are `Partial`
    ("tp no clip", 2, NO_CLIP, TP, HEALTHY, ""),
    ("tp fault", 2, "", f"{TP} {FAULT}", "bug", PLACE),
)
# NCCL refuses two ranks on one GPU, unless it takes them for two machines.
SHARE = 'NCCL_HOSTID=rank$RANK NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 LOCAL_RANK=0 exec "$@"'


def command(ranks: int, words: str) -> str:
    torchrun = [PYTHON, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", str(ranks)]
    train = [PYTHON, "-m", "torchtitan.train", "--job.config_file", CONFIG, *args.flags, *words.split()]
    return shlex.join([*torchrun, "--no-python", "sh", "-c", SHARE, "sh", *train])


flags = parser(__doc__)
flags.add_argument("checkout", type=Path)
flags.add_argument("flags", nargs="*", help="for both runs, after `--`")
args = flags.parse_intermixed_args()
os.environ["PYTHONPATH"] = f"{Path.cwd()}:{os.environ.get('PYTHONPATH', '')}".rstrip(":")
rows = [Row(name, command(1, both), command(n, f"{both} {own}"), *right) for name, n, both, own, *right in CASES]
check_all(args, rows, args.checkout)
