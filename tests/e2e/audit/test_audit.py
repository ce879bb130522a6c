"""`shardcheck audit` on real programs: faults are found with no reference, and what is meant is no bug."""

import json
import re
import shutil
from pathlib import Path

import pytest

import shardcheck
from tests.e2e.commands.test_nodes import LOOPBACK, free_port
from tests.e2e.commands.tool import ENGINE, failure, line, report, run, start
from tests.support.harness.case import Shape
from tests.support.harness.cases import BY_ID

PROGRAM = Path(__file__).parent / "program.py"
REGRESSION = Path(__file__).parent / "regression.py"
DEALT = Path(__file__).parent / "dealt.py"
PROBES = ["copies", "gradient", "update", "dealing", "leaks", "repeat"]


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def audit(launcher):
    return lambda styles, ranks=1, *flags: report("audit", *flags, "--", *launcher(ranks), PROGRAM, *styles.split())


def source_of(finding):
    path, _, number = finding["source"].rpartition(":")
    return Path(path).read_text().splitlines()[int(number) - 1]


def outcomes(document):
    assert [probe["name"] for probe in document["probes"]] == PROBES
    return {probe["name"]: probe["outcome"] for probe in document["probes"]}


@pytest.mark.parametrize(
    "name",
    [
        "gpt-tp2-input_grad_not_reduced",
        "mlp-tp2-bias_added_n_times",
        "gpt-pp2-stage_grad_rescaled",
        "gpt-zero2-grad_norm_partial",
    ],
)
def test_a_planted_fault_is_found_and_placed(name, launcher):
    case, shape = BY_ID[name], Shape(width=32)
    document = report("audit", "--", *case.test.command(launcher, *shape.flags()))
    first = document["findings"][0]
    assert (document["verdict"], first["kind"]) == ("bug", case.kind), document["summary"]
    assert case.accepts_place(first["phase"], first["tensor"], shape)


def test_a_gradient_that_the_step_sums_is_no_fault_of_the_formula(launcher):
    document = report("audit", "--", *BY_ID["llama-sp2-healthy"].test.command(launcher, *Shape(width=32).flags()))
    assert document["verdict"] == "consistent", document["summary"]


@pytest.mark.parametrize(
    ("styles", "ranks"),
    [
        ("detach straight_through dropout frozen_by_no_grad", 1),
        ("rounding_function reversal injected_loss", 1),
        ("capacity moves_a_weight", 1),
        ("prefix nesterov through_lists", 1),
        ("autoencoder", 1),
        ("bidirectional batch_norm sum bf16", 2),
    ],
)
def test_what_is_meant_is_consistent(styles, ranks, audit):
    document = audit(styles, ranks)
    assert document["verdict"] == "consistent", document["summary"]
    assert outcomes(document)["gradient"] == outcomes(document)["repeat"] == "passed"


@pytest.mark.parametrize(
    ("styles", "ranks", "words"),
    [
        ("hook", 1, "a hook may change gradients"),
        ("opponents", 1, "several backward calls"),
        ("shared_memory", 1, "otherwise than the formula"),  # each of the two gets both updates
        ("gumbel", 1, "cannot be followed"),
        ("mask_gradient", 1, "edits the gradient of `head.weight`"),
        ("wrong_kernel", 1, "the backward of `Tanh`"),
        ("summed_ranks", 2, "mean losses are added up"),
        ("uneven", 2, "each rank divides by its own count"),
        ("unseeded", 2, "cannot be replayed"),
        ("one_step", 1, "needs two steps"),
    ],
)
def test_what_may_be_meant_or_cannot_be_tested_is_inconclusive(styles, ranks, words, audit):
    document = audit(styles, ranks)
    assert document["verdict"] == "inconclusive" and words in document["summary"], document["summary"]


@pytest.mark.parametrize(
    ("styles", "ranks", "probe", "tensor", "words", "code"),
    [
        ("peek long", 1, "leaks", "attention", "later tokens", "dot_product_attention"),
        ("packed_leak own_loss", 1, "leaks", "attention", "documents see each other", "dot_product_attention"),
        ("runs_over_rows", 1, "leaks", "attention.qkv", "sees another row", "self.qkv(x)"),
        ("never_cleared", 1, "gradient", "gradients", "the step before", "optimizer.step()"),
        ("same_rows", 2, "copies", "input", "the same samples", "wrapped(tokens"),
    ],
)
def test_a_fault_fails_its_probe(styles, ranks, probe, tensor, words, code, audit):
    document = audit(styles, ranks)
    assert document["verdict"] == "bug" and words in document["summary"], document["summary"]
    assert document["findings"][0]["tensor"] == tensor and outcomes(document)[probe] == "failed"
    assert code in source_of(document["findings"][0])


