"""The capture reads and writes any tensor, however it lies in memory, and no program fails for it."""

import ctypes
import random
import weakref
from pathlib import Path

import pytest
import torch

from shardcheck.pytorch import tensors
from shardcheck.pytorch.record import Host
from tests.e2e.capture.layouts import Fussy, Tagged, Wrapped, flagged, strided

SIGNED = [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.complex64, torch.complex128]
NAMED = ("float8_e4m3fn", "float8_e5m2", "uint16", "uint32", "int64", "int32", "int16", "int8", "uint8", "bool")
TYPES = SIGNED + [getattr(torch, name) for name in NAMED if hasattr(torch, name)]
KINDS = [lambda t: t, lambda t: torch.nn.Parameter(t, False), Wrapped, lambda t: t.as_subclass(Tagged)]
KINDS += [lambda t: t.as_subclass(Fussy)]


def numbers(tensor):
    """By PyTorch's own reading of each element."""
    with torch._C.DisableTorchFunctionSubclass():
        plain = vars(tensor).get("content", tensor).detach()
        flat = plain.to(torch.complex128 if plain.is_complex() else torch.float64).resolve_conj().resolve_neg()
        values = flat.flatten().tolist()
    return [part for value in values for part in ((value.real, value.imag) if plain.is_complex() else (value,))]


def drawn(chance, shape, dtype):
    """Small whole numbers, which every type holds."""
    source = torch.Generator().manual_seed(chance.getrandbits(32))
    real, imaginary = torch.randint(8, (2, *shape), generator=source).double()
    return (torch.complex(real, imaginary) if dtype.is_complex else real).to(dtype)


def any_tensor(chance):
    shape = [
        chance.choice((1, 1, 2, 3, 5, 0) if chance.random() < 0.2 else (1, 2, 3)) for _ in range(chance.randrange(5))
    ]
    shape += [1] * 6 * (chance.random() < 0.1)
    dtype = chance.choice(TYPES)
    tensor = drawn(chance, shape, dtype)
    form = chance.choice(("dense", "strided", "strided", "expanded", "windows", "flagged", "inference"))
    if form == "expanded":
        tensor = tensor.expand(3, *shape)
    elif form == "windows":
        tensor = drawn(chance, [7], dtype).unfold(0, 3, chance.choice((1, 2)))
    elif form == "inference":
        with torch.inference_mode():
            return tensor.clone()
    elif form != "dense":
        tensor = strided(tensor, chance)
        tensor = flagged(tensor) if form == "flagged" and dtype in SIGNED else tensor
    return chance.choice(KINDS)(tensor)


@pytest.mark.parametrize("seed", range(4))
def test_any_tensor_is_read_and_written_value_for_value(seed):
    chance = random.Random(seed)
    for _ in range(400):
        tensor = any_tensor(chance)
        before = numbers(tensor)
        assert tensors.has_values(tensor)
        host = Host(tensor).values
        memory = bytearray(ctypes.string_at(host.data_ptr(), host.numel() * host.element_size()))
        assert (torch.frombuffer(memory, dtype=host.dtype).double().tolist() if memory else []) == before
        assert tensors.same(tensors.sample(tensor), tensors.sample(tensor))
        mark = tensors.fingerprint(tensor)
        assert mark == tensors.fingerprint(tensors.local(tensor).flatten().clone())
        tensors.overwrite(tensor, host)
        assert numbers(tensor) == before

        new = drawn(chance, [len(before)], host.dtype)
        tensors.overwrite(tensor, new)
        assert numbers(tensor) == numbers(new)
        assert (tensors.fingerprint(tensor) == mark) == (numbers(new) == before)


