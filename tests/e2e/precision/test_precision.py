"""How sharp a verdict is, and what happens where the types are narrow or differ."""

import json
import subprocess

import pytest
import torch

from tests.e2e.capture.conftest import SHARDCHECK
from tests.support.harness.launchers import torchrun

NARROW = "model = network().bfloat16()\n{}\ntrain(model)"
SCALED = "dict(model.named_parameters())['{}'].register_hook(lambda gradient: gradient * {})"


def fact(verdict, label):
    (text,) = (line["text"] for line in verdict["facts"] if line["label"] == label)
    return text


def compare(bench, *flags):
    done = bench.run([SHARDCHECK, "compare", "out", "out/test", "--json", *flags])
    return done.returncode, json.loads(done.stdout)


def check_against_stored(bench, test):
    commands = ["--ref", "out", "--test", " ".join(bench.command(test))]
    return json.loads(bench.run([SHARDCHECK, "check", *commands, "-o", "again", "--json"]).stdout)


def test_the_resolution_is_what_would_have_been_found(bench):
    healthy = bench.check(NARROW.format(""), NARROW.format(""), ranks=1)
    resolution = healthy["resolution"]
    assert healthy["verdict"] == "rounding" and 2**-8 < resolution["median"] <= resolution["worst"] < 0.2
    assert f"`{resolution['tensor']}`" in fact(healthy, "resolution")

    assert compare(bench, "--resolution", str(resolution["worst"] * 1.01))[0] == 0
    code, verdict = compare(bench, "--resolution", str(resolution["worst"] * 0.99))
    first = verdict["findings"][0]
    assert (code, first["kind"], first["tensor"]) == (4, "wide_limits", resolution["tensor"])
    code, verdict = compare(bench, "--resolution", "2")
    assert code == 2 and "0.02" in verdict["failure"]["hint"]

    fault = SCALED.format(resolution["tensor"], 1 + 1.2 * (resolution["factor"] - 1))
    first = bench.check(NARROW.format(""), NARROW.format(fault), ranks=1)["findings"][0]
    assert (first["class"], first["tensor"]) == ("bug", resolution["tensor"])


# Each layer magnifies the rounding of those before it.
NOISY = """
    model = nn.Sequential(nn.Embedding(33, 32), *(nn.Linear(32, 32) for _ in range(6)), nn.Linear(32, 33))
    for layer in model[1:-1]:
        nn.init.normal_(layer.weight, std=0.4)
        layer.register_forward_hook(lambda module, args, out: out.tanh())
    {}
    train(model.bfloat16())
"""


def test_agreement_within_wide_limits_is_no_answer(bench):
    bench.check(NOISY.format(""), NOISY.format(""), ranks=1)
    code, verdict = compare(bench)
    assert (code, [finding["kind"] for finding in verdict["findings"]]) == (4, ["wide_limits"])
    assert verdict["resolution"]["median"] > 0.1 and "--in-fp32" in verdict["next"]


# The bias's gradient is a long sum, which the test keeps in bf16 as some kernels do.
LONG_SUM = """
    class AddBias(torch.autograd.Function):
        @staticmethod
        def forward(context, x, bias):
            return x + bias

        @staticmethod
        def backward(context, gradient):
            return gradient, sum(gradient.flatten(0, 1).to(torch.{})).bfloat16()

    model = network().bfloat16()
    head = model[-1]
    head.forward = lambda x: AddBias.apply(F.linear(x, head.weight), head.bias)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for rows in torch.randint(33, (3, 8, 33)):
        loss_of(model(rows[:, :-1]), rows[:, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
"""


def test_a_twin_of_the_test_never_widens_a_limit_silently(bench):
    verdict = bench.check(LONG_SUM.format("float32"), LONG_SUM.format("bfloat16"), ranks=1)
    assert verdict["verdict"] == "rounding", verdict["summary"]
    assert any("a twin of the test widened the limits, that of `3.bias`" in note for note in verdict["notes"])


