"""The GPU's sketch kernels and the code that launches them, run on the CPU by emulator.cpp."""

import ctypes
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ..commands.tool import ROOT, need
from . import kernels
from .test_kernels import TYPES, VIEWS, assert_jobs_can_share_launches, assert_same, matrix, places_of

pytestmark = pytest.mark.skipif(torch.cuda.is_available() or sys.platform != "linux", reason="it replaces the driver")
IN_C = {
    "cvt.f32.f16": "value = from_fp16(bits);",
    "cvt.rn.f16.f32": "abort();",  # only fp16's stand-ins need it
    "lop3.b32": "flipped = pair ^ (shifted_key & 0x80008000U);",
}


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    folder, emulator = tmp_path_factory.mktemp("emulator"), Path(__file__).with_name("emulator.cpp")
    source = (ROOT / "src/tensor/sketch.cu").read_text()
    (folder / "sketch.cu").write_text(re.sub(r'asm\("(\S+).*', lambda found: IN_C[found[1]], source))
    calls = set(re.findall(r'"((?:cu|nvrtc)[A-Z]\w+)"', (ROOT / "src/tensor/cuda.c").read_text()))
    others = [f"-Wl,--defsym={name}=succeed" for name in calls if f"{name}(" not in emulator.read_text()]
    flags = (
        "-O1",
        "-fno-strict-aliasing",
        "-shared",
        "-fPIC",
        "-Wl,-soname,libcuda.so.1",
        f"-I{ROOT}/src",
        f"-I{folder}",
    )
    library = folder / "libcuda.so.1"
    subprocess.run([need(shutil.which("c++"), "c++"), *flags, emulator, *others, "-o", library], check=True)
    ctypes.CDLL(library)
    return kernels.Gpu((256, 1, 128, 2), bytes(library))


@pytest.mark.parametrize("dtype", TYPES)
def test_every_view_gives_the_cpus_sketch(gpu, dtype):
    values = matrix(dtype)
    for cut, at, strides in VIEWS.values():
        gpu.sketch(cut(values)[:40], at, strides)
        assert_same(gpu.collect(), kernels.on_cpu(cut(values)[:40], at, strides), 1e-7)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rows_that_begin_and_end_anywhere(gpu, dtype):
    values, draw = matrix(dtype).view(-1), random.Random(0).randrange
    for _ in range(40):
        rows, columns = draw(1, 4) ** 3, draw(1, (9, 40, 5000)[draw(3)])
        view = values.as_strided((rows, columns), (columns + draw(3), 1), draw(16))
        at, strides = draw(3000) + (draw(2) << 35) * 3, (columns + draw(2) * draw(2000), 1)
        gpu.sketch(view, at, strides)
        assert_same(gpu.collect(), kernels.on_cpu(view, at, strides), 1e-7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("width", [100, 2304])  # the corner cuts groups, or does not
def test_every_view_gets_its_stand_in_and_nothing_else_changes(gpu, dtype, width):
    for cut, at, strides in VIEWS.values():
        got, wanted = matrix(dtype), matrix(dtype)
        places = places_of(cut(got)[:40], at, strides)
        for end in (0, (int(places.median()) // width + 1) * width):
            gpu.fill(cut(got)[:40], 99, at, strides, (end, width if end else 0))
            cut(wanted)[:40] = kernels.stand_in(99, places, end, width) if end else kernels.pattern(99, places)
            assert torch.equal(got, wanted)


def test_jobs_can_share_launches(gpu):
    assert_jobs_can_share_launches(gpu, "cpu")
