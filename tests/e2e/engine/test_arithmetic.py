"""The engine against PyTorch, its layouts against one rank, and the exact mode."""

import math

import pytest
import torch

from tests.e2e.engine import torch_gpt
from tests.e2e.engine.runs import NO_DROPOUT, distance, record, train

# Adam's epsilon is large because the gradient of a key's bias is pure rounding, which Adam would magnify.
JOB = (
    "--hidden-size 32 --seq-length 24 --vocab-size 90 --make-vocab-size-divisible-by 96 --global-batch-size 12 "
    "--init-method-std 0.1 --init-bias-std 0.1 --eod-mask-loss --train-iters 3 --lr 0.01 --lr-decay-style constant "
    "--weight-decay 0.1 --adam-eps 1e-6 --clip-grad 0.3 --use-cpu-initialization"
)
AS_ONE_RANK = "--without vocab_padding --without init_by_layout --without dropout_streams"

VARIANTS = {
    "plain": ("", {}),
    "rms_norm": ("--normalization RMSNorm --disable-bias-linear", {"normalization": "RMSNorm"}),
    "no_norm": ("--normalization None", {"normalization": "None"}),
    "no_softmax": ("--linear-attention", {"linear_attention": True}),
    "no_layers": ("--num-layers 0", {"layers": 0}),
    "alibi": ("--position-embedding-type alibi", {"positions": "alibi"}),
    "smoothing": ("--label-smoothing 0.1 --untie-embeddings-and-output-weights", {"label_smoothing": 0.1}),
    "several_bands": ("--seq-length 150 --global-batch-size 2 mb 2 --threads 3", {}),
    "long_sum": ("--vocab-size 9001 --global-batch-size 3 --threads 3", {}),
    "sgd": ("--optimizer sgd", {}),
}


def replay(run, model, sgd=False):
    """Trains PyTorch's model from the run's first weights on its batches, and yields what should be in its trace."""
    weights = {
        name: w.double().clone().requires_grad_()
        for (step, phase, name), w in run.tensors.items()
        if (step, phase) == (1, "weight")
    }
    groups = torch_gpt.decay_groups(weights, 0.1)
    optimizer = torch.optim.SGD(groups, 0.01, momentum=0.9) if sgd else torch.optim.AdamW(groups, 0.01, eps=1e-6)
    for step in (1, 2, 3):
        optimizer.zero_grad()
        loss = torch_gpt.loss(model, weights, run.batches[step, "input"], run.batches[step, "label"])
        loss.backward()
        yield (step, "loss", ""), run.losses[step - 1], loss.detach()
        yield (step, "norm", ""), run.grad_norms[step - 1], torch.nn.utils.clip_grad_norm_(weights.values(), 0.3)
        for name, weight in weights.items():
            yield (step, "grad", name), run.tensors[step, "grad", name], weight.grad
        optimizer.step()
        for name, weight in weights.items():
            yield (step, "update", name), run.tensors[step + 1, "weight", name], weight.detach()


@pytest.mark.parametrize("variant", VARIANTS)
def test_fp64_agrees_with_pytorch(variant, tmp_path):
    flags, changes = VARIANTS[variant]
    run = record(f"{JOB} {NO_DROPOUT} --fp64 mb 3 {flags}", tmp_path / "run")
    assert (run.batches[1, "label"] == -100).any() and run.grad_norms[0] > 0.3
    model = torch_gpt.Architecture(**{"layers": 2, "heads": 8, **changes})
    for what, ours, theirs in replay(run, model, sgd=variant == "sgd"):
        assert distance(ours, theirs) < 1e-10, what


@pytest.mark.parametrize(
    ("precision", "least", "most"),
    [("", 1e-8, 5e-6), ("--bf16", 2e-3, 5e-2), ("--fp16 --loss-scale 1024", 2e-4, 6e-3)],
)
def test_each_precision_is_as_far_from_pytorch_as_its_rounding(precision, least, most, tmp_path):
    run = record(f"{JOB} {NO_DROPOUT} mb 3 {precision}", tmp_path / "run")
    errors = [
        distance(ours, theirs)
        for (step, phase, _), ours, theirs in replay(run, torch_gpt.Architecture(2, 8))
        if (step, phase) == (1, "grad")
    ]
    assert least < max(errors) < most


