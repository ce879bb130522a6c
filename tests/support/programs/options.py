"""The flags that all programs share, and the start-up that follows from them."""

import argparse

import faults
import groups
import torch

WEIGHT_TYPES = {
    "fp64": torch.float64,
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "autocast": torch.float32,
    "fp16": torch.float32,
}
AUTOCAST_TYPES = {"autocast": torch.bfloat16, "fp16": torch.float16}


def parser(description):
    flags = argparse.ArgumentParser(description=description, allow_abbrev=False)
    flags.add_argument("--fault", metavar="KIND[:VARIANT]", help="plant one fault")
    flags.add_argument("--seed", type=int, default=0)
    flags.add_argument("--steps", type=int, default=5)
    flags.add_argument("--precision", choices=WEIGHT_TYPES, default="fp32", help="fp16 is autocast with a GradScaler")
    flags.add_argument("--matmul-precision", choices=["highest", "high", "medium"], default="highest")
    flags.add_argument("--results", metavar="FILE", help="write each step's loss and gradient norm there, as JSON")
    flags.add_argument("--log-local-loss", action="store_true", help="print the last rank's share of the loss")

    model = flags.add_argument_group("model")
    model.add_argument("--depth", type=int, default=2)
    model.add_argument("--width", type=int, default=64)
    model.add_argument("--heads", type=int, default=8)
    model.add_argument("--vocab", type=int, default=96)
    model.add_argument("--norm-eps", type=float, default=1e-5)
    model.add_argument("--freeze", metavar="TEXT", help="freeze the parameters whose names contain this")

    layout = flags.add_argument_group("layout")
    for name in ("--tp", "--cp", "--dp", "--pp", "--micro-batches"):
        layout.add_argument(name, type=int, default=1)
    layout.add_argument("--sp", action="store_true", help="split the sequence between the tensor-parallel layers")
    layout.add_argument("--zero", choices=["flat", "torch"], help="shard the optimizer, by hand or with PyTorch's")
    layout.add_argument("--master-weights", action="store_true", help="keep the flat shards in at least fp32")

    data = flags.add_argument_group("data")
    data.add_argument("--batch", type=int, default=8, help="rows in a step, over all ranks")
    data.add_argument("--seq", type=int, default=16)
    data.add_argument(
        "--rows", choices=["contiguous", "strided", "shuffled", "own-part", "stale"], default="contiguous"
    )

    loop = flags.add_argument_group("training")
    loop.add_argument("--optimizer", default="adamw", help="adamw, sgd or lamb; A+B gives matrices to A, the rest to B")
    loop.add_argument("--kernel", choices=["foreach", "fused"], help="the form of AdamW or SGD")
    loop.add_argument("--lr", type=float, default=5e-3)
    loop.add_argument("--beta2", type=float, default=0.95)
    loop.add_argument("--weight-decay", type=float, default=0.1)
    loop.add_argument("--decay-all", action="store_true", help="decay norms and biases too")
    loop.add_argument("--warmup", type=int, default=0, help="steps over which the learning rate rises from zero")
    loop.add_argument("--schedule-per-process", action="store_true", help="advance the schedule once for each rank")
    loop.add_argument("--clip", type=float, default=0.25, help="0 turns clipping off")
    loop.add_argument("--coarse-norm", action="store_true", help="add up the norm in the gradients' own type")
    loop.add_argument("--scale-loss", action="store_true", help="use a GradScaler whatever the precision")
    loop.add_argument("--overflow-step", type=int, help="one gradient on the last tp rank overflows in this step")
    loop.add_argument("--first", choices=["eval", "warm-up"], help="a pass that comes before the first step")
    loop.add_argument("--infer", action="store_true", help="only run forward")
    return flags


def start(flags):
    args = flags.parse_args()
    args.dtype = WEIGHT_TYPES[args.precision]
    args.init_std = 0.5 / args.width**0.5
    faults.plant(args.fault)
    groups.join(args)
    torch.set_float32_matmul_precision(args.matmul_precision)
    torch.manual_seed(args.seed + (groups.dp.rank if faults.planted("replica_init_differs") else 0))
    return args


def autocast(args):
    return torch.autocast("cpu", AUTOCAST_TYPES.get(args.precision), enabled=args.precision in AUTOCAST_TYPES)


def widen(x):
    """At least fp32, for sums that 16 bits would spoil."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
