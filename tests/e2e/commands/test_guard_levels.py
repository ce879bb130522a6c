"""Each level of the guard keeps the user's files as they were, and lets a healthy program work."""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from .levels import LEVELS, NOBODY, as_user, has_mounts, need_level
from .test_guard import make_users_tree
from .tool import ENGINE, PROGRAMS, SHARDCHECK, failure, line, report, run, snapshot, succeed

CASES = int(os.environ.get("CASES", 25))
SEED = int(os.environ.get("SEED", 0))
each_level = pytest.mark.parametrize("level", LEVELS)


def steered(command, level, *flags, **options):
    return run("record", "-o", "out", "--steer", *flags, "--", command, env=need_level(level), **options)


@pytest.fixture(scope="module")
def tools():
    """In a folder that any user may read."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        for path in (SHARDCHECK, *SHARDCHECK.parent.glob("libshardcheck.so"), PROGRAMS / "writers.py"):
            shutil.copy(path, folder)
        for name, flags in (("writer", ()), ("writer.so", ("-shared", "-fPIC"))):
            succeed(PROGRAMS / "writer.c", "-D_GNU_SOURCE", *flags, "-o", f"{folder}/{name}", program="cc")
        yield Path(folder)


def make_trees(folder, user=None):
    for case in range(CASES):
        make_users_tree(folder / str(case))
    for path in (folder, *folder.rglob("*")) if user else ():
        os.lchown(path, user, user)
    return snapshot(folder)


@pytest.mark.parametrize("kind", ["python", "shell", "bare-shell", "c", "extension", "raw"])
def test_each_writer_does_damage_without_the_guard(tools, tmp_path, kind):
    before = make_trees(tmp_path)
    succeed("writers.py", SEED, 3, kind, tmp_path, program=sys.executable, cwd=tools)
    assert snapshot(tmp_path) != before


@each_level
@pytest.mark.parametrize("user", [None, NOBODY], ids=["same-user", "ordinary-user"])
def test_no_sequence_of_changes_reaches_the_real_files(tools, level, user):
    if user and os.geteuid():
        pytest.skip("the tests already run as an ordinary user")
    home = tools / f"{level}-{user}"
    before = make_trees(home / "trees", user)
    os.chown(home, user or -1, user or -1)
    options = {"cwd": tools, "env": need_level(level, user) | {"HOME": str(home)}, **as_user(user)}
    python = shutil.which("python3", path=os.defpath) if user else sys.executable
    if not python:
        pytest.skip("there is no Python that every user may run")
    kinds = "python,shell,bare-shell,c,extension" + (",raw" if level != "redirect" else "")
    command = (python, "writers.py", SEED, CASES, kinds, home / "trees")
    done = run("record", "-o", home / "out", "--steer", "--", *command, program=tools / "shardcheck", **options)
    assert snapshot(home / "trees") == before
    assert ("the kernel cannot guard" in done.stderr) == (level == "redirect")
    succeeded = json.loads(done.stdout)
    assert all(succeeded[kind] > 0 for kind in (kinds.split(",") if level == "overlay" else ("python", "shell", "c")))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make a second group")
@pytest.mark.parametrize("inside", [True, False], ids=["working-folder", "elsewhere"])
def test_an_ordinary_user_saves_in_a_projects_folder(tools, inside):
    need_level("landlock")
    project = tools / f"project-{inside}"
    (project / "run").mkdir(parents=True)
    for folder in (project, project / "run"):
        os.chown(folder, NOBODY, 1234)
    script = f"touch {project}/run/last.pt && {ENGINE.replace(str(SHARDCHECK), str(tools / 'shardcheck'))}"
    options = {"cwd": project if inside else tools, "env": need_level("overlay", NOBODY), **as_user(NOBODY)}
    words = ("check", "--ref", script, "--test", script, "-o", project / "out")
    done = succeed(*words, program=tools / "shardcheck", **options)
    assert ("again, under Landlock" in done.stderr) != inside and os.listdir(project / "run") == []


@each_level
def test_a_launch_script_sees_its_own_writes(tmp_path, level):
    Path("train.log").write_text("old\n")
    Path("config").write_text("rate=1\n")
    before = snapshot(tmp_path)
    python = line(sys.executable, "-c", "import os; os.makedirs('run/code'); os.system('cp config run/code')")
    script = f"echo new >> train.log && sed -i s/1/2/ config && {python} && ls run/code && cat train.log run/code/*"
    done = steered(f"{script} && {ENGINE} > train.log", level)
    assert (done.returncode, done.stdout.split()) == (0, ["config", "old", "new", "rate=2"]), done.stderr
    assert all(f"`{name}`" in done.stderr for name in ("config", "train.log", "run/code/config"))
    shutil.rmtree("out")
    assert snapshot(tmp_path) == before


@each_level
def test_what_a_program_builds_can_be_run_and_imported(level):
    Path("package").mkdir()
    Path("package/__init__.py").touch()
    build = "echo 'echo print\\(7\\) > package/helpers.py' > make.sh && chmod +x make.sh && ./make.sh"
    done = steered(f"{build} && {line(sys.executable, '-c', 'import package.helpers')}", level)
    assert done.stdout == "7\n" and os.listdir("package") == ["__init__.py"], done.stderr


def test_ranks_on_several_machines_share_their_writes_with_their_commands():
    code = "import os; os.mkdir('run'); open('run/a', 'w').write('seen'); os.system('cat run/a; rm kept')"
    Path("kept").touch()
    done = steered("WORLD_SIZE=2 LOCAL_WORLD_SIZE=1 " + line(sys.executable, "-c", code), "overlay")
    assert done.stdout == "seen" and sorted(os.listdir()) == ["kept", "out"]


@each_level
def test_files_in_shared_memory_are_the_users_too(level):
    need_level(level)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        Path(folder, "last.pt").write_text("real")
        python = line(sys.executable, "-c", f"open('{folder}/last.pt', 'w').write('false')")
        assert steered(f"{python} && cat {folder}/last.pt; rm -rf {folder}", level).stdout == "false"
        assert Path(folder, "last.pt").read_text() == "real"


@each_level
def test_allowed_folders_and_compile_caches_really_change(level):
    Path("triton").mkdir()
    script = f"touch kept/a triton/a lost && {ENGINE}"
    environment = need_level(level) | {"TRITON_CACHE_DIR": os.path.abspath("triton")}
    found = report("check", "--ref", script, "--test", script, "--allow-write", "kept", "-o", "out", env=environment)
    assert Path("kept/a").exists() and Path("triton/a").exists() and not Path("lost").exists()
    assert "held back the program's changes to `lost`\"" in json.dumps(found)


def test_no_guard_warns_and_lifts_all():
    done = succeed("record", "-o", "out", "--steer", "--no-guard", "--", f"touch made && {ENGINE}")
    assert Path("made").exists() and "really saved" in done.stderr


@each_level
def test_each_launch_starts_from_the_real_files(level):
    script = f"mkdir fresh && test ! -e last.pt && touch last.pt && {ENGINE}"
    assert report("check", "--ref", script, "--test", script, env=need_level(level))["verdict"] == "rounding"


@each_level
def test_nothing_runs_after_a_stopped_program(tiny, level):
    script = (
        f"trap 'touch seen/trap' EXIT; {tiny('--steps', 10**6)} && touch seen/and || touch seen/or; touch seen/next"
    )
    assert steered(script, level, "--allow-write", "seen").returncode == 0
    assert os.listdir("seen") == []


@pytest.mark.parametrize("level", LEVELS[1:])
@pytest.mark.parametrize("action", ["remove", "rename", "write to"])
def test_a_refusal_names_the_operation_and_gives_safe_advice(tmp_path, level, action):
    Path("runs").mkdir()
    Path("runs/old.pt").touch()
    native = line(sys.executable, "-c", "import posix; posix.open('runs/old.pt', posix.O_WRONLY)")
    script = {"remove": "rm -rf runs", "rename": "mv runs/old.pt new.pt", "write to": native}[action]
    found = failure("check", "--ref", f"{script} && {ENGINE}", "--test", ENGINE, env=need_level(level))
    assert f"refused to {action} `{tmp_path}/runs/old.pt`" in found["message"] and Path("runs/old.pt").exists()
    assert "runs" not in found["hint"] and ("--allow-write" in found["hint"]) == (action == "write to")


SOCKET = """
import os, socket
for _ in range(2):
    server, client = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
    if os.path.exists("ckpt/socket"): os.unlink("ckpt/socket")
    server.bind("ckpt/socket"); server.listen(); client.connect("ckpt/socket"); client.send(b"sent")
    print(server.accept()[0].recv(4), sorted(os.listdir("ckpt")))
