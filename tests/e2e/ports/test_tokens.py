"""A language model that only infers is compared token by token, however it lays its tokens out.

tests/golden has stored pairs for the other causes.
"""

import pytest

from .conftest import answer_of

BF16, ATTENTION = "--precision bf16", "blocks.0.attention"
SAMPLE, GREEDY, BEAMS = "--generate sample", "--generate greedy", "--generate beams"


@pytest.mark.parametrize(
    ("ref", "test", "answer"),
    [
        ("--read packed", "--read cache", "rounding"),
        (f"--read padded {BF16}", f"--read own-cache {BF16}", "rounding"),
        (SAMPLE, f"--read cache {SAMPLE}", "rounding"),
        (f"--read padded {BEAMS}", f"--read cache {BEAMS}", "rounding"),
        ("--gradients", "--read cache", "rounding"),
        ("", "--read cache --cache-type fp16", "setup>rounding"),
        (GREEDY, f"--read cache {SAMPLE}", "setup>rounding"),
        ("", "--read cache --fault stale", "setup>rounding"),
        # The shortest sequence is the first to decode, after 3 tokens.
        (BF16, f"--read cache --fault positions {BF16}", ("token_positions", ATTENTION, 1, 3)),
        ("", "--read cache --cache-type fp16 --fault positions", ("token_positions", ATTENTION, 1, 3)),
        ("", "--read own-cache --fault angles", ("token_positions", ATTENTION, 0, 6)),
        ("", "--fault interleaved", ("rotary_layout", ATTENTION, 0, 1)),
        ("", "--fault scale", ("unexplained", ATTENTION, 0, 1)),
        ("", "--read cache --fault mask", ("attention_mask", ATTENTION, 1, 3)),
        ("", "--read packed --fault mask", ("attention_mask", ATTENTION, 1, 0)),
    ],
)
def test_the_answer(check, ref, test, answer):
    report = check(ref, test)
    assert answer_of(report) == answer, report


def test_another_tokenizer_is_named(check):
    report = check("", "--fault token")
    assert report["verdict"] == "setup"
    assert "token 1 at position 0, and the test 2: they read other text, or use other tokenizers" in str(report)


def test_what_the_test_does_not_read_is_never_rounding(check):
    assert check(GREEDY, "--read cache")["verdict"] != "rounding"
