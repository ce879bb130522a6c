# ruff: noqa: F821
"""A job with extra state that training never reads. It follows the prelude of tests/e2e/capture/conftest.py."""


class Average(nn.Module):
    def __init__(self, model, decay, kept_on):
        super().__init__()
        self.decay, self.kept_on = decay, kept_on
        layers = [model[1 + RANK]] if kept_on == "stages" else model[1:3]
        self.sources = [weight for layer in layers for weight in layer.parameters()]
        self.layers = copy.deepcopy(nn.ModuleList(layers)).requires_grad_(False)
        for weight in self.layers.parameters():
            weight.data = self.own(weight.data).clone()

    def own(self, weight):
        return weight.chunk(WORLD)[RANK] if self.kept_on == "shards" else weight

    def update(self):
        if self.kept_on != "rank 0" or RANK == 0:
            for mean, weight in zip(self.layers.parameters(), self.sources, strict=True):
                mean.data.lerp_(self.own(weight.data).to(mean.dtype), 1 - self.decay)


class Teacher(nn.Linear):
    pass


class SlowWeights(torch.optim.AdamW):
    """It keeps an average of the weights, which no update reads."""

    def follow(self):
        for weight, state in self.state.items():
            state.setdefault("slow", weight.detach().clone()).lerp_(weight.detach() + 1, 0.5)


class LossMeter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))


def run(pieces, seed, faults=None, leftover=False, wrap=False, average_on="all", micro_batches=1):
    faults = faults or {}
    torch.manual_seed(seed)
    model = network()
    block, size = model[1 + seed % 2], 12 + 5 * seed
    state = {}
    if "average" in pieces:
        state["average"] = Average(model, [0.5, 0.9, 0.99][seed % 3], average_on)
    if "teacher" in pieces:
        state["teacher"] = Teacher(size, 7).requires_grad_(False)
    if "statistics" in pieces:
        block.statistics = nn.BatchNorm1d(16, affine=False)
    starts = {
        "counter": torch.zeros((), dtype=torch.int64),
        "queue": torch.randn(size, 16),
        "table": torch.rand(size),
        "mask": torch.ones(size),
        "phases": torch.randn(size, dtype=torch.complex64),
        "cache": torch.arange(8.0 // WORLD // micro_batches),
    }
    for name in starts.keys() & pieces:
        block.register_buffer(name, starts[name], persistent=name != "cache")
    meter = LossMeter() if "meter" in pieces else None
    if leftover:
        state["leftover"] = copy.deepcopy(model)

    def times(piece):
        return range({"idle": 0, "twice": 2}.get(faults.get(piece), 1) if piece in pieces else 0)

    def watch(_module, _arguments, output):
        rows = output.detach().flatten(0, 1)
        for _ in times("statistics"):
            block.statistics(rows)
        for _ in times("counter"):
            block.counter += len(rows)
        for _ in times("queue"):
            block.queue = torch.cat([block.queue[2:], rows[:2]])

    def tensor_of(piece):
        if piece in state:
            return next(weight for weight in state[piece].parameters() if weight.dim() == 2)
        return block.statistics.running_mean if piece == "statistics" else getattr(block, piece)

    for piece, fault in faults.items():
        tensor = None if fault in ("idle", "twice") else tensor_of(piece)
        if fault == "value":
            tensor.data.view(-1)[-1] += 1
        elif fault == "order":
            tensor.data = tensor.data.flip(0)
        elif fault == "cast":
            tensor.data = tensor.data.bfloat16()

    block.register_forward_hook(watch)
    forward = nn.parallel.DistributedDataParallel(model, broadcast_buffers=False) if wrap else model
    optimizer = SlowWeights(model.parameters(), 1e-2)
    for x, y in batches(3 + seed % 2):
        for inputs, labels in zip(x.chunk(micro_batches), y.chunk(micro_batches), strict=True):
            loss = loss_of(forward(inputs), labels)
            (loss / micro_batches).backward()
        average(p.grad for p in model.parameters())
        optimizer.step()
        optimizer.zero_grad()
        for _ in times("average"):
            state["average"].update()
        for _ in times("slow"):
            optimizer.follow()
        for _ in times("mask"):
            block.mask[block.mask.argmax()] = 0
        if meter:
            meter.total += loss.detach()
