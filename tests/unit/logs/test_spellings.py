"""The ways in which people write steps, losses, blanks and two runs, each with the values that were meant."""

import json

import pytest

from tests.unit.logs.support import judge, read, refusal, run, steps

STEPS = list(range(1, 9))
LOSS = [10.81234, 10.21876, 9.74411, 9.30127, 9.01893, 8.80412, 8.61077, 8.49935]
NORM = [4.0542, 3.9305, 3.5253, 3.4767, 2.7658, 2.409, 2.6374, 2.1633]
HEALTHY = [round(loss + 1e-5 * (k % 3 - 1), 5) for k, loss in enumerate(LOSS)]
FAULTY = [round(loss + 0.3 * min(k, 2), 5) for k, loss in enumerate(LOSS)]


def lines(template, *columns, head=""):
    """Fill `{0}` with the step, and the next places with the columns."""
    return head + "".join(template.format(*row) + "\n" for row in zip(STEPS, *columns, strict=False))


def times(factor, values):
    return [round(factor * value, 6) for value in values]


def joined(separator, values):
    return separator.join(map(str, values))


def losses(*words):
    return [(step, loss) for step, loss, _ in steps(*words)]


# The step, its epoch, its place in the epoch, a count of micro-batches and the loss.
COUNTS = [
    "Epoch {1}/2, Step {2}/4, Loss: {4}",
    "Epoch(train) [{1}][{2}/4]  lr: 1e-3 eta: 0:01:02 loss: {4}",
    "Train Epoch: {1} [{2}/4 (25%)]\tLoss: {4}",
    "[{1}/2][{2}/4] loss {4}",
    "[{1}, {2}] loss: {4}",
    "E{1} S{2} loss {4}",
    '{{"epoch": {1}, "iter": {2}, "loss": {4}}}',
    '{{"global_step/max_steps": "{0}/100", "loss": {4}}}',
    "Steps: 12%|#  | {0}/100 [00:01<00:03, lr=1e-4, step_loss={4}]",
    "iter {3} | step {0} | loss {4}",
    "step {3} | optimizer step {0} | loss {4}",
    "fwd_step {3} train_step {0} loss {4}",
    "--- Iteration {0} ---\nloss = {4}",
    "Loss at step {0}: {4}",
    "Training loss (for one batch) at step {0}: {4}",
    "Loss after {0} steps: {4}",
    "After {0} steps, the loss is {4}",
    "{0}th iteration: loss = {4}",
    "(trainer:732) INFO: {1}epoch:train:1-{2}batch: iter_time=0.002, loss={4}",
    "mean over 100 steps: loss {4}",
    "converged after {2} iterations, loss {4}",
    "loss[{0}] = {4}",
    "step {0} lossG {4} lossD 1.5",
    "step:{0} - critic/vf_loss:5.45 - actor/entropy_loss:0.8 - actor/pg_loss:np.float64({4})",
    "step {0} cri_loss: 5.45 act_loss: {4}",
    "loss: {4}",
    "tensor({4}, device='cuda:0', grad_fn=<NllLossBackward0>)",
    "{0},{4}",
    "{0}, {4}",
    "173100000000{0} {4} {0}",
]


@pytest.mark.parametrize("template", COUNTS)
def test_steps_however_they_are_counted(template, save):
    text = lines(template, [1] * 4 + [2] * 4, [1, 2, 3, 4] * 2, times(4, STEPS), LOSS)
    assert losses(save(text)) == list(zip(STEPS, LOSS, strict=True))


