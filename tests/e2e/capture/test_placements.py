"""Declared places against PyTorch's own."""

import pytest
import torch

from tests.e2e.capture.conftest import Record


def part(whole, ranges):
    for axis, runs in enumerate(ranges):
        whole = torch.cat([whole.narrow(axis, min(first, whole.shape[axis]), count) for first, count in runs], axis)
    return whole


@pytest.mark.parametrize("hidden", [24, 22])
def test_fsdp_over_tensor_parallelism_declares_where_each_part_lies(bench, hidden):
    record = bench.record(
        f"""
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
        model = nn.Sequential(nn.Linear(16, {hidden}), nn.Linear({hidden}, 7))
        torch.save(model.state_dict(), f"whole{{RANK}}.pt")
        parallelize_module(model, mesh["tensor"], {{"0": ColwiseParallel(), "1": RowwiseParallel()}})
        fully_shard(model, mesh=mesh["data"])
        model(torch.ones(2, 16)).sum().backward()
        """,
        ranks=4,
    )
    wholes = torch.load(bench.folder / "whole0.pt")
    for rank in range(4):
        own = Record(record.folder, rank)
        for line in own.find(event="parameter"):
            assert line["gathered"]
            assert torch.equal(own.tensor(event="parameter", id=line["id"]), part(wholes[line["name"]], line["ranges"]))


def test_a_selective_checkpoint_may_keep_the_result_of_a_collective(bench):
    source = """
        from torch.distributed.tensor import Shard
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
        from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8, bias=False), nn.Tanh())
        plan = {"0": ColwiseParallel(), "1": RowwiseParallel(output_layouts=Shard(0))}
        parallelize_module(model, dist.device_mesh.init_device_mesh("cpu", (2,)), plan)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        kept = lambda: create_selective_checkpoint_contexts([torch.ops._c10d_functional.reduce_scatter_tensor.default])
        for _ in range(3):
            checkpoint(model, torch.randn(4, 8), use_reentrant=False, context_fn=kept).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    """
    assert len(bench.record(source, "--steer", ranks=2).find(event="step")) == 3
