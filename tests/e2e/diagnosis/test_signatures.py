"""Each planted slip gets its own name, its line, and words that are true of it."""

import pytest

from .test_sources import line_at

HALVES = "--micro-batches 2"
SLIPS = [
    ("short_window", "", HALVES, 2, "1 of the usual 2 micro-batches", ".backward()"),
    ("clip_before_sum", "", HALVES, 3, "before the step's last backward", "clip_grad_norm_"),
    ("clip_before_unscale", "--scale-loss", "", 2, "divided by the loss scale", "clip_grad_norm_"),
    ("accumulation_lost", "", HALVES, 1, "cleared between micro-batches", "# too early"),
    ("accumulation_lost:never_cleared", "", "", 3, "still hold those of the step before", "scaler.step("),
    ("weights_untied", "", "", 1, "`embed.weight` and `head.weight`", "nn.Embedding("),
    ("reentrant_checkpoint", "--frozen", "", 1, "gets no gradient", "use_reentrant=True"),
    ("gather_drops_gradient", "--contrastive", "--dp 2", 2, "0.5 times", "dist.all_gather("),
    ("labels_shifted", "", "", 1, "2 tokens ahead in the test, and 1", "F.cross_entropy("),
    ("token_positions", "", "--packed", 1, "from 0 to 31 in the test, and from 0 to 7", "self.places("),
    ("attention_mask:packed", "", "--packed", 1, "the first of each row is right", "scaled_dot_product"),
    ("attention_mask:causal", "", "", 1, "only the last token", "scaled_dot_product"),
    ("attention_mask:padding", "--padded", "", 1, "without padding are right", "scaled_dot_product"),
]


@pytest.mark.parametrize(("fault", "both", "test", "steps", "words", "line"), SLIPS)
def test_a_slip_is_named(check, fault, both, test, steps, words, line):
    finding = check("habits", both, f"{both} {test} --fault {fault}", "--steps", str(steps))
    assert finding["kind"] == fault.partition(":")[0], finding
    assert words in finding["what"]
    assert line in line_at(finding["source"])


def test_a_gather_for_a_metric_is_not_blamed(check):
    finding = check("habits", "", "--dp 2 --fault grad_wrong_divisor", "--steps", "2")
    assert (finding["kind"], finding["factor"]) == ("grad_wrong_divisor", pytest.approx(0.5))


def test_a_pattern_with_several_causes_is_only_described(check):
    finding = check("habits", "", "--fault short_sight")
    assert finding["kind"] == "unexplained"
    assert finding["what"].startswith("the first 3 tokens of each sequence are right")
