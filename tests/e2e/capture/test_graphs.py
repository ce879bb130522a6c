"""CUDA graphs, on the stand-in in tests/support/programs/cuda_graphs.py."""

import pytest

from .conftest import ROOT

START = f"""
sys.path.append({str(ROOT / "tests/support/programs")!r})
import cuda_graphs

model = network()
data = list(batches(6))
x, y = (part.clone() for part in data[0])
"""
WHOLE_STEP = """
optimizer = torch.optim.AdamW(model.parameters(), 1e-2, capturable={graphed})
saved = copy.deepcopy(model.state_dict())

def step():
    optimizer.zero_grad()
    with torch.autocast("cpu", enabled={narrow}, cache_enabled=False):
        loss = loss_of(model(x), y)
    loss.backward()
    if {fault!r} == "doubled" and torch.cuda.is_current_stream_capturing():
        model[1].up.weight.grad *= 2
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    return loss

def load(number):
    x.copy_(data[number][0]), y.copy_(data[number][1])

warm_up = {warm_up} * {graphed}
with torch.cuda.stream(torch.cuda.Stream() if {graphed} else torch.cuda.default_stream()):
    for number in range(warm_up):
        load(number), step()
if {undone} and {graphed}:
    warm_up = 0
    model.load_state_dict(saved)
    torch._foreach_zero_([value for state in optimizer.state.values() for value in state.values()])
if {graphed}:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss = step()
        if {fault!r} == "two-steps":
            step()
for number in range(warm_up, 6):
    if {fault!r} != "stale":
        load(number)
    optimizer.param_groups[0]["lr"] = 1e-2 / (1 + {decay} * number)
    loss = (graph.replay() or loss) if {graphed} else step()
    print(loss.item())
"""


def whole_step(graphed=True, **changes):
    plain = {"warm_up": 3, "undone": False, "narrow": False, "fault": None, "decay": 0}
    return START + WHOLE_STEP.format(graphed=graphed, **plain | changes)


EAGER = whole_step(graphed=False)


def told(verdict):
    return verdict["verdict"], any("replays a CUDA graph in" in note for note in verdict["notes"])


@pytest.mark.parametrize(
    ("changes", "as_test"), [({}, True), ({"undone": True}, True), ({"warm_up": 1, "narrow": True}, False)], ids=str
)
def test_a_healthy_graph_is_rounding(bench, changes, as_test):
    verdict = bench.check(whole_step(not as_test, **changes), whole_step(as_test, **changes), ranks=1)
    assert told(verdict) == ("rounding", True), verdict["summary"]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"fault": "stale", "warm_up": 1}, ("setup", 2, "input")),
        ({"fault": "doubled"}, ("bug", 4, "grad")),
        ({"decay": 1, "warm_up": 1}, ("bug", 2, "update")),  # the graph keeps the rate that it was captured with
    ],
    ids=["stale", "doubled", "frozen-rate"],
)
def test_a_fault_in_the_replays_is_found(bench, changes, expected):
    verdict = bench.check(whole_step(graphed=False, decay=changes.get("decay", 0)), whole_step(**changes), ranks=1)
    first = verdict["findings"][0]
    assert (verdict["verdict"], first["step"], first["phase"]) == expected, verdict["summary"]


@pytest.mark.parametrize(
    ("fault", "flags", "words"),
    [("stale", ("--steps", "3"), "eager warm-up"), ("two-steps", ("--steps", "4"), "could not be recorded")],
)
def test_a_warm_up_alone_is_not_rounding(bench, fault, flags, words):
    verdict = bench.check(EAGER, "sys.modules['torchtitan'] = sys\n" + whole_step(fault=fault), *flags, ranks=1)
    assert (verdict["verdict"], words in verdict["summary"]) == ("inconclusive", True), verdict["summary"]
    assert "--training.disable_cuda_graphs" in verdict["next"]


def test_replays_count_as_steps_before_a_later_one(bench):
    assert told(bench.check(EAGER, whole_step(warm_up=1), "--from-step", "4", ranks=1)) == ("rounding", True)


def test_watching_changes_nothing(bench):
    record = bench.record(whole_step(warm_up=1))
    assert record.output == bench.plain(whole_step(warm_up=1))
    assert [loss.item() for loss in record.tensors(phase="loss")[1:]] == [*map(float, record.output.split()[:2])]


PARTS = {
    "eager": "run = lambda: (loss_of(model(x), y) * {factor} / 2).backward()",
    "callables": """
torch.cuda.make_graphed_callables(model, (x.clone(),))
for weight in model.parameters():
    weight.grad = torch.zeros_like(weight)  # else it would be the graph's own buffer, which cannot accumulate
run = lambda: (loss_of(model(x), y) * {factor} / 2).backward()
""",
    "second-call": """
graphs = []

def run():  # as torchtitan does
    if len(graphs) == 1:
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[1]):
            (loss_of(model(x), y) * {factor} / 2).backward()
    if graphs:
        return graphs[1].replay()
    graphs.append((loss_of(model(x), y) / 2).backward())
""",
}
ACCUMULATING = """
x, y = x.chunk(2)[0].clone(), y.chunk(2)[0].clone()
{part}
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
for tokens, labels in data:
    for part in zip(tokens.chunk(2), labels.chunk(2)):
        x.copy_(part[0]), y.copy_(part[1])
        run()
    average(p.grad for p in model.parameters())
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
"""


@pytest.mark.parametrize(
    ("form", "factor", "answer"),
    [("callables", 1, "rounding"), ("second-call", 1, "rounding"), ("second-call", 1.01, "bug")],
)
def test_a_graph_of_forward_and_backward_on_two_ranks(bench, form, factor, answer):
    ref, test = (START + ACCUMULATING.format(part=PARTS[f].format(factor=k)) for f, k in (("eager", 1), (form, factor)))
    verdict = bench.check(ref, test)
    assert told(verdict) == (answer, True), verdict["summary"]
