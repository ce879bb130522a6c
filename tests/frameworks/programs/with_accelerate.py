"""Accelerate, with two micro-batches. The fault calls the model without its wrapper, so nothing is averaged."""

import job
import torch
from accelerate import Accelerator

args = job.parse()
mixed = "bf16" if args.precision == "bf16" else "no"
accelerator = Accelerator(cpu=True, mixed_precision=mixed, gradient_accumulation_steps=2)
bare = job.Model().to(torch.promote_types(args.dtype, torch.float32))
loader = torch.utils.data.DataLoader(job.text().flatten(0, 1), batch_size=job.ROWS // 2 // job.WORLD)
model, optimizer, loader = accelerator.prepare(bare, job.optimizer(args, job.groups(bare.parameters())), loader)
for rows in loader:
    with accelerator.accumulate(model):
        logits = (bare if args.fault else model)(rows[:, :-1])
        accelerator.backward(job.loss(logits, rows[:, 1:]))
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), job.CLIP)
        optimizer.step()
        optimizer.zero_grad()
job.finish(model)
