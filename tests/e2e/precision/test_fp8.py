"""torchao's float8, which a CPU emulates."""

from tests.e2e.precision.test_precision import SCALED, check_against_stored, fact

IN_FP8 = """
    import dataclasses
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    model = network().bfloat16()
    recipe = dataclasses.replace(Float8LinearConfig.from_recipe_name("{recipe}"), emulate=True)
    convert_to_float8_training(model, config=recipe)
    {fault}
    train(model)
"""


def in_fp8(recipe="tensorwise", fault=""):
    return IN_FP8.format(recipe=recipe, fault=fault)


def test_ranks_with_their_own_scales_are_no_bug_and_a_factor_is(bench):
    healthy = bench.check(in_fp8(), in_fp8())
    assert healthy["verdict"] == "rounding" and fact(healthy, "in fp32"), healthy["summary"]
    first = check_against_stored(bench, in_fp8(fault=SCALED.format("2.up.weight", 1.1)))["findings"][0]
    assert (first["class"], first["tensor"]) == ("bug", "2.up.weight")


def test_fp8_in_one_run_is_a_difference_of_the_set_up(bench):
    verdict = bench.check("train(network().bfloat16())", in_fp8("rowwise"), "--steps", "1", ranks=1)
    assert (verdict["verdict"], verdict["after_alignment"]["verdict"]) == ("setup", "rounding")
    assert "the test computes in bf16 and fp8 (e4m3, scaled by row)" in verdict["summary"]
