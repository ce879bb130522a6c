"""Train a GPT-2 with tensor, sequence, data and pipeline parallelism, all written by hand."""

import batches
import options
import torch
import torch.distributed as dist
from faults import planted
from gpt_model import GPT
from groups import dp, is_shard, pp, tp
from training import Trainer, prepare


def parser(description):
    flags = options.parser(description)
    flags.add_argument("--qkv", choices=["blocks", "interleaved", "separate"], default="blocks")
    flags.add_argument("--biases", choices=["random", "zero"], default="random", help="zero also leaves norms at one")
    flags.add_argument("--init", choices=["whole", "sharded"], default="whole", help="sharded draws after cutting")
    flags.add_argument("--alibi", action="store_true", help="instead of learned positions")
    flags.add_argument("--untied", action="store_true")
    flags.add_argument("--dropout", type=float, default=0.0)
    flags.add_argument("--recompute", choices=["reentrant", "non-reentrant"])
    flags.add_argument("--label-smoothing", type=float, default=0.0)
    flags.add_argument("--pad-vocab", type=int, metavar="N", help="pad the vocabulary to a multiple of N x tp")
    flags.add_argument("--draw-padding", action="store_true", help="random padding, which shifts all later draws")
    flags.add_argument("--mask-padding", action="store_true", help="keep the padding out of the softmax")
    flags.add_argument("--fp8", action="store_true", help="round the inputs of column-parallel layers to fp8")
    return flags


class GPTTrainer(Trainer):
    def summed_loss(self, inputs, labels):
        return self.model(inputs, labels).sum()

    def reduce_gradients(self):
        if self.args.sp and not planted("replicated_grad_not_reduced"):
            for parameter in self.parameters:
                if not is_shard(parameter):
                    parameter.grad = tp.sum(parameter.grad)
        super().reduce_gradients()


class PipelineTrainer(GPTTrainer):
    """All micro-batches forward, then all backward."""

    def __init__(self, args, model):
        end = model.embed or model.head
        self.tied = end.weight if end and not args.untied else None
        super().__init__(args, model)

    def receive(self, rows, stage):
        length = self.args.seq // tp.size if self.args.sp else self.args.seq
        x = torch.empty(rows, length, self.args.width, dtype=self.args.dtype)
        dist.recv(x, pp.ranks[stage])
        return x

    def forward_stage(self, tokens, labels, divisor):
        x = tokens if self.model.embed else self.receive(len(tokens), pp.rank - 1).requires_grad_()
        if self.model.head:
            return x, self.loss(x, labels, divisor)
        with options.autocast(self.args):
            y = self.model(x, labels)
        dist.send(y.detach(), pp.ranks[pp.rank + 1])
        return x, y

    def backward_stage(self, x, y):
        if self.model.head:
            self.scaler.scale(y).backward()
        else:
            gradient = self.receive(len(y), pp.rank + 1)
            y.backward(gradient / self.args.micro_batches if planted("stage_grad_rescaled") else gradient)
        if not self.model.embed:
            dist.send(x.grad, pp.ranks[pp.rank - 1])

    def forward_backward(self, inputs, labels):
        passes = [self.forward_stage(*micro_batch) for micro_batch in self.micro_batches(inputs, labels)]
        for x, y in passes:
            self.backward_stage(x, y)
        return sum(loss.item() for _, loss in passes) if self.model.head else 0.0

    def reduce_gradients(self):
        if self.tied is not None and not planted("tied_grad_not_synced"):
            other_end = pp.ranks[pp.size - 1 - pp.rank]
            theirs = torch.empty_like(self.tied.grad)
            sending = dist.isend(self.tied.grad, other_end)
            dist.recv(theirs, other_end)
            sending.wait()
            self.tied.grad += theirs
        super().reduce_gradients()

    def copies(self, parameter):
        return super().copies(parameter) * (2 if parameter is self.tied else 1)


def main():
    args = options.start(parser(__doc__))
    model = prepare(args, GPT(args))
    torch.manual_seed(args.seed + 1 + dp.rank + dp.size * pp.rank)  # for dropout
    trainer = PipelineTrainer if pp.size > 1 else GPTTrainer
    trainer(args, model).run(batches.indexed(args, batches.text(args)))


if __name__ == "__main__":
    main()
