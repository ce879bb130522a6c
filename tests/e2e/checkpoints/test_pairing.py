"""Checkpoints whose names and layouts differ."""

import pytest
import torch
from safetensors.torch import save_file

from tests.e2e.commands.tool import report

from .test_formats import values


def original(dtype=torch.float32):
    state = {"embed.weight": values(50, 32)}
    for layer in range(3):
        for number, part in enumerate(("q", "k", "v", "out")):
            state[f"layers.{layer}.{part}.weight"] = values(32, 32, seed=10 * layer + number + 1)
            state[f"layers.{layer}.{part}.bias"] = torch.zeros(32)
        state[f"layers.{layer}.norm.weight"] = 1 + values(32, seed=100 + layer) / 10
        state[f"layers.{layer}.up.weight"] = values(64, 32, seed=200 + layer)
    return {name: tensor.to(dtype) for name, tensor in (state | {"head.weight": state["embed.weight"]}).items()}


def rotary(weight):
    return weight.view(4, 2, 4, 32).transpose(1, 2).reshape(32, 32)


def converted(dtype=torch.float32):
    source, state = original(dtype), {}
    for layer in range(3):
        own = {name.split(".", 2)[-1]: t for name, t in source.items() if name.startswith(f"layers.{layer}.")}
        state[f"h.{layer}.qkv.w"] = torch.cat([rotary(own["q.weight"]), own["k.weight"], own["v.weight"]])
        state[f"h.{layer}.qkv.b"], state[f"h.{layer}.proj.b"] = torch.zeros(96, dtype=dtype), own["out.bias"]
        state[f"h.{layer}.proj.w"], state[f"h.{layer}.ln.g"] = own["out.weight"].T, own["norm.weight"]
        state[f"h.{layer}.gate.w"], state[f"h.{layer}.value.w"] = own["up.weight"].chunk(2)
    return state | {"wte": source["embed.weight"]}


def compare(ref, test):
    for name, state in (("ref", ref), ("test", test)):
        save_file({key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in state.items()}, name)
    return report("compare", "ref", "test")


def first(verdict):
    return verdict["verdict"], verdict["findings"][0]["kind"], verdict["findings"][0]["tensor"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_conversion_is_told(dtype):
    found = compare(original(), converted(dtype))
    facts = {fact["label"]: fact["text"] for fact in found["facts"]}
    assert (found["verdict"], found["coverage"]["parameters"]) == ("rounding", 1)
    assert "`layers.0.q.weight` + `layers.0.k.weight` + `layers.0.v.weight` to `h.0.qkv.w`" in facts["fused"]
    assert "`h.0.qkv.w`" in facts["permuted"] and "`h.0.proj.w`" in facts["transposed"]
    assert "`h.0.gate.w`" in facts["split"] and "`h.0.ln.g`" in facts["renamed"] and "head.weight" in facts["tied"]
    assert ("cast" in facts) == (dtype != torch.float32)
    assert compare(converted(dtype), original())["verdict"] == "rounding"


def test_any_value_that_a_conversion_spoils_is_noticed():
    draw = torch.Generator().manual_seed(0)
    for name, tensor in converted().items():
        spoilt = tensor.clone(memory_format=torch.contiguous_format)
        spoilt.view(-1)[torch.randint(spoilt.numel(), (), generator=draw)] += 0.5
        assert compare(original(), converted() | {name: spoilt})["verdict"] != "rounding", name


def test_faults_under_other_names():
    good = converted()
    found = compare(original(), good | {"wte": 2 * good["wte"]})
    assert first(found)[0] == "bug" and found["findings"][0]["factor"] == pytest.approx(2)
    found = compare(original(), good | {"h.1.ln.g": torch.ones(32)})
    assert first(found) == ("bug", "unexplained", "layers.1.norm.weight")
    swapped = {"h.0.proj.w": good["h.1.proj.w"], "h.1.proj.w": good["h.0.proj.w"]}
    assert first(compare(original(), good | swapped))[:2] == ("setup", "tensor_misplaced")
    assert first(compare(original(), good | {"new": values(8, 8, seed=9)})) == ("inconclusive", "tensor_extra", "new")
    del good["h.2.gate.w"]
    found = compare(original(), good)
    assert first(found) == ("inconclusive", "tensor_missing", "layers.2.up.weight") and "50%" in found["summary"]


@pytest.mark.parametrize(
    ("name", "change", "verdict", "kind"),
    [
        ("layers.1.q.weight", rotary, "bug", "tensor_permuted"),
        ("layers.1.q.weight", torch.t, "bug", "tensor_transposed"),
        ("layers.1.up.weight", torch.t, "setup", "tensor_transposed"),
        ("layers.1.q.weight", lambda _: original()["layers.2.k.weight"], "bug", "tensor_misplaced"),
    ],
)
def test_faults_under_the_same_name(name, change, verdict, kind):
    test = original(torch.bfloat16)
    assert first(compare(original(), test | {name: change(test[name])})) == (verdict, kind, name)