@pytest.mark.parametrize(
    ("styles", "ranks", "verdict", "words"),
    [
        ("teacher two_losses", 1, "consistent", ""),
        ("turns halved sizes", 1, "consistent", ""),
        ("turns never_cleared", 1, "bug", "still holds that of its last step"),
        ("undivided", 1, "bug", "2 micro-batches are added up"),
        ("undivided tasks", 1, "consistent", ""),
        ("undivided views", 1, "consistent", ""),
        ("unreduced", 2, "bug", "`shift` starts equal"),
        ("local", 2, "consistent", ""),
        ("clears", 1, "bug", "cleared between the micro-batches"),
        ("adds_by_hand", 1, "inconclusive", "edits the gradient"),
        ("clips_each", 1, "inconclusive", "clipped after each micro-batch"),
        ("clips_first", 2, "inconclusive", "the clip acts at 0.01"),
    ],
)
def test_a_model_that_returns_its_loss(styles, ranks, verdict, words, launcher):
    document = report("audit", "--", *launcher(ranks), REGRESSION, *styles.split())
    assert document["verdict"] == verdict and words in document["summary"], document["summary"]


@pytest.mark.parametrize(
    ("style", "verdict", "outcome", "words"),
    [
        ("", "consistent", "passed", "6 rows of 3 micro-batches got the same gradient"),
        ("counted_before", "consistent", "passed", "6 rows of 3 micro-batches got the same gradient"),
        ("means", "bug", "failed", "divides by its own count of labels"),
        ("means widths", "bug", "failed", "a token's weight depends on where it was dealt"),
        ("widths", "consistent", "passed", "the same weight in all 3 parts"),
        ("along_the_batch one_part", "bug", "failed", "another place of its batch, first in `positions`"),
        ("last_undivided", "inconclusive", "failed", "a row counts 3 times as much"),
        ("root", "consistent", "not applicable", "a loss over a whole batch"),
        ("contrastive", "consistent", "not applicable", "depends on more than that row"),
        ("batch_norm", "consistent", "not applicable", "depends on more than that row"),
        ("drawn", "consistent", "not applicable", "depends on more than that row"),
        ("memory", "consistent", "not applicable", "depends on more than that row"),
        ("sorted", "consistent", "not applicable", "no rows were dealt"),  # it fails on rows in another order
    ],
)
def test_rows_are_dealt_again(style, verdict, outcome, words, launcher):
    document = report("audit", "--", *launcher(1), DEALT, *style.split())
    assert (document["verdict"], outcomes(document)["dealing"]) == (verdict, outcome), document["summary"]
    assert words in document["probes"][3]["text"]


def test_slopes_below_the_rounding_of_the_loss_are_measured_or_left_out(launcher):
    document = report("audit", "--directions", 7, "--", *launcher(1), REGRESSION)
    assert document["verdict"] == "consistent", document["summary"]
    limit, tested = re.search(r"within (.*)%, in (\d) directions", document["probes"][1]["text"]).groups()
    assert float(limit) < 1 and tested == "5"  # all but the two of `faint`


def test_the_function_guards_files_and_gives_every_report(launcher):
    verdict = shardcheck.audit([*launcher(1), PROGRAM, "save"], output="out")
    assert verdict and verdict.verdict == "consistent" and not Path("model.pt").exists()
    assert [probe.name for probe in verdict.probes] == PROBES
    assert "cannot see" in str(verdict) and 'failures="0"' in verdict.report("junit")
    assert all("CONSISTENT" in verdict.report(form) for form in ("text", "html", "markdown"))
    assert "record of an audit" in failure("compare", "out", "out")["message"]
    index = Path("out/rank0.jsonl")
    index.write_text(index.read_text().replace('"slope": ', '"slope": 1', 1))
    assert "corrupt" in failure("show", "out")["message"]


@pytest.mark.parametrize("folders", [["shared", "shared"], ["one", "other"]])
def test_a_writer_for_each_rank(folders, launcher):
    variables = LOOPBACK | {"MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    tasks = [
        start(
            "audit",
            "--json",
            "-o",
            folder,
            "--",
            *launcher(1),
            PROGRAM,
            env=variables | {"RANK": str(rank)},
            stderr=None,
        )
        for rank, folder in enumerate(folders)
    ]
    documents = [json.loads(task.communicate(timeout=200)[0]) for task in tasks]
    if folders[0] == "one":
        assert all("shardcheck show" in document["failure"]["hint"] for document in documents)
        shutil.copy("other/rank1.jsonl", "one")
        documents = [report("show", "one")]
    assert all(set(outcomes(document).values()) == {"passed"} for document in documents)


def test_bad_calls():
    assert "after `--`" in failure("audit", "python", "train.py")["message"]
    assert "--directions" in failure("audit", "--directions", 1, "--", "true")["message"]
    assert "only PyTorch" in failure("audit", "--", ENGINE)["message"]
    assert run("audit", "--", line("false", "now")).returncode == 2
