"""`scale_gradients.py FACTOR PROGRAM FLAGS...` runs one of the test programs with only its gradients scaled."""

import os
import runpy
import sys

import torch

factor, program = float(sys.argv[1]), sys.argv[2]
sys.argv = sys.argv[2:]
sys.path[0] = os.path.dirname(program)

import training  # noqa: E402

true_loss = training.Trainer.loss


def loss_with_scaled_gradient(*arguments: object) -> torch.Tensor:
    loss = true_loss(*arguments)
    return loss + (factor - 1) * (loss - loss.detach())


training.Trainer.loss = loss_with_scaled_gradient
runpy.run_path(program, run_name="__main__")
