"""Ways to hold the same values in memory. Each gives a tensor that equals the one that it is given."""

import random

import torch
from torch.utils._pytree import tree_map_only


class Tagged(torch.Tensor):
    """As torchvision's images, whose class follows them through operations."""


class Fussy(torch.Tensor):
    """A subclass whose own code must not run on our account."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        raise AssertionError(f"{function} ran the subclass's code")


class Wrapped(torch.Tensor):
    """Keeps its values in another tensor, as torchao's weights do until FSDP gathers them."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, content):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, content.shape, content.stride(), dtype=content.dtype)
        wrapper.content = content
        return wrapper

    def __tensor_flatten__(self):
        return ["content"], None

    @staticmethod
    def __tensor_unflatten__(held, *_):
        return Wrapped(held["content"])

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda wrapper: wrapper.content, (args, kwargs or {}))
        result = function(*args, **kwargs)
        return cls(result) if function is torch.ops.aten.detach.default else result


def strided(tensor, chance: random.Random, gaps=True):
    """The axes in any order, with gaps, from an offset, and with any stride along an axis of one."""
    strides, reach = [0] * tensor.dim(), 1
    for axis in chance.sample(range(tensor.dim()), tensor.dim()):
        size = tensor.shape[axis]
        strides[axis] = chance.randrange(12) if size == 1 else reach * (chance.choice((1, 1, 2)) if gaps else 1)
        reach = max(reach, strides[axis] * size) if size > 1 else reach
    offset = chance.randrange(4)
    held = torch.zeros(offset + reach, dtype=tensor.dtype).as_strided(tensor.shape, strides, offset)
    held.detach().as_strided(tensor.shape, [stride or 1 for stride in strides], offset).copy_(tensor.detach())
    return held


def flagged(tensor):
    """Its memory holds the conjugate or the negative, and a flag says so."""
    return tensor.conj().resolve_conj().conj() if tensor.is_complex() else torch._neg_view(-tensor)
