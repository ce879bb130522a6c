"""Train a GPT whose MLPs are mixtures of experts. `--ep` spreads the experts over that many data-parallel ranks."""

import batches
import gpt
import options
import torch
import torch.nn.functional as F
from exchanges import all_to_all
from faults import planted
from gpt_model import GPT
from groups import ep, expert_replicas, replicas, tp
from options import widen
from torch import nn
from training import prepare


class Mixture(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.top_k, self.balance_coefficient = args.top_k, args.balance_coefficient
        self.own_load = args.own_load
        self.router = nn.Linear(args.width, args.experts, bias=False)
        experts = [
            nn.Sequential(nn.Linear(args.width, args.width), nn.GELU(), nn.Linear(args.width, args.width))
            for _ in range(args.experts)
        ]
        count = args.experts // ep.size
        first = 0 if planted("wrong_slice_loaded:experts") else ep.rank * count
        self.experts = nn.ModuleList(experts[first : first + count])
        self.balance_losses = []

    def route(self, tokens):
        probabilities = widen(self.router(tokens)).softmax(-1)
        scores = probabilities.detach().clone()
        if planted("expert_out_of_reach") and ep.rank > 0:
            scores[:, 0] = 0
        chosen = scores.topk(self.top_k).indices
        counts = torch.bincount(chosen.flatten(), minlength=scores.shape[1])
        load = (counts if self.own_load else replicas.sum(counts)).to(scores.dtype)
        balance = len(load) * (load / load.sum() * probabilities.mean(0)).sum()
        self.balance_losses.append(self.balance_coefficient * balance)
        return chosen, probabilities.gather(1, chosen), counts

    def run_experts(self, tokens, counts):
        """Send tokens, sorted by expert, to the ranks that hold those experts, and fetch the results."""
        counts = counts.view(ep.size, -1)
        arriving = ep.gather(counts[None])[:, ep.rank]  # (source rank, local expert)
        sent, received = counts.sum(1).tolist(), arriving.sum(1).tolist()
        tokens = all_to_all(tokens, ep, sent, received)
        owners = torch.arange(len(self.experts)).repeat(ep.size).repeat_interleave(arriving.flatten())
        if planted("exchange_wrong_axis:experts"):
            owners = owners.sort().values
        results = torch.cat([expert(tokens[owners == number]) for number, expert in enumerate(self.experts)])
        return all_to_all(results[owners.argsort(stable=True).argsort()], ep, received, sent)

    def forward(self, x):
        tokens = x.flatten(0, 1)
        chosen, weights, counts = self.route(tokens)
        order = chosen.flatten().argsort(stable=True)
        results = self.run_experts(F.embedding(order // self.top_k, tokens), counts)[order.argsort()]
        mixed = (results.unflatten(0, (-1, self.top_k)) * weights[..., None]).sum(1)
        return mixed.to(results.dtype).view_as(x)


class MixtureTrainer(gpt.GPTTrainer):
    def __init__(self, args, model):
        self.experts = {p for layer in model.layers for p in layer.mlp.experts.parameters()}
        super().__init__(args, model)

    def loss(self, inputs, labels, divisor):
        loss = super().loss(inputs, labels, divisor)
        balance = sum(layer.mlp.balance_losses.pop() for layer in self.model.layers) / self.args.micro_batches
        return loss + (balance / replicas.size if planted("aux_loss_scale") else balance)

    def reduce_gradients(self):
        self.average([p for p in self.parameters if p not in self.experts], replicas, replicas.size)
        divisor = expert_replicas.size if planted("expert_grad_scale") else replicas.size
        self.average([p for p in self.parameters if p in self.experts], expert_replicas, divisor)

    def copies(self, parameter):
        return expert_replicas.size * tp.size if parameter in self.experts else super().copies(parameter)


def main():
    flags = gpt.parser(__doc__)
    flags.add_argument("--ep", type=int, default=1)
    flags.add_argument("--experts", type=int, default=4)
    flags.add_argument("--top-k", type=int, default=2)
    flags.add_argument("--balance-coefficient", type=float, default=0.05)
    flags.add_argument("--own-load", action="store_true", help="balance each rank's tokens by themselves")
    args = options.start(flags)
    ep.join(args.ep, args.tp)
    expert_replicas.join(args.dp // args.ep, args.tp * args.ep)
    MixtureTrainer(args, prepare(args, GPT(args, Mixture))).run(batches.indexed(args, batches.text(args)))


if __name__ == "__main__":
    main()
