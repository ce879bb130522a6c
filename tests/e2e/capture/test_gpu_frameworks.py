"""Frameworks that need a GPU. Each stand-in follows the source of Transformer Engine 2.21 or Megatron-LM d98e8a64,
so these tests show that we read that source as we meant to, and not that the real thing works."""

import pytest

ENGINE = """
    import enum, types
    sys.modules["transformer_engine.pytorch"] = types.ModuleType("transformer_engine.pytorch")

    def rounded(x, bits):
        mantissa, exponent = torch.frexp(x.detach())
        return x + (torch.ldexp((mantissa * 2 ** (bits + 1)).round() / 2 ** (bits + 1), exponent) - x).detach()

    class TransformerEngineBaseModule(nn.Linear):
        def forward(self, x):
            if recipe := "RECIPE":
                formats = dict(fp8_format=enum.Enum("Format", "E4M3").E4M3)
                self.fp8, self.fp8_meta = True, dict(recipe=type(recipe, (), formats)())
            bits = 3 if recipe else 10
            halves = zip(x.chunk(PARTS, -1), self.weight.chunk(PARTS, -1))
            return sum(F.linear(rounded(a, bits), rounded(b, bits)) for a, b in halves) + self.bias

    model = network()
    for block in model[1:3]:
        block.up.__class__ = block.down.__class__ = TransformerEngineBaseModule
    model[2].up.weight.register_hook(lambda gradient: gradient * FACTOR)
    train(model)
"""


def engine(recipe="", parts=1, factor=1):
    return ENGINE.replace("RECIPE", recipe).replace("PARTS", str(parts)).replace("FACTOR", str(factor))


@pytest.mark.parametrize(
    ("recipe", "factor", "answer", "said"),
    [
        ("", 1, "rounding", "tf32"),
        ("Float8CurrentScaling", 2, "bug", "2.up.weight"),
        ("DelayedScaling", 2, "inconclusive", "delayed fp8 scaling"),
    ],
)
def test_transformer_engines_products_have_their_own_precision(bench, recipe, factor, answer, said):
    verdict = bench.check(engine(recipe), engine(recipe, 2, factor), ranks=1)
    assert verdict["verdict"] == answer and said in str(verdict).lower(), verdict
    assert any("Transformer Engine" in note and "never tested" in note for note in verdict["notes"])


def test_its_fp8_against_another_type_is_a_set_up_difference(bench):
    verdict = bench.check(engine(), engine("MXFP8BlockScaling"), "--no-pin", ranks=1)
    assert verdict["verdict"] == "setup" and "fp8" in verdict["findings"][0]["what"], verdict


MUON = """
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    class TensorParallelMuon(torch.optim.Optimizer):
        def __init__(self, weights):
            super().__init__(weights, dict(lr=0.01))
            self.tp_mode = "{}"
        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                own, gradient = (getattr(x, "_local_tensor", x) for x in (weight, weight.grad))
                own -= 0.01 * gradient / (gradient.norm() if weight.dim() > 1 else 1)

    model = network()
    if WORLD > 1:
        mesh = dist.device_mesh.init_device_mesh("cpu", (WORLD,))
        parallelize_module(model[1].up, mesh, ColwiseParallel(output_layouts=Replicate()))
    model[2].up.weight.register_hook(lambda gradient: gradient * {})
    RANK, WORLD = 0, 1
    train(model, TensorParallelMuon(model.parameters()))
"""


@pytest.mark.parametrize(
    ("mode", "factor", "answer", "said"),
    [
        ("blockwise", 1, "setup", "--muon-tp-mode"),
        ("duplicated", 1, "bug", "optimizer_sees_shard"),
        ("blockwise", 2, "bug", "2.up"),
    ],
)
def test_blockwise_muon_excuses_only_its_update(bench, mode, factor, answer, said):
    verdict = bench.check(MUON.format(mode, 1), MUON.format(mode, factor))
    assert verdict["verdict"] == answer and said in str(verdict["findings"][0]), verdict


GROUPED = """
    import types
    sys.modules["megatron.core"] = sys.modules["megatron.core.pipeline_parallel"] = types.ModuleType("megatron.core")

    class MoELayer(nn.Module):
        __module__ = "megatron.core.transformer.moe.moe_layer"
        def __init__(self):
            super().__init__()
            self.local_expert_indices, self.config = [2, 3], types.SimpleNamespace(moe_router_fusion=True)
            grouped = nn.ParameterDict(dict(weight0=torch.eye(16), weight1=torch.eye(16)))
            self.experts = nn.ModuleDict(dict(linear_fc1=grouped))
        def forward(self, x):
            return sum(x @ weight for weight in self.parameters())

    train(network().insert(1, MoELayer()), steps=1)
"""


def test_grouped_experts_get_their_numbers_and_a_fused_router_its_doubt(bench):
    record = bench.record(GROUPED)
    names = [name for name in record.names["parameter"].values() if "experts" in name]
    assert names == ["1.experts.linear_fc1.weight2", "1.experts.linear_fc1.weight3"]
    assert record.find(event="unsure", cause="moe_router_fusion")
