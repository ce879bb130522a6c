"""Help, wrong calls, the manual page and completion."""

import re
import shutil
from pathlib import Path

import pytest

from .tool import ROOT, failure, need, run, succeed


@pytest.mark.parametrize(
    ("words", "message", "hint"),
    [
        ("chekc", "no command `chekc`", "did you mean `check`?"),
        ("check --step 3", "no flag `--step`", "did you mean `--steps`?"),
        ("check --ref a", "needs `--test`", "quote each command"),
        ("check --ref python train.py --test b", "`train.py` belongs to no flag", "quote each command"),
        ("check --ref a --test b --steps 0", "from 1 to 1000", "3 steps"),
        ("check --ref a --test b --steps=many", "whole number", "`--steps N`"),
        ("check --ref a --test b --timeout -1", "0 or more", "`--timeout SECONDS`"),
        ("check --ref --test b", "`--ref` needs a value", "COMMAND"),
        ("check --ref a --test b --markdown", "both print", "choose one"),
        ("record -o out python", "after `--`", "shardcheck record -o DIR --"),
        ("record -o out --twin 1 -- python", "steered runs", "add `--steer`"),
        ("compare only", "two traces", "REF TEST"),
        ("compare missing missing", "No such file", "check the path"),
        ("show .", "no trace here", "shardcheck record"),
    ],
)
def test_a_wrong_call_says_what_to_try(words, message, hint):
    found = failure(*words.split())
    assert message in found["message"] and hint in found["hint"]
    assert not list(Path().iterdir())


def test_an_error_goes_to_stderr_alone():
    done = run("compare", "missing", "missing")
    assert done.stdout == "" and re.fullmatch(r"error: .*\n  --> missing\n   = help: .*\n", done.stderr)


def commands():
    return re.findall(r"^  (\w+)  ", succeed("--help").stdout, re.MULTILINE)


def flags_of(command):
    return re.findall(r"^  (--?[\w-]+)", succeed(command, "--help").stdout, re.MULTILINE)


def test_the_manual_names_every_command_and_flag():
    Path("page.1").write_text(succeed("man").stdout)
    page = succeed("--warnings", "-l", "page.1", program=need(shutil.which("man"), "man"), env={"MANWIDTH": "200"})
    assert page.stderr == ""
    reference = (ROOT / "docs" / "commands.md").read_text()
    assert {"check", "record", "compare", "show", "logs", "train"} <= set(commands())
    for command in commands():
        assert f"shardcheck {command}" in page.stdout and f"`{command}" in reference
    for flag in {flag for command in ("check", "record", "compare", "show") for flag in flags_of(command)}:
        assert flag in page.stdout and f"`{flag}" in reference


COMPLETE = {
    "bash": "source ./script; COMP_WORDS=(shardcheck {0}); "
    'COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); _shardcheck; echo "${{COMPREPLY[@]}}"',
    "zsh": "compdef() {{ }}; _describe() {{ print -- ${{(M)${{choices%%:*}}:#$PREFIX*}} }}; "
    "source ./script; words=(shardcheck {0}); CURRENT=$#words; PREFIX=$words[-1]; _shardcheck",
    "fish": "source ./script; complete -C 'shardcheck {0}' | cut -f1",
}


@pytest.mark.parametrize("shell", COMPLETE)
def test_completion_offers_commands_and_flags(shell, tmp_path):
    program = need(shutil.which(shell), shell)
    Path("script").write_text(succeed("completion", shell).stdout)
    for typed, offers in (("che", {"check"}), ("check --tw", {"--twin", "--twins"})):
        done = succeed("-c", COMPLETE[shell].format(typed), program=program, env={"HOME": str(tmp_path)})
        assert set(done.stdout.split()) == offers