def test_writing_changes_no_neighbour_and_no_version():
    chance = random.Random(0)
    for _ in range(200):
        tensor = strided(drawn(chance, [chance.choice((1, 2, 3)) for _ in range(3)], torch.float32), chance)
        memory, version = tensor.as_strided([tensor.untyped_storage().nbytes() // 4], [1], 0), tensor._version
        tensors.overwrite(tensor, torch.ones(tensor.numel()))
        assert (memory.sum(), tensor._version) == (tensor.numel(), version)


def with_storage(tensor, size):
    tensor.untyped_storage().resize_(size)
    return tensor


UNREADABLE = {
    "freed": lambda: with_storage(torch.ones(4, 4), 0),
    "shrunk": lambda: with_storage(torch.ones(4, 4), 60),
    "shrunk view": lambda: with_storage(torch.ones(4, 4)[:, 3], 60),
    "freed inside": lambda: Wrapped(with_storage(torch.ones(4), 0)),
    "zeros with no memory": lambda: torch._efficientzerotensor(4),
    "meta": lambda: torch.ones(4, device="meta"),
    "lazy": torch.nn.UninitializedParameter,
    "bits": lambda: torch.zeros(4, dtype=torch.uint8).view(torch.bits8),
    "compressed rows": lambda: torch.eye(4).to_sparse_csr(),
    "vast and sparse": lambda: torch.sparse_coo_tensor([[0], [0]], [1.0], (1 << 20, 1 << 20), check_invariants=True),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", UNREADABLE)
def test_a_tensor_without_values_is_left_alone(name):
    tensor = UNREADABLE[name]()
    assert (tensors.has_values(tensor), tensors.fingerprint(tensor)) == (False, ())
    assert tensors.first_floating([tensor]) is None
    tensors.overwrite(tensor, torch.ones(4))
    with pytest.raises(ValueError, match="no values"):
        Host(tensor)


def test_objects_that_fail_when_asked_are_passed_over():
    class Closed(dict):
        def items(self):
            raise OSError("the file is closed")

    held = [weakref.proxy(torch.nn.Identity()), Closed(), torch.ones(1)]
    assert [path for path, _ in tensors.walk(held)] == [path for path, _ in tensors.returned(held)] == ["2"]


LAID_OUT = f"""
    sys.path.append({str(Path(__file__).parent)!r})
    import random
    from layouts import Tagged, Wrapped, strided
    chance = random.Random(SEED)

    class Moved(torch.autograd.Function):
        forward = staticmethod(lambda _, x: strided(x, chance))
        backward = staticmethod(lambda _, gradient: strided(gradient, chance))

    model = network().to(torch.TYPE).insert(2, nn.Conv1d(6, 6, 3, padding=1, groups=6, dtype=torch.TYPE))
    if SEED:
        for module in [*model[1].children(), *model[:-1]]:
            module.register_forward_hook(lambda _, __, out: Moved.apply(out.as_subclass(torch.Tensor)))
        model[0].register_forward_hook(lambda _, __, out: out.as_subclass(Tagged))
        for weight in model.parameters():
            weight.data = strided(weight, chance)
            weight.register_post_accumulate_grad_hook(lambda w: setattr(w, "grad", strided(w.grad, chance)))
        model[3].up.weight = nn.Parameter(Wrapped(model[3].up.weight.detach()))
    model[1].gate.weight.register_hook(lambda gradient: gradient * FACTOR)
    train(model)
"""


def laid_out(seed, dtype, factor=1):
    return LAID_OUT.replace("SEED", str(seed)).replace("TYPE", dtype).replace("FACTOR", str(factor))


@pytest.mark.parametrize(("seed", "dtype", "factor"), [(1, "float32", 1), (2, "bfloat16", 1), (3, "float64", 1.01)])
def test_the_layout_of_weights_activations_and_gradients_changes_no_verdict(bench, seed, dtype, factor):
    verdict = bench.check(laid_out(0, dtype), laid_out(seed, dtype, factor), ranks=1)
    found = [(finding["tensor"], verdict["verdict"]) for finding in verdict["findings"][:1]]
    assert found == ([] if factor == 1 else [("1.gate.weight", "bug")])
    assert "fault in shardcheck" not in str(verdict)


AWKWARD = """
    import weakref
    gone = weakref.proxy(nn.Identity())

    class PerSample(nn.Module):
        def __init__(self):
            super().__init__()
            self.mix = nn.Linear(16, 16)
        def forward(self, x):
            def one(row, target):
                return F.relu(row) * F.mse_loss(row, target) * row.topk(2)[0].sum()
            return torch.vmap(one)(self.mix(x), x.detach())

    model = network().insert(2, PerSample())
    train(model)
"""


def test_transformed_tensors_and_dead_references_break_no_run(bench):
    verdict = bench.check(AWKWARD, AWKWARD, ranks=1)
    assert verdict["verdict"] == "rounding"
    assert "fault in shardcheck" not in str(verdict)


def test_an_optimizer_that_holds_fsdps_gathered_weights_is_found(bench):
    probed = """
        from torch.distributed.fsdp import fully_shard
        model, average = network(), list
        if WORLD > 1:
            fully_shard(model[1]), fully_shard(model)
        model(next(batches())[0])
        train(model)
    """
    assert bench.check(probed, probed)["verdict"] in ("bug", "setup")
