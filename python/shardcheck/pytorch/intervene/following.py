"""Makes a program that generates take the reference's tokens."""

import torch
from torch import Tensor

from ...recorder.tokens import Sequences
from ..observe.context import Intervention


class Following(Intervention):
    def scores(self, scores: Tensor, sequences: Sequences) -> None:
        with torch.inference_mode(scores.is_inference()):
            self.record.follow(scores, sequences.ends())
