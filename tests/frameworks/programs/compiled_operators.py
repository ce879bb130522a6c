"""Calls the operators that capture replaces, in a graph that may not break."""

import torch
import torch.nn.functional as F


@torch.compile(backend="eager", fullgraph=True)
def operators(x):
    x = torch.dropout(torch.relu(x) + F.relu_(x.clone()) + F.leaky_relu_(x.clone()), 0.1, False)
    chosen = torch.topk(x, 2).values.sum() + x.topk(2).values.sum() + torch.max(x) + torch.argmax(x)
    return chosen + torch.randint(1, x.shape).sum()


torch.manual_seed(0)
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for _ in range(4):
    optimizer.zero_grad()
    operators(model(torch.ones(2, 8))).backward()
    optimizer.step()
