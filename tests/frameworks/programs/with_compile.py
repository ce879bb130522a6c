"""torch.compile in its usual places, with gradients averaged by hand. The fault leaves the head's unreduced."""

import job
import torch
import torch.distributed as dist

args = job.parse(where="model", backend="aot_eager")
if job.WORLD > 1:
    dist.init_process_group("gloo")
bare = model = job.Model().to(args.dtype)
optimizer = job.optimizer(args, job.groups(model.parameters()))
graphs = []


def backend(graph, inputs):
    graphs.append(graph)
    return torch._dynamo.lookup_backend(args.backend)(graph, inputs)


def forward(tokens, labels):
    return job.loss(model(tokens), labels)


def update():
    for weight in bare.parameters() if job.WORLD > 1 else ():
        if not (args.fault and weight is bare.head.weight):
            dist.all_reduce(weight.grad.div_(job.WORLD))
    torch.nn.utils.clip_grad_norm_(bare.parameters(), job.CLIP)
    optimizer.step()
    optimizer.zero_grad()


def step(tokens, labels):
    forward(tokens, labels).backward()
    update()


if args.where == "model":
    model = torch.compile(model, backend=backend, fullgraph=True)
elif args.where == "blocks":
    for block in model.blocks:
        block.compile(backend=backend, fullgraph=True)
elif args.where == "forward":
    forward = torch.compile(forward, backend=backend, fullgraph=True)
else:
    step = torch.compile(step, backend=backend)
for batch in job.batches():
    step(*batch)
    print(f"graphs compiled: {len(graphs)}", flush=True)
job.finish(bare)
