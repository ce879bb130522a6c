"""Train the Llama of llama.py on two or more stages with `torch.distributed.pipelining`."""

import batches
import llama_model
import options
import torch
from batches import IGNORED
from faults import planted
from groups import pp, replicas
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from training import Trainer, cross_entropy, prepare

SCHEDULES = {"gpipe": ScheduleGPipe, "1f1b": Schedule1F1B}


def keep_stage(model):
    model.layers = nn.ModuleList(model.layers[number] for number in pp.part(torch.arange(len(model.layers))))
    if pp.rank > 0:
        model.embed_tokens = None
    if pp.rank < pp.size - 1:
        model.norm = model.lm_head = None
    return model


class ScheduleTrainer(Trainer):
    def __init__(self, args, model):
        end = model.embed_tokens or model.lm_head
        self.tied = end.weight if end and args.tied else None
        self.divisor = 1.0
        super().__init__(args, model)
        stage = PipelineStage(model, pp.rank, pp.size, torch.device("cpu"), group=pp.handle)
        # The loss is already a share of the whole batch's mean, so the schedule must not divide again.
        self.schedule = SCHEDULES[args.schedule](
            stage, args.micro_batches, loss_fn=self.share_of_loss, scale_grads=planted("grad_wrong_divisor:schedule")
        )

    def share_of_loss(self, logits, labels):
        return self.scaler.scale(cross_entropy(logits, labels) / self.divisor)

    def forward_backward(self, inputs, labels):
        self.divisor = replicas.sum((labels != IGNORED).sum()).item() / replicas.size
        losses = []
        with options.autocast(self.args):
            if self.model.embed_tokens:
                self.schedule.step(inputs)
            elif self.model.lm_head:
                self.schedule.step(target=labels, losses=losses)
            else:
                self.schedule.step()
        return sum(loss.item() for loss in losses) / self.scaler.get_scale()

    def reduce_gradients(self):
        if self.args.tied and not planted("tied_grad_not_synced"):
            if self.tied is None:
                pp.sum(torch.zeros(self.args.vocab, self.args.width, dtype=self.args.dtype))
            else:
                self.tied.grad = pp.sum(self.tied.grad)
        super().reduce_gradients()

    def copies(self, parameter):
        return super().copies(parameter) * (2 if parameter is self.tied else 1)


def main():
    flags = llama_model.parser(__doc__)
    flags.add_argument("--schedule", choices=SCHEDULES, default="gpipe")
    args = options.start(flags)
    model = prepare(args, keep_stage(llama_model.Llama(args)))
    ScheduleTrainer(args, model).run(batches.loaded(args, batches.text(args)))


if __name__ == "__main__":
    main()
