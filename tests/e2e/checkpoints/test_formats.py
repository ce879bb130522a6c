"""Each format as its own library writes it, whole and damaged."""

import argparse
import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from tests.e2e.commands.tool import failure, report, succeed

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def values(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


STATE = {"a.weight": values(9, 7), "b.weight": values(5, 6, 7, seed=1), "c.weight": values(7, 9, seed=2)}
STATE |= {"d.weight": values(4, 3, seed=3), "bias": values(3, seed=4)}


def hugging_face(state, path, ending="safetensors", save=save_file):
    path.mkdir()
    where = {name: f"model-{n % 2 + 1:05d}-of-00002.{ending}" for n, name in enumerate(state)}
    for file in set(where.values()):
        save({name: state[name] for name in state if where[name] == file}, path / file)
    (path / f"model.{ending}.index.json").write_text(json.dumps({"weight_map": where}))


def as_views(state, path):
    """Of one storage, and with their axes in another order."""
    turned = [tensor.movedim(0, -1) for tensor in state.values()]
    parts = torch.cat([torch.ones(5), *(t.flatten() for t in turned)])[5:].split([t.numel() for t in turned])
    torch.save({n: p.view(t.shape).movedim(-1, 0) for n, p, t in zip(state, parts, turned, strict=True)}, path)


def npz(save, change=np.asarray):
    def write(state, path):
        with path.open("wb") as file:
            save(file, **{name: change(tensor.numpy()) for name, tensor in state.items()})

    return write


WRITERS = {
    "shards": hugging_face,
    "pickled shards": lambda state, path: hugging_face(state, path, "bin", torch.save),
    "distributed": lambda state, path: dcp.save(state, checkpoint_id=path, no_dist=True),
    "views": as_views,
    "legacy": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "nested": lambda state, path: torch.save(
        {"state_dict": {f"_orig_mod.module.{n}": t for n, t in state.items()}, "args": argparse.Namespace(lr=1)}, path
    ),
    "fortran": npz(np.savez, np.asfortranarray),
    "compressed, big-endian": npz(np.savez_compressed, lambda array: array.astype(">f4")),
}


@pytest.mark.parametrize("form", WRITERS)
def test_one_wrong_value_is_found_and_a_cut_is_named(form):
    wrong = STATE["b.weight"].clone()
    wrong[3, 4, 5] += 1
    save_file(STATE, "ref")
    WRITERS[form](STATE | {"b.weight": wrong}, Path("test"))
    found = report("compare", "ref", "test")
    (finding,) = found["findings"]
    assert (found["verdict"], finding["tensor"], found["coverage"]["parameters"]) == ("bug", "b.weight", 1)
    assert finding["error"] == pytest.approx(float(1 / STATE["b.weight"].norm()), 1e-4)
    assert "4 are exactly equal" in str(found["facts"])

    file = next((p for p in Path().glob("test/*") if p.suffix not in ("", ".json")), Path("test"))
    os.truncate(file, file.stat().st_size - 40)
    refusal = failure("compare", "ref", "test")
    assert refusal["file"] == str(file) and "cut" in refusal["message"]
    if file.name != "test":
        file.unlink()
        assert f"the shard `{file.name}` is missing" in failure("compare", "ref", "test")["message"]


def test_a_distributed_checkpoint_of_any_layout(launcher):
    torch.save(STATE | {"long": values(1100, 600, seed=5), "wide": values(3, 400_000, seed=6)}, "whole.pt")
    succeed(*launcher(4)[1:], Path(__file__).parent / "save_sharded.py", program=launcher(4)[0])
    whole = torch.load("whole.pt")
    assert "7 are exactly equal" in str(report("compare", "whole.pt", "sharded")["facts"])
    torch.save({"model": whole, "step": 8}, "later.pt")
    assert report("compare", "later.pt", "sharded")["summary"] == "`step` is 8 in the reference and 7 in the test"
    save_file({f"x{n}": tensor.transpose(0, -1).contiguous() for n, tensor in enumerate(whole.values())}, "turned")
    assert report("compare", "sharded", "turned")["verdict"] == "rounding"
    os.truncate("sharded/.metadata", 200)
    assert failure("compare", "whole.pt", "sharded")["file"] == "sharded/.metadata"
    os.remove("sharded/.metadata")
    assert "`.metadata` is missing" in failure("compare", "whole.pt", "sharded")["message"]


@pytest.mark.parametrize("name", ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu"])
def test_every_fp8_value(name):
    all_bytes = torch.arange(256, dtype=torch.uint8).view(getattr(torch, f"float8_{name}"))
    torch.save(all_bytes, "test.pt")
    np.save("ref.npy", all_bytes.float().numpy())
    assert "1 are exactly equal" in str(report("compare", "ref.npy", "test.pt")["facts"])


@pytest.mark.parametrize("block", [(200, 300), (1, 300), (128, 128)], ids=str)
def test_fp8_with_its_scales(block):
    def spread(scales):
        return scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:200, :300]

    scales = 1e-4 * 2 ** values(-(-200 // block[0]), -(-300 // block[1]))
    weight = values(200, 300) * 30 * spread(scales)
    stored = (weight / spread(scales)).to(torch.float8_e4m3fn)
    save_file({"weight": weight.bfloat16()}, "ref")
    for factor, verdict in ((1, "rounding"), (1.15, "bug")):
        save_file({"weight": stored, "weight_scale_inv": scales * factor}, "test")
        assert report("compare", "ref", "test")["verdict"] == verdict
    save_file({"weight": (weight / 1000).to(torch.float8_e4m3fn)}, "test")
    save_file({"weight": weight / 1000}, "ref")
    assert report("compare", "ref", "test")["verdict"] == "inconclusive"


class Program:
    """Unpickling it makes a folder or a file."""

    def __init__(self, call):
        self.call = call

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("call", [(os.mkdir, ("ran",)), (np.save, ("ran", 1))])
def test_nothing_in_a_checkpoint_is_run(call):
    torch.save(STATE | {"x": Program(call)}, "file.pt")
    assert "weights_only=True" in failure("compare", "file.pt", "file.pt")["message"]
    dcp.save(STATE | {"x": Program(call)}, checkpoint_id="folder", no_dist=True)
    np.savez("objects.npz", a=np.ones(3), x=np.array([Program(call)]))
    for path in ("folder", "objects.npz"):
        found = report("compare", path, path)
        assert (found["verdict"], found["findings"][0]["tensor"]) == ("inconclusive", "x")
    Path("folder/.metadata").write_bytes(pickle.dumps(Program(call)))
    assert "metadata" in failure("compare", "folder", "folder")["message"]
    assert not list(Path().glob("ran*"))


def test_folders_that_are_not_whole():
    hugging_face(STATE, Path("ref"))
    index = Path("ref/model.safetensors.index.json")
    for where, message in (("../outside", "no file within"), ("model-00001-of-00002.safetensors", "no shard holds it")):
        index.write_text(json.dumps({"weight_map": {"lost": where}}))
        assert message in failure("compare", "ref", "ref")["message"]
    index.unlink()
    assert report("compare", "ref", "ref")["verdict"] == "rounding"
    Path("ref/model-00002-of-00002.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "Git LFS" in failure("compare", "ref", "ref")["message"]
    os.remove("ref/model-00002-of-00002.safetensors")
    assert "`model-00002-of-00002.safetensors` is missing" in failure("compare", "ref", "ref")["message"]
    torch.save(STATE, "file.pt")
    assert "was not found" in failure("compare", "file.pt", "file.pt", env={"SHARDCHECK_PYTHON": "absent"})["message"]
