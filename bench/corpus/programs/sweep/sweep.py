"""python sweep.py LIBRARY ARCHITECTURE FLAGS...: a tiny model of transformers, timm or diffusers in a plain loop.

The global batch is always 8 rows. On several ranks the model is under DDP, or FSDP2 with --fsdp.
"""

import argparse
import ast
import contextlib
import importlib
import os
import re

import faults
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

ROWS, STEPS = 8, 5
RANK, WORLD = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))


def parse():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("library", choices=("transformers", "timm", "diffusers"))
    flags.add_argument("architecture")
    flags.add_argument("--accum", type=int, default=1)
    flags.add_argument("--fsdp", action="store_true")
    flags.add_argument("--eager", action="store_true", help="attention by plain products, not the fused kernel")
    flags.add_argument("--recompute", action="store_true")
    flags.add_argument("--channels-last", action="store_true")
    flags.add_argument("--dropout", action="store_true", help="keep the architecture's own dropout")
    flags.add_argument("--equal-halves", action="store_true", help="each has the statistics of the whole batch")
    flags.add_argument("--bf16", action="store_true", help="weights in bf16")
    flags.add_argument("--autocast", action="store_true", help="weights in fp32, products in bf16")
    flags.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help="a setting of the model")
    flags.add_argument("--fault", default="", help="KIND or KIND@NAME, from faults.py")
    args = flags.parse_args()
    args.set = {name: ast.literal_eval(value) for name, value in (word.split("=") for word in args.set)}
    return args


def spread(model, args):
    dist.init_process_group("gloo")
    if not args.fsdp:
        return nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    for name, module in reversed(list(model.named_modules())):
        if re.search(r"(layers?|\bh|blocks?)\.\d+$", name) and not isinstance(module, nn.ModuleList):
            fully_shard(module)
    return fully_shard(model)


def cast(tensor, args):
    if args.channels_last and tensor.dim() == 4:
        tensor = tensor.contiguous(memory_format=torch.channels_last)
    return tensor.bfloat16() if args.bf16 and tensor.is_floating_point() else tensor


def main():
    args = parse()
    fault = args.fault.partition("@")[0]
    torch.manual_seed(0)
    model, draw, loss_of = importlib.import_module(f"of_{args.library}").build(args)
    batches = [draw(ROWS) for _ in range(STEPS)]
    if args.equal_halves:
        batches = [{key: torch.cat([value[: ROWS // 2]] * 2) for key, value in batch.items()} for batch in batches]
    model.train()
    if args.bf16:
        model.to(torch.bfloat16)
    if args.channels_last:
        model.to(memory_format=torch.channels_last)
    faults.plant(model, args.fault)
    wrapped = spread(model, args) if WORLD > 1 else model
    optimizer = torch.optim.AdamW(faults.trained(model, args.fault, RANK), lr=1e-3)
    for batch in batches:
        for part in range(args.accum):
            share = (0 if fault == "same_rows" else RANK) * args.accum + part
            rows = {key: cast(value.chunk(WORLD * args.accum)[share], args) for key, value in batch.items()}
            if fault == "cleared_early":
                optimizer.zero_grad()
            is_local = part + 1 < args.accum or fault == "never_synced"
            with wrapped.no_sync() if is_local and hasattr(wrapped, "no_sync") else contextlib.nullcontext():
                with torch.autocast("cpu", torch.bfloat16, enabled=args.autocast):
                    loss = loss_of(wrapped, rows)
                (loss if fault == "not_divided" else loss / args.accum).backward()
        if fault == "local_norm":
            nn.utils.clip_grad_norm_(faults.shards(model), 0.1)
        else:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        faults.clear(model, args.fault)
        print(f"loss {loss.item():.6f}")


if __name__ == "__main__":
    main()
