"""Every output of a program that only infers is compared."""

import pytest

PROGRAM = """
    from types import SimpleNamespace as Result
    class Detector(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.classes, self.boxes = nn.Linear(16, 32), nn.Linear(32, 8), nn.Linear(32, 4)
        def forward(self, x):
            h = self.body(x).tanh()
            logits, boxes = self.classes(h), self.boxes(h)
            loss, best = logits.square().mean(), logits.argmax(-1)
            flipped = torch.where(x[:, 0] == batches[0, 0, 0], 7 - best, best)
            return {}
    model, batches = Detector(), torch.randn(3, 8, 16)
    with torch.no_grad():
        for x in batches:
            model(x[RANK::WORLD])
"""
ALL = "dict(loss=loss, logits=logits, more=[Result(boxes=boxes)], score=h.sum(-1), best=best)"


@pytest.mark.parametrize(
    ("ref", "test", "ranks", "answer", "tensor"),
    [
        (ALL, ALL.replace("=best", "=flipped, cache=h"), 2, "rounding", None),
        (ALL, "boxes, flipped, logits", 1, "rounding", None),
        (ALL, ALL.replace("=boxes", "=boxes * 1.01"), 2, "bug", "Detector[more.0.boxes]"),
        (ALL, ALL.replace("=loss", "=loss * 3"), 2, "inconclusive", "Detector[loss]"),
        ("logits, best", "logits, logits.argmin(-1)", 1, "bug", "Detector[1]"),
        ("logits, boxes", "dict(logits=logits, boxes=-boxes)", 1, "inconclusive", "Detector[1]"),
    ],
)
def test_each_output_counts(bench, ref, test, ranks, answer, tensor):
    verdict = bench.check(PROGRAM.format(ref), PROGRAM.format(test), ranks=ranks)
    assert verdict["verdict"] == answer, verdict["summary"]
    assert [finding["tensor"] for finding in verdict["findings"]] == [tensor] * bool(tensor)
