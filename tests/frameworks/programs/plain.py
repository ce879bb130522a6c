"""The reference: one process and no framework."""

import job
import torch

args = job.parse(autocast=False, masters=False, one_group=False, clip=job.CLIP)
model = job.Model().to(torch.float32 if args.autocast else args.dtype)
weights = list(model.parameters())
stepped = [weight.detach().float().requires_grad_() for weight in weights] if args.masters else weights
optimizer = job.optimizer(args, stepped if args.one_group else job.groups(stepped))
for tokens, labels in job.batches():
    with torch.autocast("cpu", args.dtype, enabled=args.autocast):
        loss = job.loss(model(tokens), labels)
    loss.backward()
    for weight, master in zip(weights, stepped, strict=True):
        master.grad = weight.grad.to(master.dtype)
    torch.nn.utils.clip_grad_norm_(stepped, args.clip)
    optimizer.step()
    for weight, master in zip(weights, stepped, strict=True):
        weight.data.copy_(master)
        weight.grad = None
job.finish(model)
