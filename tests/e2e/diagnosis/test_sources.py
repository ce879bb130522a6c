"""A finding's line is looked up in the program's own file."""

import html
import linecache
import re
import shlex
import subprocess

from tests.support.harness.run import SHARDCHECK


def line_at(source, offset=0):
    file, _, number = source.rpartition(":")
    return linecache.getline(file, int(number) + offset).strip()


def test_an_extra_all_reduce_is_named_and_not_the_helper_that_all_share(check, tmp_path):
    finding = check("gpt", "", "--tp 2 --fault output_reduced_twice")
    assert line_at(finding["source"], -1) == 'if planted("output_reduced_twice"):'
    assert line_at(finding["code"][1]["source"]).startswith("dist.all_reduce(")
    assert finding["collectives"].count("1 all-reduce (sum) over ranks 0, 1") == 2

    page = (tmp_path / "report.html").read_text()
    assert line_at(finding["source"]) in re.search("<mark>(.*?)</mark>", page)[1]
    assert html.escape(line_at(finding["source"], -1)) in page
    assert "<figcaption>The output of <code>layers.0.attn.out</code>" in page
    assert re.search("Failed</b>: [^<]*the gradients", page) and re.search("Passed</b>: the starting weights", page)
    out = tmp_path / "out"
    text = subprocess.run([SHARDCHECK, "compare", out / "ref", out / "test"], capture_output=True, text=True).stdout
    assert finding["source"] in text
    assert f"| {line_at(finding['source'])}\n" in text


def test_the_lines_of_a_file_that_has_changed_are_not_shown(launcher, tmp_path):
    script = tmp_path / "train.py"
    script.write_bytes(
        b"import sys, torch\r\ntorch.manual_seed(0)\r\nmodel = torch.nn.Linear(4, 4)\r\n"
        b"optimizer = torch.optim.SGD(model.parameters(), 0.1)\r\nfor x in torch.randn(3, 8, 4):\r\n"
        b"\t(model(x).square().mean() * len(sys.argv)).backward()  # <b>\r\n\toptimizer.step()\r\n"
    )
    ref, out = shlex.join([*launcher(1), str(script)]), tmp_path / "out"
    first = [SHARDCHECK, "check", "--steps", "1", "-o", out, "--ref", ref, "--test", f"{ref} twice"]
    text = subprocess.run(first, capture_output=True, text=True).stdout
    assert "6 | (model(x).square().mean() * len(sys.argv)).backward()  # <b>\n" in text
    script.write_text("# another program\n" * 9)
    text = subprocess.run([SHARDCHECK, "compare", out / "ref", out / "test"], capture_output=True, text=True).stdout
    assert "train.py:6" in text
    assert "6 |" not in text


def test_a_parallel_reference_shows_which_all_reduce_is_missing(check):
    finding = check("gpt", "--dp 2", "--dp 2 --fault dp_grad_not_synced")
    _, reference = finding["collectives"].split("In the reference")
    assert line_at(re.search("`(.*?)`", reference)[1]).startswith("bucket = group.sum(")


def test_a_missing_sum_in_backward_points_at_the_layer(check):
    finding = check("mlp", "", "--tp 2 --fault input_grad_not_reduced")
    assert 'planted("input_grad_not_reduced")' in line_at(finding["source"])
    assert finding["collectives"].endswith("none was seen")


def test_a_fault_between_two_modules_lies_in_the_marked_lines(check):
    finding = check("gpt", "", "--tp 2 --fault attention_scale", "--trace", "sketch")
    before = int(finding["source"].rpartition(":")[2]) - finding["code"][0]["from"]
    assert any("attention_scale" in line_at(finding["source"], -back) for back in range(before + 1))