def test_limits_that_stay_too_wide_are_sharpened_in_fp32(bench):
    healthy = bench.check(NOISY.format(""), NOISY.format(""))
    assert healthy["verdict"] == "rounding" and healthy["resolution"]["worst"] < 1e-3, healthy["summary"]
    assert "lifted both programs" in fact(healthy, "in fp32")

    first = check_against_stored(bench, NOISY.format(SCALED.format("3.weight", 1.002)))["findings"][0]
    assert (first["class"], first["tensor"], first["factor"]) == ("bug", "3.weight", pytest.approx(1.002, 1e-4))


WAYS_TO_BE_NARROW = """
    model = network()
    model[1].to(torch.bfloat16)
    model[1].register_forward_pre_hook(lambda module, args: args[0].bfloat16())
    torch.set_default_dtype(torch.bfloat16)
    model[2] = Block()
    model[3].load_state_dict(torch.load("head.pt"), assign=True)
    {}

    def forward(x):
        with torch.autocast("cpu", torch.bfloat16):
            return model(x)

    train(model, forward=forward)
"""


def test_in_fp32_finds_what_bf16_cannot(bench):
    torch.save(torch.nn.Linear(16, 33).bfloat16().state_dict(), bench.folder / "head.pt")
    ref = WAYS_TO_BE_NARROW.format("")
    verdict = bench.check(ref, WAYS_TO_BE_NARROW.format(SCALED.format("2.up.weight", 1.001)), "--in-fp32")
    first = verdict["findings"][0]
    assert (verdict["verdict"], first["tensor"]) == ("bug", "2.up.weight") and first["limit"] < 1e-4


SHARDED = """
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model = fully_shard(network(), mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for x, y in batches():
        loss_of(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
"""


def test_the_policy_of_fsdp_is_lifted(bench):
    bench.launcher = torchrun  # a fork server has imported FSDP before the lift begins
    record = bench.record(SHARDED, "--steer", "--in-fp32", "--steps", "1", ranks=2)
    assert {line["compute"] for line in record.find(event="pass")} == {"fp32"}


ONLY_IN_BF16 = """
@torch.library.custom_op("kernels::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    if x.dtype != torch.bfloat16:
        raise RuntimeError("only bf16 is supported")
    return x * 2

double.register_autograd(lambda context, gradient: gradient * 2)
model[1].register_forward_hook(lambda module, args, out: torch.ops.kernels.double(out))
"""


def test_a_kernel_that_cannot_be_lifted_is_named(bench):
    doubled = "model[1].register_forward_hook(lambda module, args, out: out * 2)"
    verdict = bench.check(NARROW.format(doubled), NARROW.format(ONLY_IN_BF16), "--in-fp32", ranks=1)
    assert verdict["verdict"] == "rounding" and "in bf16" in fact(verdict, "compared"), verdict["summary"]
    assert "`double` could not be lifted to fp32 in the test, and stayed narrow" in verdict["notes"]


@pytest.mark.parametrize("broken", ["ref", "test"])
def test_a_program_that_breaks_in_fp32_is_checked_without(bench, broken):
    insists = "assert model[0].weight.dtype == torch.bfloat16, 'bf16 only'"
    programs = (NARROW.format(insists if side == broken else "") for side in ("ref", "test"))
    verdict = bench.check(*programs, "--in-fp32", "--steps", "1", ranks=1)
    assert verdict["verdict"] == "rounding" and verdict["resolution"]["median"] > 2**-8
    assert any("in their own types" in note and "AssertionError: bf16 only" in note for note in verdict["notes"])


LOSS_SCALED = """
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0, enabled={half})
    for x, y in batches():
        with torch.autocast("cpu", torch.float16, enabled={half}):
            scaler.scale(loss_of(model(x), y)).backward()
        if not {clip_first}:
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
"""


