"""A plain `record`: the trace against values that the program works out for itself."""

import pytest
import torch
from torch.testing import assert_close

from tests.e2e.capture.conftest import Record

DIGEST = """
import hashlib
parts = [p.detach().to_local() if hasattr(p, "placements") else p.detach() for p in model.parameters()]
digest = hashlib.sha256(repr([p.tolist() for p in parts] + [torch.rand(1).item()]).encode()).hexdigest()
if RANK == 0:
    print("digest", digest)
"""
UNDISTURBED = {
    "dropout": (1, "model = network(0.2); train(model)"),
    "bf16": (1, "model = network().bfloat16(); train(model)"),
    "autocast": (1, "model = network(); train(model, forward=torch.autocast('cpu')(model))"),
    "in place": (1, "model = nn.Sequential(*network()[:3], nn.Linear(16, 33), nn.ReLU(True)); train(model)"),
    "attention": (
        1,
        "model = network(); model[1] = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True); train(model)",
    ),
    "checkpoint": (
        1,
        "from torch.utils.checkpoint import checkpoint; model = network(0.2)\n"
        "train(model, forward=lambda x: checkpoint(model[1:], model[0](x), use_reentrant=False))",
    ),
    "ddp": (2, "model = nn.parallel.DistributedDataParallel(network(0.2)); train(model)"),
    "fsdp": (
        2,
        "from torch.distributed.fsdp import fully_shard; model = network(); average = list\n"
        "fully_shard(model[1]); fully_shard(model); train(model)",
    ),
}


@pytest.mark.parametrize("name", UNDISTURBED)
def test_the_program_computes_the_same_bits(bench, name):
    ranks, source = UNDISTURBED[name]
    record = bench.record(source + DIGEST, ranks=ranks)
    assert len(record.find(event="step")) == 3
    assert "digest" in record.output
    assert bench.plain(source + DIGEST, ranks) in record.output


def test_values_and_gradients_are_the_programs(bench):
    record = bench.record("""
        model = network()
        block, (x, y) = copy.deepcopy(model[1]), next(batches())
        train(model, torch.optim.SGD(model.parameters(), 0.5), steps=1)

        torch.manual_seed(0)
        first = network()
        h = F.embedding(x, first[0].weight)
        own = h.detach().requires_grad_()
        up = F.linear(own, block.up.weight, block.up.bias)
        gate = F.linear(F.layer_norm(h, [16]), block.gate.weight, block.gate.bias)
        out = h + F.linear(F.silu(gate) * up, block.down.weight, block.down.bias)
        with torch.no_grad():
            after = model[1].up.weight.clone()
        sys.modules["shardcheck.pytorch.patches"].compiled_depth = 1  # the rest is the oracle's, not the program's
        loss = loss_of(first[2:](out), y)
        share, output, weight = torch.autograd.grad(loss, [own, up, block.up.weight], create_graph=True)
        values = dict(x=x, y=y, up=up, loss=loss, share=share, output=output, weight=weight, after=after)
        torch.save({name: value.detach() for name, value in values.items()}, "oracle.pt")
    """)
    oracle = torch.load(bench.folder / "oracle.pt")
    assert_close(record.tensor(phase="input", slot="0"), oracle["x"])
    assert_close(record.tensor(phase="input", slot="local:y"), oracle["y"])
    assert_close(record.tensor(phase="label", slot="cross_entropy", classes=33), oracle["y"].flatten())
    assert_close(record.tensor(phase="loss"), oracle["loss"])
    assert_close(record.tensor(phase="forward", module="1.up", role="out"), oracle["up"])
    assert_close(record.tensor(phase="backward", module="1.up", role="out"), oracle["output"])
    assert_close(record.tensor(phase="backward", module="1.up", role="in"), oracle["share"])
    assert_close(record.tensor(phase="grad", parameter="1.up.weight"), oracle["weight"])
    assert_close(record.tensor(phase="weight", parameter="1.up.weight", step=2), oracle["after"])
    (grad,) = record.find(phase="grad", parameter="1.up.weight")
    assert grad["backward_norm"] == pytest.approx(oracle["weight"].norm().item(), rel=1e-5)


def test_an_edit_in_place_loses_neither_value_nor_gradient(bench):
    record = bench.record("train(nn.Sequential(nn.Embedding(33, 16), nn.Linear(16, 33), nn.ReLU(True)), steps=1)")
    value = record.tensor(phase="forward", module="1", role="out")
    after = record.tensor(phase="backward", module="2", role="out")
    assert (value < 0).any()
    assert_close(record.tensor(phase="backward", module="1", role="out"), after * (value > 0))


def test_names_come_from_the_top_without_wrappers(bench):
    record = bench.record("""
        from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
        model = nn.Module()
        model.layers, model.unused = network(), nn.Linear(3, 3)
        model.layers[1] = checkpoint_wrapper(model.layers[1])
        gain = torch.ones(33, requires_grad=True)

        def forward(x):
            for layer in model.layers:
                x = layer(x)
            return x * gain

        train(model, torch.optim.SGD([*model.layers.parameters(), gain], 0.1), forward, steps=1)
    """)
    names = set(record.names["parameter"].values())
    assert {"layers.0.weight", "layers.1.up.bias", "gain"} <= names
    assert not any("unused" in name for name in names)
    assert len(record.find(phase="grad")) == len(names)
    assert [line["slot"] for line in record.find(phase="input")] == ["0", "local:y"]


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("preserved", [True, False])
def test_recomputation_is_recorded_only_where_it_differs(bench, reentrant, preserved):
    record = bench.record(f"""
        from torch.utils.checkpoint import checkpoint
        model = network(0.5)
        model.forward = lambda x: checkpoint(
            nn.Sequential.forward, model[1:], model[0](x), use_reentrant={reentrant}, preserve_rng_state={preserved})
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for loss in [loss_of(model(x), y) for x, y in batches(2)]:
            loss.backward()
        optimizer.step()
    """)
    again = record.find(phase="recompute")
    assert [record.names["module"][line["module"]] for line in again[:1]] == ([] if preserved else ["1.drop"])
    assert [line["pass"] for line in record.find(phase="backward", module="2.up", role="out")] == [0, 1]