LAYOUTS = [
    "tp 2",
    "tp 4 --collective tree",
    "tp 8 mb 4",
    "tp 2 sp mb 2",
    "tp 8 sp --collective tree",
    "dp 3 mb 2",
    "dp 6 --collective tree",
    "dp 3 zero",
    "tp 2 sp dp 2 zero mb 3",
    "tp 4 sp dp 3 --exact",
    "mb 12 --threads 4",
]


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    return record(f"{JOB} --fp64 --label-smoothing 0.1 mb 1", tmp_path_factory.mktemp("one") / "run")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_agrees_with_one_rank(layout, one_rank, tmp_path):
    """Dropout is on, and the vocabulary is padded further at each TP size, so this tests `--without` too."""
    run = record(f"{JOB} --fp64 --label-smoothing 0.1 {AS_ONE_RANK} {layout}", tmp_path / "run")
    assert distance(run.losses + run.grad_norms, one_rank.losses + one_rank.grad_norms) < 1e-10
    assert run.tensors.keys() == one_rank.tensors.keys()
    for key, reference in one_rank.tensors.items():
        assert distance(run.tensors[key][: len(reference)], reference) < 1e-10, key


def test_three_ranks_agree_with_one():
    job = f"{JOB} --fp64 --hidden-size 36 --num-attention-heads 6 --position-embedding-type alibi {AS_ONE_RANK}"
    reference = train(job)["losses"]
    for layout in ("tp 3", "tp 3 sp", "tp 6 sp --collective tree"):
        assert distance(train(f"{job} {layout}")["losses"], reference) < 1e-10


@pytest.mark.parametrize("cause", ["vocab_padding", "init_by_layout", "dropout_streams"])
@pytest.mark.parametrize("start", ["", "--use-cpu-initialization"])
def test_each_cause_alone_moves_the_loss_and_is_nothing_to_one_rank(cause, start):
    job = f"--fp64 --vocab-size 300 --train-iters 1 {start}"
    reference = train(job)
    assert train(f"{job} --without {cause}") == reference
    assert distance(train(f"{job} tp 2 {AS_ONE_RANK}")["losses"], reference["losses"]) < 1e-12
    others = AS_ONE_RANK.replace(f"--without {cause}", "")
    assert distance(train(f"{job} tp 2 {others}")["losses"], reference["losses"]) > 1e-7


def test_the_gradient_under_dropout_is_the_slope_of_the_loss(tmp_path):
    """No oracle shares the masks. But doubling `--init-bias-std` doubles every bias and leaves the masks alone."""
    job = f"{JOB} --fp64 --hidden-dropout 0.2 --attention-dropout 0.3 --clip-grad 0 --train-iters 1 tp 2"
    run = record(f"{job} --init-bias-std 0.125", tmp_path / "run")
    biases = [name for step, phase, name in run.tensors if phase == "grad" and name.endswith("bias")]
    slope = sum(run.tensors[1, "grad", name] @ run.tensors[1, "weight", name] for name in biases)
    above, below = (train(f"{job} --init-bias-std {0.125 * factor}")["losses"][0] for factor in (1.002, 0.998))
    assert (above - below) / 0.004 == pytest.approx(float(slope), rel=1e-3)


@pytest.mark.parametrize("precision", ["", "--bf16", "--fp16 --loss-scale 256"])
def test_exact_runs_are_bit_identical(precision, tmp_path):
    job = f"{JOB} --vocab-size 1000 --global-batch-size 6 mb 2 --without dropout_streams {precision}"

    def run(tp, more):
        flags = f"{job} tp {tp} --make-vocab-size-divisible-by {1024 // tp} {more}"
        return record(flags, tmp_path / f"{tp}{more.replace(' ', '')}")

    reference = run(1, "--exact --threads 1")
    for tp, more in [(1, "--threads 3"), (2, ""), (4, ""), (8, ""), (4, "sp"), (2, "sp dp 3 zero")]:
        test = run(tp, f"--exact {more}")
        assert (test.losses, test.grad_norms) == (reference.losses, reference.grad_norms)
        for key, tensor in reference.tensors.items():
            assert torch.equal(test.tensors[key].view(torch.uint8), tensor.view(torch.uint8)), (tp, more, key)
    assert run(1, "").grad_norms != run(2, "").grad_norms


def test_exact_runs_agree_over_the_whole_vocabulary():
    job = f"{NO_DROPOUT} --use-cpu-initialization --num-layers 1 --num-attention-heads 4 --train-iters 2 --exact"
    runs = [train(f"{job} tp {tp} --make-vocab-size-divisible-by {512 // tp}") for tp in (1, 2, 4)]
    assert runs[0] == runs[1] == runs[2]


def test_ring_and_tree_round_differently_and_each_the_same_every_time():
    ring, tree = (f"{JOB} --bf16 tp 8 --collective {order}" for order in ("ring", "tree"))
    assert train(ring) == train(ring) != train(tree) == train(tree)


@pytest.mark.parametrize("tp", [1, 2])
def test_zero_weights_give_the_logarithm_of_the_padded_vocabulary(tp):
    run = train(f"--num-layers 1 --init-method-std 0 --lr 1e-10 --train-iters 1 tp {tp}")
    assert run["validation"][-1] == pytest.approx(math.log({1: 50304, 2: 50432}[tp]), abs=1e-6)
