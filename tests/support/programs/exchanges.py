"""Collectives that autograd can pass through. Each names what it does forward, then backward."""

import torch


class Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, forward, backward):
        ctx.exchange = backward
        return forward(x)

    @staticmethod
    def backward(ctx, gradient):
        return ctx.exchange(gradient), None, None


def exchange(x, group, forward, backward):
    return x if group.size == 1 else Exchange.apply(x, forward, backward)


def copy_to(x, group):
    return exchange(x, group, torch.clone, group.sum)


def sum_over(x, group):
    return exchange(x, group, group.sum, torch.clone)


def gather(x, group, dim):
    return exchange(x, group, lambda x: group.gather(x, dim), lambda g: group.sum_part(g, dim))


def sum_and_scatter(x, group, dim):
    return exchange(x, group, lambda x: group.sum_part(x, dim), lambda g: group.gather(g, dim))


def all_to_all(x, group, sent, received):
    return exchange(
        x, group, lambda x: group.all_to_all(x, sent, received), lambda g: group.all_to_all(g, received, sent)
    )
