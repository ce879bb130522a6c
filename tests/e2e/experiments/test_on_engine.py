import json
import math
import re
import subprocess

import pytest

from .commands import SIX, SMALL, analysis, experiments, gap, prose


@pytest.fixture(scope="module")
def six(tmp_path_factory):
    folder = tmp_path_factory.mktemp("six")
    return folder, experiments("-o", folder)


def added(tmp_path, text, *words, **how):
    (tmp_path / "more.txt").write_bytes(text.encode())
    return experiments("-o", tmp_path / "out", "--add", tmp_path / "more.txt", *words, **how)


def test_zero_weights_give_the_logarithms_of_the_padded_sizes(six):
    result = analysis(six[0])["fixed_weights"]
    assert (result["single_final"], result["tp_final"]) == (10.82584, 10.82838)
    assert result["causes"]["vocab_padding"] == pytest.approx(gap(result), abs=2e-6)
    assert "ln 50304 and ln 50432" in prose(six[1])


@pytest.mark.parametrize("name", SIX)
def test_the_gap_is_set_up_and_its_shares_add_up(six, name):
    folder, done = six
    result = analysis(folder)[name]
    assert result["verdict"] == "setup"
    assert list(result["causes"]) == ["vocab_padding", "init_by_layout", "dropout_streams", "reduction_order"]
    assert sum(result["causes"].values()) == pytest.approx(gap(result), abs=1e-12)
    assert abs(result["causes"]["reduction_order"]) < 1e-5
    assert result["causes"]["vocab_padding"] == pytest.approx(math.log(50432 / 50304), rel=0.1)
    assert re.search(rf"{name} +{result['single_final']:.5f} +{result['tp_final']:.5f} ", done.stdout)
    assert f"] {name}_tp " in done.stderr
    for side in ("single", "tp"):
        assert (folder / "scripts" / f"test_{name}_{side}.sh").exists()
        losses = re.findall(r"lm loss value: (\S+)", (folder / "logs" / f"{name}_{side}.log").read_text())
        assert (len(losses), float(losses[-1])) == (4, result[f"{side}_final"])


def test_each_experiment_is_another_model(six):
    assert len({result["single_final"] for result in analysis(six[0]).values()}) == len(SIX)
    assert "The all-reduce is not the cause" in prose(six[1])


def test_analysis_of_its_own_logs_gives_the_same(six):
    assert json.loads(experiments("--analyze", six[0], "--json").stdout)["experiments"] == analysis(six[0])


def test_the_scripts_do_the_same_by_themselves(tmp_path):
    flags = ["--only", "no_layernorm", "--", *SMALL]
    experiments("-o", tmp_path / "direct", *flags)
    experiments("-o", tmp_path / "dry", "--dry-run", *flags)
    assert not list((tmp_path / "dry").rglob("*.log"))
    moved = (tmp_path / "dry").rename(tmp_path / "it's moved")
    subprocess.run([moved / "run_all_softmax_tests.sh"], cwd="/", check=True, capture_output=True)
    direct, scripted = (analysis(folder)["no_layernorm"] for folder in (tmp_path / "direct", moved))
    assert scripted.pop("causes") == pytest.approx(direct.pop("causes"), abs=2e-6)
    assert scripted == direct


def test_added_experiments_get_their_own_causes(tmp_path):
    lines = """
        # padded to 1024 rows in both
        equal: --vocab-size 1024\r
        masks: --vocab-size 1024 --attention-dropout 0.2 --lr 1e-2  # a comment
        faulty: --lr 1e-2 --fault input_grad_not_reduced
    """
    done = added(tmp_path, lines, "--only", "equal", "--only", "masks", "--only", "faulty", "--", *SMALL)
    equal, masks, faulty = analysis(tmp_path / "out").values()
    assert (equal["verdict"], masks["verdict"], faulty["verdict"]) == ("rounding", "setup", "bug")
    assert equal["causes"]["vocab_padding"] == equal["causes"]["init_by_layout"] == 0
    assert masks["causes"]["dropout_streams"] == pytest.approx(gap(masks), abs=2e-6)
    assert abs(gap(masks)) > 1e-5
    assert abs(faulty["causes"]["unexplained"]) > 1e-4
    assert faulty["causes"]["reduction_order"] == 0
    assert "`faulty` shows a bug" in prose(done)


@pytest.mark.parametrize("precision", ["--bf16", "--fp16"])
def test_other_precisions_and_sizes(tmp_path, precision):
    experiments("-o", tmp_path, "--tp", 4, precision, "--only", SIX[0], "--", *SMALL, "--attention-dropout", 0.1)
    result = analysis(tmp_path)[SIX[0]]
    assert result["verdict"] == "setup"
    assert abs(result["causes"]["reduction_order"]) < 1e-3
    assert "unexplained" not in result["causes"]


def test_users_text_stays_text(tmp_path):
    nasty = "$(touch owned) `touch owned`; it's"
    (tmp_path / nasty).write_text("the quick brown fox jumps over the lazy dog. " * 2000)
    lines = f'text: --data-path "{nasty}" --split 8,1,1 --save $(touch${{IFS}}owned)'
    added(tmp_path, lines, "--only", "text", "--dry-run", cwd=tmp_path)
    subprocess.run([tmp_path / "out" / "run_all_softmax_tests.sh"], check=True, capture_output=True)
    assert analysis(tmp_path / "out")["text"]["status"] == "ok"
    assert not list(tmp_path.rglob("owned"))


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("no colon", "no `:`"),
        ("../up: --lr 1", "cannot be a name"),
        ("$(x): --lr 1", "cannot be a name"),
        ("fixed_weights: --lr 1", "already"),
        ("a: --save 'open", "quote"),
        ("a: lr 1", "where a flag should be"),
        ("a: --lr \0", "not text"),
        ("a: --layernorm-epsilon 1.0", "--norm-epsilon"),
        ("a: --num-attention-heads 1", "--num-attention-heads"),
        ("a: --tensor-model-parallel-size 4", "--tp"),
    ],
)
def test_a_bad_line_is_named_before_any_work(tmp_path, line, complaint):
    errors = added(tmp_path, f"fine: --lr 1e-3\n{line}\n", code=2).stderr
    assert complaint in errors
    assert "more.txt:2" in errors
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "words", [["--tp", "3"], ["--tp", "1"], ["--only", "nothing"], ["--bf16", "--fp16"], ["--data-path", "absent"]]
)
def test_a_bad_flag_is_named_before_any_work(tmp_path, words):
    failure = json.loads(experiments("-o", tmp_path / "out", "--json", *words, code=2).stdout)["failure"]
    assert words[0] in failure["message"] + failure["hint"]
    assert not (tmp_path / "out").exists()


def test_a_folder_of_someone_else_is_left_alone(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    assert "did not make" in experiments("-o", tmp_path, code=2).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]