FORMS = {
    "list": f"losses: {LOSS}\n",
    "bare list": f"{LOSS}\n",
    "no brackets": joined(", ", LOSS) + "\n",
    "NumPy": f"[{joined(' ', LOSS[:4])}\n {joined(' ', LOSS[4:])}]\n",
    "tensors": "loss history: [" + joined(", ", [f"tensor({loss})" for loss in LOSS]) + "]\n",
    "TensorBoard": json.dumps([[1.7e9 + 0.5, *row] for row in zip(STEPS, LOSS, strict=True)]),
    "pandas": json.dumps({"loss": dict(zip(STEPS, LOSS, strict=True))}),
    "MLflow's API": json.dumps({"metrics": [{"key": "loss", "value": LOSS[k - 1], "step": k} for k in STEPS]}),
    "ticks": lines("| `{}` | `{}` |", LOSS, head="| `step` | `loss (tp=2)` |\n|-|-|\n"),
    "a remark in the header": lines("| {} | {} |", LOSS, head="| step | loss | 35 \u2103, 8 \u00b5m\n"),
    "full-width digits": lines("\uff10{},{}", LOSS, head="step,loss\n"),
    "YOLO": lines(
        "  {}/8   2.4G   {}   1.5   640: 100%|##| 8/8", LOSS, head="Epoch  GPU_mem  box_loss  cls_loss  Size\n"
    ),
    "a gap in aligned text": lines("{}     {}  {}", LOSS, ["", 9.5] * 4, head="step  loss      val_loss\n"),
    "steps in a model's answers": lines("Step {1}: add the eggs\nloss is {2}", [3, 2, 4, 1] * 2, LOSS),
    "source code first": "import x\n" * 7
    + "w = torch.tensor([1.0, 0.5, 0.25])\ntotal_loss = 0.0\n"
    + lines("total_loss = {1}", LOSS),
    "debugging prints": lines(
        "{{'policy_loss': 0.5, 'done': [False]}}\n3 14 42\neggs 3 3 1\nStep: {} | Loss: {}", LOSS
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_form(name, save):
    assert losses(save(FORMS[name])) == list(zip(STEPS, LOSS, strict=True))


def test_an_mlflow_run_folder(tmp_path):
    for name, values in ("train/loss", LOSS), ("eval/loss", FAULTY), ("train/grad_norm", NORM), ("epoch", NORM):
        (tmp_path / "metrics" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "metrics" / name).write_text(lines("173100000000{0} {1} {0}", values))
    assert steps(tmp_path) == list(zip(STEPS, LOSS, NORM, strict=True))


def test_one_record_for_each_epoch_takes_its_number(save):
    assert losses(save(lines("Epoch {}0: loss={}", LOSS))) == list(zip(times(10, STEPS), LOSS, strict=True))


def test_records_are_never_dropped_silently(save):
    stuck = [save(lines("step 1 loss {1}", values) + "step 2 loss 2.5\n") for values in (LOSS, HEALTHY)]
    assert "9 losses fall on 2 steps" in read(stuck[0])["notes"][0]
    assert "6 more values" in read(save(lines("step {1} loss {2}", times(0.25, STEPS), LOSS)))["notes"][0]
    again = [save(lines("step {} loss {}", values) + lines("step {} loss {}", FAULTY) * 2) for values in (LOSS, NORM)]
    assert "come again" in read(again[0])["notes"][0]


def side_by_side(*headings, row="{},{},{}"):
    return lambda test: lines(row, LOSS, test, head=row.format(*headings) + "\n")


def one_after_another(head, first, second):
    return lambda test: lines(first, LOSS, head=head) + lines(second, test)


TWO_RUNS = {
    "names": side_by_side("step", "loss_1gpu", "loss_8gpu"),
    "numbers": side_by_side("step", "loss1", "loss2"),
    "one name twice": side_by_side("step", "loss", "loss"),
    "layouts": side_by_side("step", "tp=1", "tp=2", row="| {} | {} | {} |"),
    "unknown words": side_by_side("iter", "A100", "H100", row="{}    {}    {}"),
    "`test` is a run": side_by_side("Step", "Baseline Loss", "Test Loss", row="[COMPARE] {}    {}    {}"),
    "marks": lambda test: lines("| {} | {} | **{}** \u274c |", LOSS, test, head="| step | main | PR |\n"),
    "export": side_by_side("Step", "a - loss", "b - loss", row='"{}","{}","{}"'),
    "no header": lambda test: lines("{} {} {}", LOSS, test),
    "print lines": lambda test: lines("step {}: ref_loss={} tp_loss={}", LOSS, test),
    "print lines, no quantity": lambda test: lines("Step {} | Single GPU: {} | TP=2: {}", LOSS, test),
    "versus": lambda test: lines("step {}: loss {} vs {}", LOSS, test),
    "a column of names": one_after_another("method,step,loss\n", "foo,{},{}", "bar,{},{}"),
    "JSON": one_after_another("", '{{"tp": 1, "step": {}, "loss": {}}}', '{{"tp": 2, "step": {}, "loss": {}}}'),
    "titles": lambda test: (
        lines("step {} loss {}", LOSS, head="1 GPU:\n") + lines("step {} loss {}", test, head="TP=2\n")
    ),
    "a row for each": lambda test: f"run,{joined(',', STEPS)}\na,{joined(',', LOSS)}\nb,{joined(',', test)}\n",
    "no corner": lambda test: (
        f"   iter {joined('  iter ', STEPS)}\nDP  {joined('  ', LOSS)}\nTP=2  {joined('  ', test)}\n"
    ),
}


@pytest.mark.parametrize("name", TWO_RUNS)
def test_two_runs_in_one_file(name, save):
    assert read("-", stdin=TWO_RUNS[name](HEALTHY).encode())["verdict"] == "rounding"
    path = save(TWO_RUNS[name](FAULTY))
    listing = read(path)
    assert (listing["verdict"], listing["findings"][0]["step"]) == ("bug", 2)
    assert [step["loss"] for step in listing["steps"]] == LOSS and {"format", "loss_key", "crash"} < set(listing)
    assert judge(path, path)["verdict"] == "bug"


@pytest.mark.parametrize("template", ["ref = {}\ntest = {}\n", "{}\n{}\n", "baseline,{}\nTP=2 {}\n"])
def test_two_lists_have_no_steps_so_only_a_factor_is_a_bug(template, save):
    def verdict(test):
        return read(save(template.format(*(row if "=" in template[:5] else str(row)[1:-1] for row in (LOSS, test)))))

    assert [verdict(test)["verdict"] for test in (HEALTHY, FAULTY, times(2, LOSS))] == [
        "rounding",
        "inconclusive",
        "bug",
    ]


@pytest.mark.parametrize(
    "head", ["train_loss,val_loss", "train_loss,test_loss", "loss_g,loss_d", "loss,lm_loss", "text_loss,image_loss"]
)
def test_two_losses_of_one_run_are_not_two_runs(head, save):
    path = save(lines("{},{},{}", LOSS, FAULTY, head=f"step,{head}\n"))
    assert "verdict" not in read(path)
    verdict = judge(path, path)
    assert verdict["verdict"] == "inconclusive" and "with itself" in verdict["summary"]
    assert head.split(",")[1] in verdict["summary"] and "--loss-key" in verdict["findings"][0]["next"]


def test_each_run_has_its_own_norm(save):
    head = "step,ref_loss,tp2_loss,ref_grad_norm,tp2_grad_norm\n"
    path = save(lines("{},{},{},{},{}", LOSS, HEALTHY, NORM, times(2, NORM), head=head))
    assert "norm is 2 times" in judge(path, path)["summary"]
    assert "norm is 1/2 times" in read(path, "--loss-key", "tp2_loss", "--loss-key", "ref_loss")["summary"]
    assert "BUG" in run(path).stdout.decode()


def test_an_ambiguous_file_names_the_choices_and_the_flag(save):
    both = save(TWO_RUNS["names"](FAULTY))
    for message, choices in (
        (refusal(both, save(lines("step {} loss {}", LOSS))), ["`1gpu`", "`8gpu`"]),
        (refusal(save(lines("{} {} {}", LOSS, NORM))), ["`column 2`", "`column 3`"]),
        (refusal(save(lines("{},{},{}", LOSS, NORM, head="step,foo,bar\n"))), ["`foo`", "`bar`"]),
    ):
        assert all(word in message for word in [*choices, "--loss-key"])
    assert "no rows" in refusal(save("step,loss\n"))


EXPERIMENTS = [
    ("tiny", "10.82085", "10.84218", "0.197%"),
    ("no_layers", "FAILED", "FAILED", "-"),
    ("zero_weights", "10.82584", "10.82838", "0.023%"),
]


@pytest.mark.parametrize("row", ["| {} | {} | {} | {} |", "{},{},{},{}", "{:16}{:18}{:12}{}", "{} {} {} {}"])
@pytest.mark.parametrize(
    "headings", [("Experiment", "Single GPU Loss", "TP Loss", "Max Rel Diff"), ("Test", "1 GPU", "TP=2", "Diff")]
)
def test_a_table_of_experiments_is_judged_row_by_row(headings, row, save):
    path = save("".join(row.format(*cells) + "\n" for cells in [headings, *EXPERIMENTS]))
    verdict = judge(path, path)
    assert (verdict["verdict"], verdict["findings"][0]["kind"]) == ("setup", "vocab_padding")
    assert all(word in verdict["summary"] for word in ("zero_weights", "ln 50304", "ln 50432"))
    assert "`tiny`: 10.84218 against 10.82085" in run(path).stdout.decode()


def test_experiments_with_a_row_for_each_run(save):
    rows = [f"{cells[0]},{layout},{cells[side]}\n" for side, layout in ((1, "dp"), (2, "tp")) for cells in EXPERIMENTS]
    assert "ln 50432" in read(save("experiment,layout,loss\n" + "".join(rows)))["summary"]


BLANKS = {
    "CSV": (lambda values: lines("{},{},{}", values, NORM, head="step,loss,grad_norm\n"), ["", "NA", "#NUM!"]),
    "aligned": (lambda values: lines("{}     {:<8}  {}", values, NORM, head="step  loss      grad_norm\n"), [""]),
    "export": (lambda values: lines('"{}","{}"', values, head='"Step","a - loss"\n'), [""]),
    "print": (lambda values: lines("step {} loss: {} lr 0.1", values), ["", "None", "overflow"]),
    "JSON Lines": (lambda values: lines('{{"step": {}, "loss": {}}}', values), ["null", '""']),
    "no key": (lambda values: lines('{{"step": {}, "loss": {}, "n": 5}}', values).replace('"loss": ,', ""), [""]),
    "second loss": (lambda values: lines('{{"step": {}, "loss": {}, "aux_loss": {}}}', NORM, values), ["null"]),
    "norm": (lambda values: lines('{{"step": {}, "loss": {}, "grad_norm": {}}}', NORM, values), ["null"]),
    "Trainer": (lambda values: lines("{{'loss': {1}, 'epoch': 0.{0}}}", values), ["None"]),
    "list": (lambda values: f"losses: [{joined(', ', values)}]", ["None"]),
    "TensorBoard": (lambda values: "[" + lines("[1731000000.5, {}, {}],", values)[:-2] + "]", ["null"]),
}


@pytest.mark.parametrize("name", BLANKS)
def test_a_value_that_turns_blank_is_not_rounding(name, save):
    write, blanks = BLANKS[name]
    ref = save(write(LOSS))
    assert judge(ref, save(write(HEALTHY[:4])))["verdict"] == "rounding"
    for blank in blanks:
        finding = judge(ref, save(write(HEALTHY[:4] + [blank] * 4)))["findings"][0]
        assert (finding["kind"], finding["step"]) == ("value_missing", 5)


def test_a_loss_that_only_one_run_ever_fills_in(save):
    write, _ = BLANKS["second loss"]
    assert "`aux_loss` is blank" in judge(save(write(LOSS)), save(write(["null"] * 8)))["summary"]


@pytest.mark.parametrize("values", [[0.0] * 8, [1e-9, -3e-9] * 4, [0.0] * 7 + [0.0001], [-1.0] * 8])
def test_zeros_against_zeros_show_nothing(values, save):
    text = lines("step {} loss {}", values)
    assert judge(save(text), save(text))["findings"][0]["kind"] == "too_little_compared"
    text = lines("step {} loss {} grad_norm {}", values, NORM)
    assert "logged gradient norms of 8 steps" in judge(save(text), save(text))["summary"]


@pytest.mark.parametrize(
    ("template", "name"),
    [
        ("step {} loss_G: {} loss_D: {}", "loss_d"),
        ("step {} loss {} loss1 {}", "loss1"),
        ('{{"step": {}, "loss": {{"total": {}, "kl": {}}}}}', "loss/kl"),
        ("step {0} loss {1}\nstep {0} aux_loss {2}", "aux_loss"),
        ("step {} loss {} val_loss {}", "val_loss"),
        ("step={} policy_loss={} kl={}", "kl"),
        ("step {0} loss {1}\nstep {0} approx_kl {2}", "approx_kl"),
        ("Step {}\n  loss: {}\n  KLD: {}", "kld"),
        ("{{'loss': {1}, 'kl': {2}, 'epoch': 0.{0}}}", "kl"),
        ("step {} loss {} loss_var {}", "loss_var"),
        ("step:{} - actor/pg_loss:{} - actor/grad_norm:1.5 - critic/grad_norm:{}", "critic/grad_norm"),
        (" iteration {}/ 9 | consumed samples: 8 | lm loss: {:.6E} | z_loss: {:.6E} |", "z_loss"),
    ],
)
def test_every_loss_and_norm_is_compared_and_named(template, name, save):
    ref, healthy = save(lines(template, LOSS, NORM)), save(lines(template, HEALTHY, NORM))
    assert judge(ref, healthy)["verdict"] == "rounding" and f"`{name}`" in run(ref, healthy).stdout.decode()
    for wrong in times(2, NORM), [round(norm * (1 + 0.2 * k), 4) for k, norm in enumerate(NORM)]:
        verdict = judge(ref, save(lines(template, HEALTHY, wrong)))
        assert verdict["verdict"] != "rounding" and f"`{name}`" in verdict["summary"]


@pytest.mark.parametrize(
    ("factor", "text"), [(10, "10"), (1 / 6, "1/6"), (1.4427, "1.443"), (1.03, "1.03"), (-1, "-1")]
)
def test_any_constant_factor_is_named(factor, text, save):
    ref, test = (save(lines("step {}00 loss {}", values)) for values in (LOSS[:3], times(factor, HEALTHY)))
    assert f"is {text} times" in judge(ref, test)["summary"]


def test_few_records_must_end_close_together(save):
    ref = save("step 1 loss 10.8123\nstep 500 loss 3.2145\n")
    verdicts = [
        judge(ref, save(f"step 1 loss 10.8123\nstep 500 loss {last}\n"))["verdict"] for last in (3.2301, 3.4012)
    ]
    assert verdicts == ["rounding", "inconclusive"]
    write = "step {} loss {} grad_norm {}"
    for late in times(2, NORM[4:]), [0.0] * 4:
        assert (
            "norm"
            in judge(save(lines(write, LOSS, NORM)), save(lines(write, LOSS, NORM[:4] + late)))["findings"][0]["what"]
        )


def test_a_kl_never_leads_or_proves_a_bug_and_may_be_noise(save):
    assert "no training loss" in refusal(save(lines("step {} kl {}", NORM)))
    write = "step {} loss {} kl {:.6f}"
    ref = save(lines(write, LOSS, NORM))
    for wrong in times(2, NORM), [float("nan")] * 8:
        assert judge(ref, save(lines(write, LOSS, wrong)))["verdict"] == "inconclusive"
    noise = [0, 2e-4, -1e-4, 3e-4, 1e-4, -2e-4, 1e-4, -3e-4]
    assert judge(save(lines(write, LOSS, noise)), save(lines(write, LOSS, noise[::-1])))["verdict"] == "rounding"


@pytest.mark.parametrize(
    ("head", "template"),
    [
        ("", "step {0} loss {1} reward {2} acc {3} tokens/s {2} pid {4}"),
        ("step,loss,reward,acc,step_time,pid\n", "{0},{1},{2},{3},{2},{4}"),
        ("", '{{"step": {0}, "loss": {1}, "reward": {2}, "acc": {3}, "elapsed": {2}, "pid": {4}}}'),
        ("", "{{'loss': {1}, 'reward': {2}, 'acc': {3}, 'epoch': 0.{0}}}"),
    ],
)
def test_rounding_names_the_columns_that_differ_and_were_not_compared(head, template, save):
    ref = save(lines(template, LOSS, NORM, NORM, [71] * 8, head=head))
    test = save(lines(template, HEALTHY, [*NORM[:7], 3.5], times(1.001, NORM), [95] * 8, head=head))
    verdict = judge(ref, test)
    assert verdict["verdict"] == "rounding"
    assert [note.split(": ")[-1] for note in verdict["notes"] if "not compared" in note] == ["`reward`"]


@pytest.mark.parametrize("name", ["|g|", "||grad|| =", "GradientNorm:"])
def test_other_names_of_the_norm(name, save):
    text = lines("step {} | loss {} | " + name + " {}", LOSS, NORM)
    assert steps(save(text)) == list(zip(STEPS, LOSS, NORM, strict=True))


@pytest.mark.parametrize(
    "headings",
    [
        "Loss (TP=1) Loss (TP=2)",
        "Loss (single GPU) Loss (8 GPUs)",
        "Train Loss (before) Train Loss (after)",
        "Loss DDP Loss FSDP",
        "Loss TP=1 Loss TP=2",
        "Loss w/o SP Loss w/ SP",
    ],
)
def test_headings_that_lost_their_gaps(headings, save):
    verdict = read(save(lines("{} {} {}", LOSS, times(2, LOSS), head=f"Step {headings}\n")))
    assert "is 2 times" in verdict["summary"]
    verdict = read(save(f"Model {headings}\nLlama 2 7B 10.8258 10.8284\nGPT-small 10.8258 10.8284\n"))
    assert verdict["verdict"] == "setup" and verdict["steps"][0]["loss"] == 10.8258


def test_a_row_with_a_word_for_its_epoch_is_no_record(save):
    yolo = "Epoch  GPU_mem  box_loss  Size\n{}/8  2.41G  {}  640\nClass  Images  Instances  P\nall  128  929  0.64"
    for text in lines(yolo, LOSS), lines("{},{}", LOSS, head="epoch,loss\n") + "mean,9.36\n":
        assert losses(save(text)) == list(zip(STEPS, LOSS, strict=True))


def test_a_discriminators_two_losses_are_not_two_runs(save):
    assert "verdict" not in read(save(lines("step {} loss_real={} loss_fake={}", LOSS, FAULTY)))


@pytest.mark.parametrize("value", ["tf.Tensor({}, shape=(), dtype=float32)", "DTensor(local_tensor={}, placements=())"])
def test_printed_tensors(value, save):
    text = lines(f"step {{}} loss: {value} grad_norm: {value}", LOSS, NORM)
    assert steps(save(text)) == list(zip(STEPS, LOSS, NORM, strict=True))


@pytest.mark.parametrize(
    ("head", "template"),
    [
        ("", "step {0} loss {1}     |  step {0} loss {2}"),
        ("", "iter {0} | loss {1}\titer {0} | loss {2}"),
        ("step\tA100\tH100\n", "{}\t{}\t{}"),
        ("step\tbs=8, ga=1\tbs=2, ga=4\n", "{}\t{}\t{}"),
    ],
)
def test_more_runs_side_by_side(head, template, save):
    assert read(save(lines(template, LOSS, HEALTHY, head=head)))["verdict"] == "rounding"
    assert "is 2 times" in read(save(lines(template, LOSS, times(2, LOSS), head=head)))["summary"]


def test_lines_of_two_ranks_that_ran_together_are_one_run(save):
    assert "verdict" not in read(save(lines("step {0} loss {1} step {0} loss {2}", LOSS, HEALTHY)))


@pytest.mark.parametrize("interval", [200, 250, 1000])
def test_steps_rounded_to_thousands(interval, save):
    true = [interval * step for step in STEPS]
    printed = [step if step < 1000 else f"{step / 1000:.0f}K" for step in true]
    text = lines("INFO train.py:232 step:{1} smpl:2K ep:{0} epch:0.{0} loss:{2} grdn:{3}", printed, LOSS, NORM)
    assert steps(save(text)) == list(zip(true, LOSS, NORM, strict=True))
