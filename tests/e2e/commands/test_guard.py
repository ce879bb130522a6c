"""A steered run changes none of the user's files, leaves none behind, and reports to no tracker."""

import json
import os
import random
import sys
from pathlib import Path

import pytest

from .levels import LEVELS, need_level
from .tool import PROGRAMS, line, report, run, snapshot, succeed

NAMES = ("a", "b", "c", "link")
OPERATIONS = "w a x r+ raw inside read size real list glob mkdir makedirs remove rmdir rmtree truncate touch chmod"
OPERATIONS += " replace replace replace copy copytree symlink"


def make_users_tree(folder):
    for path in ("a/a", "a/b/a", "a/b/b", "b"):
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(f"the user's {path}")
    (folder / "link").symlink_to("a/b")
    (folder / "a/link").symlink_to("a")
    return folder


def steered(command, env=None):
    return run("record", "-o", "out", "--steer", "--", command, env=env)


@pytest.mark.parametrize("level", LEVELS)
def test_the_program_sees_what_it_would_without_the_guard(tmp_path, level):
    """The real file system is the oracle, on random sequences of operations."""
    draw = random.Random(int(os.environ.get("SEED", 0)))

    def path():
        return "/".join(draw.choices(NAMES, k=draw.choice((1, 1, 2, 2, 3))))

    cases = [[(draw.choice(OPERATIONS.split()), path(), path()) for _ in range(30)] for _ in range(60)]
    Path("operations.json").write_text(json.dumps(cases))
    plain, guarded = ([make_users_tree(tmp_path / side / str(i)) for i in range(len(cases))] for side in "pg")
    before = snapshot(tmp_path / "g")
    program = [PROGRAMS / "file_operations.py", "operations.json"]
    expected = json.loads(succeed(*program, *plain, program=sys.executable).stdout)
    done = steered(line(sys.executable, *program, *guarded), need_level(level))
    assert "never imported PyTorch" in done.stderr, done.stderr
    for case, (outcomes, tree), (true_outcomes, true_tree) in zip(
        cases, json.loads(done.stdout), expected, strict=True
    ):
        assert list(zip(case, outcomes, strict=True)) == list(zip(case, true_outcomes, strict=True))
        assert tree == true_tree, case
    assert snapshot(tmp_path / "g") == before
    assert not Path("out/.shardcheck/scratch").exists()


def test_checkpoints_survive_every_way_of_saving(tmp_path, tiny):
    saver = "from savers import save_and_load; "
    succeed("-c", tiny("--steps", 0, "--after", saver + "save_and_load('work/old', 1.0)"), program="sh")
    before = snapshot(tmp_path / "work")
    # A real interpreter imports the libraries after the guard is in place, and the fork server before.
    each = saver + "save_and_load('work/old', 2.0); save_and_load('work/new/deep', 3.0)"
    for command in (tiny, lambda *flags: line(sys.executable, PROGRAMS / "tiny.py", *flags)):
        done = steered(command("--steps", 1, "--each", each))
        assert done.returncode == 0 and done.stdout.count("saved and loaded") == 2, done.stderr
        assert snapshot(tmp_path / "work") == before
    assert {path.name for path in tmp_path.iterdir()} == {"work", "out"}
    assert not [*Path("out").rglob("*.pt"), *Path("out").rglob("model.safetensors"), *Path("out").rglob("events*")]


def test_a_watched_run_saves_as_usual_and_runs_to_its_end(tiny):
    succeed("record", "-o", "out", "--", tiny("--after", "torch.save(step, 'last.pt')"))
    assert Path("last.pt").exists()
    assert report("show", "out")["steps"] == 3


def test_ranks_share_their_writes(tiny):
    each = "open(f'{step}.{rank}', 'w').close(); dist.barrier(); assert os.path.exists(f'{step}.{1 - rank}')"
    assert steered(tiny("--each", each, ranks=2)).returncode == 0
    assert os.listdir() == ["out"]


def test_a_test_finds_the_references_starting_weights_but_not_its_checkpoints(tiny):
    fresh = "assert not os.path.exists('last.pt'); os.mkdir('run'); "
    each = ("--each", "torch.save(model.state_dict(), 'last.pt')")
    ref = tiny("--before", fresh + "open('start.pt', 'x'); torch.save(model.state_dict(), 'start.pt')", *each)
    test = tiny("--before", fresh + "model.load_state_dict(torch.load('start.pt'))", *each)
    assert report("check", "--ref", ref, "--test", test, "--test", test, "-o", "out")["verdict"] == "rounding"
    assert os.listdir() == ["out"]


def test_a_file_written_just_before_training_is_older_than_its_start(tmp_path, monkeypatch):
    from shardcheck.inject import signs

    for i in range(20):
        (folder := tmp_path / str(i)).mkdir()
        monkeypatch.setattr(signs, "PLAN", str(folder / "plan.json"))
        (folder / "start.pt").write_text("weights")
        signs.begin()
        assert (folder / "start.pt").stat().st_ctime_ns < (folder / "began").stat().st_ctime_ns


def test_a_rendezvous_file_serves_every_launch(tmp_path, tiny):
    meet = f"store = dist.FileStore('{tmp_path}/meet', 2); store.add('n', 1); "
    meet += "dist.barrier(); assert store.add('n', 0) == 2"
    command = tiny("--before", meet, ranks=2)
    assert report("check", "--ref", command, "--test", command, "-o", "out")["verdict"] == "rounding"


@pytest.mark.parametrize("level", LEVELS)
def test_devices_and_temporary_files_work(tmp_path, level):
    (tmp_path / "temp").mkdir()
    (tmp_path / "temp/staged").write_text("data")
    code = """
import os, subprocess, tempfile
open("/dev/stdout", "a").write(open(os.environ["TMPDIR"] + "/staged").read() + "\\n")
for path in (tempfile.mkdtemp() + "/f", os.environ["TMPDIR"] + "/staged"):
    with open(path, "w") as file: file.write("mine\\n")
    subprocess.run(["cat", path])
"""
    done = steered(line(sys.executable, "-c", code), need_level(level) | {"TMPDIR": f"{tmp_path}/temp"})
    assert done.stdout.split() == ["data", "mine", "mine"], done.stderr
    assert [name for name in os.listdir("temp") if "torchinductor" not in name] == ["staged"]
    assert Path("temp/staged").read_text() == "data"


def test_trackers_are_switched_off_whatever_the_program_asks(tmp_path):
    """Stand-ins with the trackers' signatures, which print what reaches them."""
    modules = {
        "wandb": "def init(entity=None, *, project=None, mode=None): print(mode)",
        "neptune": "class Run:\n def __init__(self, with_id=None, *, mode=None): print(mode)",
        "comet_ml": "class Experiment:\n def __init__(self, api_key=None, disabled=False): print(disabled)",
        "clearml": "class Task:\n @classmethod\n def set_offline(cls, offline_mode=False): print(offline_mode)",
    }
    for name, source in modules.items():
        Path(f"{name}.py").write_text(source)
    code = "import os, wandb, neptune, comet_ml, clearml; clearml.Task.set_offline(False); wandb.init(mode='online');"
    code += "neptune.Run(mode='sync'); comet_ml.Experiment('key', False); print(os.environ['MLFLOW_TRACKING_URI'][:5])"
    done = steered("MLFLOW_TRACKING_URI=http://127.0.0.1:1 " + line(sys.executable, "-B", "-c", code))
    assert done.stdout.split() == ["True", "disabled", "debug", "True", "file:"], done.stderr