@pytest.mark.parametrize(("clip_first", "answers"), [(False, ("setup", "rounding")), (True, ("bug", "bug"))])
def test_clipping_before_unscaling_is_more_than_fp16_explains(bench, clip_first, answers):
    programs = (LOSS_SCALED.format(half=half, clip_first=clip_first) for half in (False, True))
    verdict = bench.check(*programs, ranks=1)
    assert (verdict["verdict"], verdict["after_alignment"]["verdict"]) == answers
    assert verdict["findings"][-1]["kind"] == "precision_flags"
    assert ("unscale" in verdict["next"]) == clip_first


@pytest.mark.parametrize("halves", [(False, True), (True, False)], ids=["test", "ref"])
def test_a_clip_that_fp16_cannot_keep_idle_is_no_bug(bench, halves):
    programs = (LOSS_SCALED.format(half=half, clip_first=False).replace("(), 1.0)", "(), 1e-3)") for half in halves)
    verdict = bench.check(*programs, "--steps", "2", ranks=1)
    assert (verdict["verdict"], verdict["after_alignment"]["verdict"]) == ("setup", "rounding")
    assert any("would hide a factor" in note for note in verdict["after_alignment"]["notes"])


@pytest.mark.parametrize("narrow", ["ref", "test"])
def test_bf16_weights_against_fp32_are_judged_by_the_noise_of_bf16(bench, narrow):
    programs = [NARROW.format("") if side == narrow else "train(network())" for side in ("ref", "test")]
    verdict = bench.check(*programs, ranks=1)
    assert (verdict["verdict"], verdict["after_alignment"]["verdict"]) == ("setup", "rounding")


def test_another_precision_is_judged_too_where_the_reference_must_run_again(bench):
    unseeded = "torch.seed()\nmodel = network()\n{}\ntrain(model)"
    verdict = bench.check(unseeded.format("model.bfloat16()"), unseeded.format(""), "--steps", "1", ranks=1)
    assert (verdict["verdict"], verdict["after_alignment"]["verdict"]) == ("setup", "rounding")


# As Triton's `tl.dot` does by default, this cuts its operands to 10 bits.
IN_TF32 = """
    def cut(x):
        return x + ((x.detach().view(torch.int32) & -8192).view(torch.float32) - x.detach())

    model = network()
    layer = model[2].up
    layer.forward = lambda x: {}
    train(model)
"""


@pytest.mark.parametrize(
    ("product", "answer"),
    [
        ("F.linear(cut(x), cut(layer.weight), layer.bias)", "setup"),
        ("F.linear(x, layer.weight * 1.0007, layer.bias)", "bug"),
    ],
    ids=["TF32", "a factor of its size"],
)
def test_an_error_of_the_size_of_tf32_is_named(bench, product, answer):
    verdict = bench.check("train(network())", IN_TF32.format(product), ranks=1)
    first = verdict["findings"][0]
    assert (verdict["verdict"], first["tensor"], "TF32" in first["what"]) == (answer, "2.up", answer == "setup")


@pytest.mark.parametrize(("steps", "seed"), [(1, 291), (3, 133)])
def test_a_saturated_softmax_is_no_factor_on_all_gradients(tmp_path, steps, seed):
    """With these large weights, rounding alone moves the mean factor in bf16 by about a half."""
    engine = (
        f"{SHARDCHECK} train --bf16 --init-method-std 1.5 --hidden-dropout 0 --attention-dropout 0 --num-layers 2 "
        "--use-cpu-initialization --make-vocab-size-divisible-by 1 --hidden-size 64 --num-attention-heads 2 "
        f"--seq-length 8 --vocab-size 16 --global-batch-size 2 --micro-batch-size 2 --seed {seed}"
    )
    flags = ["--steps", str(steps), "--ref", engine, "--test", f"{engine} --tensor-model-parallel-size 2"]
    done = subprocess.run([SHARDCHECK, "check", "-o", tmp_path / "out", *flags], capture_output=True, check=False)
    assert done.stdout.startswith(b"ROUNDING"), done.stdout
