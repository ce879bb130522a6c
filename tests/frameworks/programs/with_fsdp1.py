"""FullyShardedDataParallel. The fault clips by the norm of this rank's shard."""

import job
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

args = job.parse(original_parameters=False)
dist.init_process_group("gloo", store=None if job.WORLD > 1 else dist.HashStore(), rank=job.RANK, world_size=job.WORLD)
model = FullyShardedDataParallel(
    job.Model().to(torch.promote_types(args.dtype, torch.float32)),
    auto_wrap_policy=ModuleWrapPolicy([job.Block]),
    mixed_precision=MixedPrecision(args.dtype, torch.float32) if args.precision == "bf16" else None,
    use_orig_params=args.original_parameters,
    device_id=torch.device("cpu"),
)
optimizer = job.optimizer(args, model.parameters())
for tokens, labels in job.batches():
    job.loss(model(tokens), labels).backward()
    if args.fault:
        torch.nn.utils.clip_grad_norm_(model.parameters(), job.CLIP)
    else:
        model.clip_grad_norm_(job.CLIP)
    optimizer.step()
    optimizer.zero_grad()
job.finish(model)
