"""A command that fails while it is recorded: whose fault that is, and what is still checked."""

import json

import pytest

from tests.e2e.capture.conftest import SHARDCHECK

# Each stands for something that the capture has not foreseen. All train when they run alone.
HOOK_REFUSED = """
    class Touchy(torch.Tensor):
        def register_hook(self, hook):
            {}
    model = network()
    model[1].up.register_forward_hook(lambda _, __, out: out.as_subclass(Touchy))
    model[1].register_forward_hook(lambda _, __, out: out.as_subclass(torch.Tensor))
    model[2].gate.weight.register_hook(lambda gradient: gradient * {})
    train(model)
"""
WAYS = {
    "we raise": "raise NotImplementedError",
    "it raises later": "super().register_hook(lambda _: 1 / 0)",
    "it dies": "os.kill(os.getpid(), 11)",
}


def failing(bench, test):
    commands = ["--ref", " ".join(bench.command("train(network())")), "--test", " ".join(bench.command(test))]
    done = bench.run([SHARDCHECK, "check", *commands, "-o", "out", "--json"])
    assert done.returncode == 2
    return json.loads(done.stdout)["failure"]


@pytest.mark.parametrize(("way", "ranks", "factor"), [("we raise", 2, 1), ("it raises later", 1, 2), ("it dies", 1, 1)])
def test_a_test_that_fails_only_under_capture_is_checked_with_less(bench, way, ranks, factor):
    verdict = bench.check("train(network())", HOOK_REFUSED.format(WAYS[way], factor), ranks=ranks)
    found = [(verdict["verdict"], finding["tensor"]) for finding in verdict["findings"][:1]]
    assert found == ([] if factor == 1 else [("bug", "2.gate.weight")])
    assert any("fault in shardcheck" in note and "out/test-failed.log" in note for note in verdict["notes"])
    assert (bench.folder / "out" / "test-failed.log").exists()


def test_a_reference_and_its_twin_fall_back_once(bench):
    verdict = bench.check(HOOK_REFUSED.format(WAYS["it raises later"], 1), "train(network())")
    assert verdict["verdict"] == "rounding"
    assert [path.name for path in (bench.folder / "out").glob("*-failed.log")] == ["ref-failed.log"]


def test_a_failure_that_less_capture_does_not_cure_is_still_ours(bench):
    error = failing(bench, "model = network()\ntrain(model, steps=1)\nassert not model[1].norm.bias.abs().max() > 0.03")
    assert "the fault is in shardcheck" in error["message"]
    assert "--no-thorough" in error["hint"]


def test_a_programs_own_failure_is_said_to_be_its_own(bench):
    error = failing(bench, "train(network(), steps=2)\nraise ValueError('its own')")
    assert "its own; it also fails without the capture" in error["message"]
    assert not (bench.folder / "out" / "test-failed.log").exists()


def test_the_launch_without_capture_stops_after_the_steps(bench):
    endless = HOOK_REFUSED.format(WAYS["it raises later"], 1).replace("train(model)", "train(model, steps=5); 1 / 0")
    assert bench.check("train(network(), steps=5)", endless, ranks=1)["verdict"] == "rounding"