def test_random_numbers_are_laid_at_the_module_that_drew_them(bench):
    record = bench.record("""
        class Noise(nn.Module):
            def forward(self, x):
                with torch.random.fork_rng(devices=[]):
                    return x + torch.randn_like(x)

        class Reseeds(nn.Sequential):
            def forward(self, x):
                torch.manual_seed(5)
                nn.functional.dropout(x.to("meta"), 0.1)  # as when a compiler traces its patterns
                return super().forward(x)

        model = network()
        model[2].drop.p = 0.1
        model[1] = Reseeds(model[1], Noise())
        train(model, forward=lambda x: model(x + torch.randint(1, x.shape)), steps=1)
    """)
    assert [record.names["module"][line["module"]] for line in record.find(event="random")] == ["1.1", "2.drop"]


def test_settings_hold_no_arbitrary_text(bench):
    record = bench.record("""
        model = nn.Sequential(*network(), nn.GELU("tanh"), nn.Dropout(0))
        model.token, model.activation, model.heads, model.scale = "secret", "secret", 4, 0.25
        train(model, torch.optim.AdamW([{"params": model.parameters(), "name": "secret"}], betas=(0.8, 0.9)), steps=1)
    """)
    settings = {line["name"]: line.get("settings") for line in record.find(event="module")}
    assert (settings[""], settings["4"], settings["5"]) == ({"scale": 0.25}, {"approximate": "tanh"}, {"p": 0})
    assert record.find(event="optimizer")[0]["settings"]["betas"] == [0.8, 0.9]
    assert "secret" not in str(record.lines)


def test_tap_records_a_tensor_and_its_gradient(bench):
    source = """
        from shardcheck.capture import tap
        model = network()
        model[1].register_forward_hook(lambda module, args, out: tap("doubled", 2 * out))
        train(model, steps=1)
    """
    bench.plain(source)
    record = bench.record(source)
    for phase in ("forward", "backward"):
        tapped = record.tensor(phase=phase, module="1.doubled")
        assert_close(tapped, record.tensor(phase=phase, module="1", role="out"))


def test_inference_is_recorded_in_less_and_less_detail(bench):
    record = bench.record("""
        model = network()
        with torch.inference_mode():
            for x, _ in batches(300):
                model(x)
    """)
    # Eight passes, and in a language model 512 more tokens, of which a pass has 48.
    assert len(record.find(phase="forward", module="1.up", role="out")) == 8 + 11
    assert len(record.find(phase="forward", module="", role="out")) == 256
    assert record.lines[-1]["event"] == "close"


def test_activations_from_another_stage_are_no_batch(bench):
    record = bench.record(
        """
        model, hidden = network(), torch.empty(4, 6, 16)
        with torch.no_grad():
            if RANK == 0:
                dist.send(model[:2](next(batches())[0]), 1)
            else:
                dist.recv(hidden, 0)
                model[2:](hidden)
        """,
        ranks=2,
    )
    assert record.find(phase="input")
    assert not Record(record.folder, 1).find(phase="input")


@pytest.mark.parametrize("ending", ["raise ValueError('no')", "sys.exit(3)", "os._exit(3)"])
def test_a_failed_program_leaves_no_whole_record(bench, ending):
    trace, done = bench.launch(f"train(network(), steps=2)\n{ending}")
    assert done.returncode != 0
    assert not Record(trace).find(event="close")
    assert "the program" in (trace / "rank0.failed").read_text()


def test_a_release_without_a_required_function_fails_the_recording_and_names_it(bench):
    _, done = bench.launch("del sys.exit\ntrain(network())")
    assert done.returncode == 2
    assert "`sys.exit` does not exist in this release" in done.stderr


def test_forked_ranks_close_their_records_and_workers_write_none(bench):
    record = bench.record("""
        model = network()
        model(next(batches())[0])

        def rank(index):
            dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=index, world_size=2)
            embed = nn.Embedding(4, 4).requires_grad_(False)
            list(torch.utils.data.DataLoader([0], collate_fn=lambda i: embed(torch.tensor(i)), num_workers=1))
            train(model, steps=2)

        torch.multiprocessing.start_processes(rank, nprocs=2, start_method="fork")
    """)
    for rank in range(2):
        close = Record(record.folder, rank).lines[-1]
        assert (close["event"], close["world"], close["steps"]) == ("close", 2, 2)


def test_torchscript_still_compiles_the_functions_that_are_wrapped(bench):
    source = """
        @torch.jit.script
        def scripted(x, y):
            return F.cross_entropy(F.dropout(torch.topk(F.relu(x), 33)[0], 0.1), y) + torch.max(x)

        scripted(torch.randn(4, 33), torch.arange(4))
        train(network())
    """
    reference = bench.record(source, "--steer")
    assert len(bench.record(source, "--steer", "--twin", "1", "--ref", reference.folder).find(event="step")) == 3