"""
HEALTHY = {
    "parent": "mkdir -p new/deep && cd new/deep && echo more >> ../../ckpt/old && cat ../../ckpt/old ../../config"
    " && ls .. ../../ckpt && cd -P ../.. && cat new/../config && ls",
    "listing": "echo a > ckpt/new && echo b >> ckpt/old && mkdir ckpt/sub && ln -s ../new ckpt/sub/link && ls ckpt"
    " && echo ckpt/* && sh -c 'echo */*' && find . | sort && tar cf - ckpt | tar tf - | sort && ls -lR ckpt | wc -l",
    "copy": "mkdir -p new/sub && echo a > new/old && echo b > new/sub/b && ln -s old new/link && cp -a new/. ckpt/"
    " && cat ckpt/old ckpt/sub/b ckpt/link && cp -a ckpt again && ls again",
    "socket": SOCKET,
    "library": "import ctypes, shutil, sys; shutil.copy(sys.argv[1], 'ckpt/new.so'); ctypes.CDLL('ckpt/new.so').act",
    "pipe": "import os, pathlib; os.mkfifo('ckpt/new'); os.unlink('pipe'); print(pathlib.Path('ckpt/new').is_fifo())",
    "mode": "import os; os.fchmod(os.open('config', os.O_RDONLY), 0o600); print(os.stat('config').st_mode)",
    "child": "import os, subprocess; os.mkdir('new'); os.system('cp /bin/ls new'); subprocess.run('./ls', cwd='new')",
}


@pytest.mark.parametrize("level", LEVELS[1:])
@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_command_does_what_it_does_alone(tools, tmp_path, level, name):
    script = HEALTHY[name]
    if "import " in script:
        script = line(sys.executable, "-c", script, tools / "writer.so")
    for side in ("alone", "guarded"):
        succeed("-c", f"mkdir -p {side}/ckpt; cd {side}; echo real | tee config ckpt/old; mkfifo pipe", program="sh")
    state = ("-c", "find guarded -printf '%p %y %m %s %T@\\n'")
    before = succeed(*state, program="sh").stdout
    alone = succeed("-c", f"cd alone && {script} && echo done", program="bash")
    done = steered(f"cd guarded && {script} 2>&1 && echo done", level)
    assert done.stdout == alone.stdout, done.stderr
    assert succeed(*state, program="sh").stdout == before


@each_level
def test_a_command_that_drops_our_variables_is_still_guarded_and_recorded(level):
    Path("last.pt").write_text("real")
    save = "echo $0 >> last.pt"
    starts = (
        f"os.system('{save}')",
        f"os.waitpid(os.posix_spawnp('sh', ['sh', '-c', '{save}'], {{}}), 0)",
        f"os.execv('/bin/sh', ['sh', '-c', '{save}'])",
        f"ctypes.CDLL(None).execlp(b'sh', b'sh', b'-c', b'{save}', None)",
        "open('last.pt', 'a').write('sh\\n')",
    )
    script = [f"{start} sh -c '{save}'" for start in ("env -i", "LD_PRELOAD=libm.so.6", "env -u SHARDCHECK_PLAN")]
    script += [line("env", "-i", sys.executable, "-c", f"import ctypes, os; os.environ.clear(); {s}") for s in starts]
    done = steered(" && ".join([*script, "cat last.pt", f"env -i {ENGINE} >&2"]), level)
    assert Path("last.pt").read_text() == "real"
    assert (done.returncode, done.stdout) == (0, "real" + "sh\n" * len(script)), done.stderr


@each_level
def test_a_full_scratch_disk_is_named(level):
    if not has_mounts():
        pytest.skip("this system gives no private mounts")
    Path("small").mkdir()
    save = line(sys.executable, "-c", "open('last.pt', 'wb').write(bytes(64 << 20))")
    check = line(SHARDCHECK, "check", "--ref", save, "--test", save, "-o", "small/out")
    script = f"mount -t tmpfs -o size=32m none small && {check}"
    done = run("-rm", "sh", "-c", script, program="unshare", env=need_level(level))
    assert done.returncode == 2
    assert all(words in done.stderr for words in ("small/out", "disk is full", "`last.pt`", "`-o`")), done.stderr


def test_a_read_only_output_folder_is_named(tools):
    Path(tools, "closed").mkdir(mode=0o555)
    options = {"program": tools / "shardcheck", "cwd": tools, **as_user(None if os.geteuid() else NOBODY)}
    for folder in ("closed", "closed/out"):
        found = failure("check", "--ref", "true", "--test", "true", "-o", folder, **options)
        assert "closed" in found["message"] and "Permission denied" in found["message"] and "`-o`" in found["hint"]


@pytest.mark.parametrize("start", ["PYTHONPATH=. ", "env -u PYTHONPATH ", "env -i PYTHONPATH=$PYTHONPATH "])
def test_a_rank_with_little_of_our_environment_finds_its_plan(start):
    """The last is what DeepSpeed's multi-node launcher passes on."""
    code = "import os; open('last.pt', 'w'); print(os.path.exists(os.environ['SHARDCHECK_PLAN']))"
    assert steered(start + line(sys.executable, "-c", code), "redirect").stdout == "True\n"
    assert os.listdir() == ["out"]


def test_a_rank_that_starts_after_its_launch_stops():
    path = steered("echo $PYTHONPATH", "redirect").stdout.strip()
    done = run("-c", "open('last.pt', 'w')", program=sys.executable, env={"PYTHONPATH": path})
    assert done.returncode and "launch that is over" in done.stderr and os.listdir() == ["out"]


def test_pytorch_without_our_code_is_stopped_early(tools):
    shutil.copy(tools / "writer.so", "libtorch_python.so")  # the real one takes long to load
    code = "import ctypes, time; ctypes.CDLL('./libtorch_python.so'); time.sleep(200)"
    done = steered(line(sys.executable, "-I", "-c", code), "redirect")
    assert done.returncode == 2 and "stopped early" in done.stderr and "`-I`" in done.stderr
