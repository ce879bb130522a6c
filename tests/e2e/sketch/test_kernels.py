"""The CPU and GPU sketch kernels against the same sketch in PyTorch. The GPU's tests need one."""

from unittest import mock

import numpy as np
import pytest
import torch

from . import kernels

TYPES = list(kernels.CODES)
# A view of a (300, 2304) matrix, the place of its first element, and the strides of its places.
VIEWS = {
    "whole": (lambda m: m, 0, (2304, 1)),
    "rows": (lambda m: m[100:], 100 * 2304, (2304, 1)),
    "columns": (lambda m: m[:, 1152:].contiguous(), 1152, (2304, 1)),
    "strided_columns": (lambda m: m[:, 8:1000], 8, (4096, 1)),
    "unaligned": (lambda m: m[:, 3:1030], 5, (2311, 1)),
    "transposed_places": (lambda m: m, 7, (1, 300)),
    "transposed_memory": (lambda m: m.t(), 0, (300, 1)),
    "interleaved": (lambda m: m, 1, (4608, 2)),
    "by_column_only": (lambda m: m, 0, (0, 1)),
    "one_value": (lambda m: m[:1, :1], 12345, (1, 1)),
    "past_32_bits": (lambda m: m, 5 << 32, (2304, 1)),
}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def matrix(dtype, device="cpu"):
    return torch.randn(300, 2304, generator=torch.Generator().manual_seed(1)).to(device, dtype)


def places_of(view, at, strides):
    return at + torch.arange(view.shape[0])[:, None] * strides[0] + torch.arange(view.shape[1]) * strides[1]


def assert_same(got, wanted, tolerance):
    assert got[1] == wanted[1]
    assert np.linalg.norm(got[0] - wanted[0]) <= tolerance * np.linalg.norm(wanted[0])


@pytest.fixture(scope="module")
def gpu():
    return kernels.Gpu()


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("name", VIEWS)
def test_the_cpu_kernel_gives_pytorchs_sketch(name, dtype):
    cut, at, strides = VIEWS[name]
    view = cut(matrix(dtype))
    assert_same(kernels.on_cpu(view, at, strides), kernels.in_pytorch(view, places_of(view, at, strides)), 1e-14)


def test_uneven_shards_add_up_to_the_whole():
    whole = matrix(torch.bfloat16)
    parts = [kernels.on_cpu(whole[:, a:b], a, (2304, 1)) for a, b in ((0, 5), (5, 1501), (1501, 2304))]
    assert_same((sum(p[0] for p in parts), sum(p[1] for p in parts) % 2**64), kernels.on_cpu(whole), 1e-14)


def test_the_digest_sees_one_bit_and_a_swap_but_not_the_type():
    whole = matrix(torch.bfloat16).float()
    nudged, swapped = whole.clone(), whole.clone()
    nudged.view(torch.int32)[7, 7] += 1
    swapped[0, :2] = whole[0, :2].flip(0)
    digests = [kernels.on_cpu(m)[1] for m in (whole, nudged, swapped, whole.bfloat16())]
    assert len(set(digests[:3])) == 3
    assert digests[3] == digests[0]


@pytest.mark.parametrize("width", [1024, 4096, 5632])
@pytest.mark.parametrize("shape", ["dense", "constant", "rank_one", "one_row", "one_column"])
def test_the_norm_is_kept_whatever_the_structure(shape, width):
    torch.manual_seed(0)
    left, right = torch.randn(512, 1), torch.randn(1, width)
    values = {
        "dense": lambda: torch.randn(512, width),
        "constant": lambda: torch.ones(512, width),
        "rank_one": lambda: left * right,
        "one_row": lambda: (torch.arange(512)[:, None] == 77) * right,
        "one_column": lambda: left * (torch.arange(width) == 77),
    }[shape]()
    ratio = np.linalg.norm(kernels.on_cpu(values)[0]) / float(values.double().norm())
    assert ratio == pytest.approx(1, abs=0.4 if shape == "one_column" else 0.1)  # a column reaches 32 buckets


@needs_gpu
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("name", VIEWS)
def test_the_gpu_kernels_give_the_cpus_values(gpu, name, dtype):
    cut, at, strides = VIEWS[name]
    view = cut(matrix(dtype, "cuda"))
    gpu.sketch(view, at, strides)
    first = gpu.collect()
    assert_same(first, kernels.on_cpu(cut(matrix(dtype)), at, strides), 1e-7)
    gpu.sketch(view, at, strides, add=True)
    assert_same(gpu.collect(), (2 * first[0], 2 * first[1] % 2**64), 1e-15)
    gpu.fill(view, 99, at, strides)
    assert torch.equal(view.cpu().float(), kernels.pattern(99, places_of(view, at, strides)))
    corner = int(places_of(view, at, strides).median()) + 1, 100
    gpu.fill(view, 99, at, strides, corner)
    assert torch.equal(view.cpu().float(), kernels.stand_in(99, places_of(view, at, strides), *corner))


@needs_gpu
def test_a_large_sketch_has_the_same_bits_on_every_stream(gpu):
    values = torch.randn(8192, 4096, device="cuda")
    wanted = kernels.on_cpu(values.cpu())
    torch.cuda.synchronize()
    for slot in range(70):
        with torch.cuda.stream(torch.cuda.Stream()):
            gpu.sketch(values, slot=slot)
    assert_same(gpu.collect(), wanted, 1e-7)
    for slot in range(1, 70):
        assert_same(gpu.collect(slot), gpu.collect(), 0)


def assert_jobs_can_share_launches(gpu, device):
    sizes = [8 * (1 + n * n * 7 % 900) for n in range(40)] + [300000]
    rows = [
        row.to(device, torch.bfloat16 if n % 19 else torch.float32)[None]
        for n, row in enumerate(matrix(torch.float32).view(-1)[: sum(sizes)].split(sizes))
    ]
    wanted = [kernels.on_cpu(row.cpu(), 64 * n) for n, row in enumerate(rows)]
    with mock.patch.object(gpu, "waits", True):
        for n, row in enumerate(rows):
            gpu.sketch(row, 64 * n, slot=n)
        gpu.launch()
        for n, row in enumerate(rows):
            gpu.fill(row, n, 64 * n, corner=(4096, 64))
        gpu.launch()
    for n, row in enumerate(rows):
        assert_same(gpu.collect(n), wanted[n], 1e-7)
        assert torch.equal(row.cpu().float(), kernels.stand_in(n, places_of(row, 64 * n, (0, 1)), 4096, 64))


@needs_gpu
def test_jobs_can_share_launches(gpu):
    assert_jobs_can_share_launches(gpu, "cuda")


@needs_gpu
def test_more_patches_than_a_batch_add_up(gpu):
    values = matrix(torch.bfloat16, "cuda")
    gpu.sketch(values, slot=1)
    for row in range(0, 300, 3):
        gpu.sketch(values[row : row + 3], row * 2304, add=row > 0)
    assert_same(gpu.collect(), gpu.collect(1), 1e-7)


@needs_gpu
@pytest.mark.parametrize("dtype", TYPES)
def test_a_nudge_moves_each_value_by_one_unit_either_way(gpu, dtype):
    before = (1 + torch.rand(1, 99999, device="cuda") * 0.9).to(dtype) * 4
    after = torch.cat([before, before * 0], 1)
    gpu.nudge(after, torch.finfo(dtype).eps)
    moves = (after[:, :99999].double() - before.double()) / (4 * torch.finfo(dtype).eps)
    assert moves.abs().eq(1).all()
    assert moves.mean().abs() < 0.02
    assert not after[:, 99999:].any()
