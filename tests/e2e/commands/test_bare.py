"""`compare` on two safetensors files, which the format's own library writes."""

import json
import math
import resource
import struct
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from .tool import failure, report

TYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


def compare(ref, test):
    save_file(ref, "ref.safetensors")
    save_file(test, "test.safetensors")
    return report("compare", "ref.safetensors", "test.safetensors")


def values(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_a_product_summed_in_shards_is_rounding_and_a_lost_shard_is_not(dtype):
    x, w = values(64, 2048).to(dtype), values(2048, 32, seed=1).to(dtype)
    parts = [a @ b for a, b in zip(x.chunk(8, 1), w.chunk(8, 0), strict=True)]
    assert not torch.equal(x @ w, sum(parts))
    assert compare({"y": x @ w}, {"y": sum(parts)})["verdict"] == "rounding"
    (finding,) = compare({"y": x @ w}, {"y": sum(parts[1:])})["findings"]
    true_error = (sum(parts[1:]).double() - (x @ w).double()).norm() / (x @ w).double().norm()
    assert (finding["class"], finding["tensor"]) == ("bug", "y") and finding["error"] == pytest.approx(
        float(true_error), 1e-3
    )


@pytest.mark.parametrize("shape", [(4096, 64), (1_000_003,)], ids=str)
def test_a_local_fault_is_not_diluted(shape):
    ref = values(*shape).bfloat16()
    test = ref.clone()
    test.view(-1)[-64:] = 0
    assert (test - ref).float().norm() < 0.02 * ref.float().norm()
    assert compare({"w": ref}, {"w": test})["verdict"] == "bug"


def test_a_factor_is_named():
    assert compare({"g": values(100)}, {"g": values(100) * 2})["findings"][0]["factor"] == pytest.approx(2)


ONE = torch.ones(4)


@pytest.mark.parametrize(
    ("ref", "test", "verdict"),
    [
        ({"a": ONE, "b": ONE * 2}, {"a": ONE}, "inconclusive"),
        ({"a": ONE}, {"a": ONE, "b": ONE * 2}, "inconclusive"),
        ({"a": ONE, "b": ONE * 2}, {"a": -ONE}, "bug"),
        ({"a": ONE}, {"a": ONE.view(2, 2)}, "setup"),
        ({"a": ONE}, {"a": ONE.long()}, "setup"),
        ({}, {}, "inconclusive"),
        ({"a": ONE * math.nan}, {"a": ONE * math.nan}, "inconclusive"),
        ({"a": ONE}, {"a": torch.tensor([1, 1, 1, math.nan])}, "bug"),
        ({"a": torch.tensor([1, -math.inf])}, {"a": torch.tensor([1, -math.inf])}, "rounding"),
        ({"a": ONE * 0}, {"a": ONE * 0}, "rounding"),
        ({"a": ONE * 0}, {"a": ONE * 1e-9}, "bug"),
        ({"a": torch.tensor(2**60)}, {"a": torch.tensor(2**60 + 1)}, "bug"),
        ({"a": ONE.int(), "b": torch.ones(0, 3)}, {"a": ONE.long(), "b": torch.ones(0, 3)}, "rounding"),
        ({"a": values(99)}, {"a": values(99).bfloat16()}, "rounding"),
        ({"a": ONE.to(torch.float8_e5m2)}, {"a": (2 * ONE).to(torch.float8_e5m2)}, "bug"),
        ({"a": ONE.to(torch.uint16)}, {"a": (2 * ONE).to(torch.uint16)}, "inconclusive"),
        ({"a": ONE.double() * 1e-200}, {"a": ONE.double() * 3e-200}, "bug"),
        ({"a": ONE.double() * 1e160}, {"a": ONE.double() * 1.0000001e160}, "bug"),
        ({"a": ONE * 1e30}, {"a": ONE * 1.5e30}, "bug"),
    ],
)
def test_odd_pairs(ref, test, verdict):
    assert compare(ref, test)["verdict"] == verdict


def crafted(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def entry(shape, begin, end):
    return {"dtype": "F32", "shape": shape, "data_offsets": [begin, end]}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: b"", "not a safetensors file"),
        (lambda: b"PK\3\4" + bytes(40), "cut"),
        (lambda: struct.pack("<Q", 2**63) + b"{}", "past the limit"),
        (lambda: crafted({"a": entry([4], 0, 16)}, bytes(15)), "cut"),
        (lambda: crafted({"a": entry([2**40, 2**40], 0, 0)}), "too large"),
        (lambda: crafted({"a": entry([5], 0, 16)}, bytes(16)), "needs 20"),
        (lambda: crafted({"a": entry([4], 0, 16), "b": entry([4], 0, 16)}, bytes(16)), "overlaps"),
        (lambda: crafted(b'{"a": ' + b"[" * 10**6), "header cannot be read"),
        (lambda: crafted(b'{"a": [' + b"0," * 20_000_000 + b"0]}"), "header cannot be read"),
    ],
)
def test_a_bad_file_is_refused_within_a_memory_cap(make, message):
    Path("bad").write_bytes(make())
    found = failure("compare", "bad", "bad", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2**29, 2**29)))
    assert found["file"] == "bad" and message in found["message"]
