"""Installed copies do the main job outside the checkout."""

import platform
import re
import shutil
import sys
from pathlib import Path

import pytest

from .tool import ENGINE, ENGINE_FAULTY, ROOT, need, report, run, succeed


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is no git checkout")
def test_a_wheel_from_the_git_url(tmp_path, tiny):
    pip = ("-m", "pip", "--quiet", "--disable-pip-version-check")
    unoptimised = "--config-settings=cmake.build-type=Debug"  # which builds in a third of the time
    succeed(*pip, "wheel", unoptimised, f"git+{ROOT.as_uri()}", program=sys.executable, timeout=900)
    (wheel,) = Path().glob("shardcheck-*-py3-none-*.whl")
    succeed("-m", "venv", "--without-pip", "venv", program=sys.executable)
    succeed(*pip, "--python", "venv/bin/python", "install", "--no-index", wheel, program=sys.executable)

    verdict = report("check", "--ref", tiny(), "--test", tiny(ranks=2), program=tmp_path / "venv/bin/shardcheck")
    assert verdict["verdict"] == "rounding"
    code = "import shardcheck, sys; print(shardcheck.__file__, shardcheck.check(*sys.argv[1:]).verdict)"
    path, answer = succeed("-c", code, tiny(), tiny(ranks=2), program="venv/bin/python").stdout.split()
    assert Path(path).is_relative_to(tmp_path) and answer == "rounding"
    assert Path(path).with_name("py.typed").exists() and Path("venv/share/man/man1/shardcheck.1").exists()

    succeed(*pip, "install", "--no-index", "--target", "target", wheel, program=sys.executable)
    assert run("check", "--ref", ENGINE, "--test", ENGINE_FAULTY, program="target/bin/shardcheck").returncode == 1


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="this system has no glibc")
def test_what_a_wheel_holds_needs_no_glibc_after_2_28():
    """A new function that fails this needs a line in cmake/old_glibc.c."""
    built = [ROOT / "build" / name for name in ("shardcheck", "libshardcheck.so")] + [*ROOT.glob("build/preload/*.so")]
    symbols = re.findall(r"GLIBC_2\.(\d+)\S*\s+(\w+)", succeed("-T", *built, program="objdump").stdout)
    assert len(built) == 4 and symbols and [name for version, name in symbols if int(version) > 28] == []


def test_the_c_example_builds_against_an_installed_copy(tmp_path, tiny):
    need(shutil.which("pkg-config"), "pkg-config")
    prefix, example = tmp_path / "prefix", ROOT / "examples" / "c"
    succeed("--install", ROOT / "build", "--prefix", prefix, program="cmake")
    (package,) = prefix.rglob("shardcheck.pc")
    library = package.parents[1]
    found = succeed("--cflags", "--libs", "--static", package, program="pkg-config").stdout.split()
    compiler = ("-std=c11", "-pedantic", "-Wall", "-Werror", example / "check_pair.c")
    succeed(*compiler, *found, f"-Wl,-rpath,{library}", "-o", "shared", program="cc")
    static = [library / "libshardcheck.a" if word == "-lshardcheck" else word for word in found]
    succeed(*compiler, *static, "-o", prefix / "bin" / "static", program="cc")
    succeed("-S", example, "-B", "cmake", f"-DCMAKE_PREFIX_PATH={prefix}", program="cmake")
    succeed("--build", "cmake", program="cmake")

    assert succeed(tiny(), tiny(ranks=2), program="./shared").stdout.startswith("ROUNDING")
    for program in (prefix / "bin" / "static", "cmake/check_pair"):
        done = run(ENGINE, ENGINE_FAULTY, program=program)
        assert done.returncode == 1 and done.stdout.startswith("BUG")
    assert run("check", "--ref", ENGINE, "--test", ENGINE_FAULTY, program=prefix / "bin" / "shardcheck").returncode == 1
