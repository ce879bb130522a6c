"""Every format gives the values that were written, however the file was saved."""

import gzip
import random
import re
import struct

import pytest

from tests.unit.logs.samples import LOSSES, NORMS, SAMPLES
from tests.unit.logs.support import megatron, megatron_line, read, refusal, run, steps

DOCUMENTS = {"hf-state", "golden", "golden-old", "json-rows", "json-columns"}


def expected(name):
    _, _, first, has_norm = SAMPLES[name]
    return [(first + k, LOSSES[k], NORMS[k] if has_norm else None) for k in range(3)]


def each_line(template):
    return lambda text: "".join(template.format(line) + "\n" for line in text.rstrip("\n").split("\n"))


ENCODINGS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "gzip": lambda text: gzip.compress(text[:20].encode()) + gzip.compress(text[20:].encode()),
    "gzip-utf-16": lambda text: gzip.compress(text.encode("utf-16")),
    "empty-rows": lambda text: "\n" + text.replace("\n", "\n\n"),
    "upper-case": str.upper,
    "no-line-end": lambda text: text.rstrip("\n"),
}
DECORATIONS = {
    "colours": lambda text: re.sub(r"\d+\.\d+(E[+-]\d+)?", "\x1b[38;2;1;2;3m\\g<0>\x1b[0m", text),
    "torchrun": each_line("[rank3]:{}"),
    "slurm": each_line(" 0: [default0]:{}"),
    "host": each_line("test-node-07: {}"),
    "title": lambda text: "Training loss, run 7 (Zo\xeb)\n\n" + text,
    "latin-1": lambda text: b"caf\xe9\n" + text.encode(),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_format_is_read_by_its_content(name, save):
    path = save(SAMPLES[name][1])
    assert (read(path)["format"], steps(path)) == (SAMPLES[name][0], expected(name))


@pytest.mark.parametrize("change", [*ENCODINGS, *DECORATIONS])
def test_same_result_however_it_was_saved(change):
    names = [name for name in SAMPLES if change in ENCODINGS or change == "title" or name not in DOCUMENTS]
    wrong = []
    for name in names:
        content = {**ENCODINGS, **DECORATIONS}[change](SAMPLES[name][1])
        done = run("-", "--csv", "-", stdin=content.encode() if isinstance(content, str) else content)
        rows = [f"{step},{loss},{norm or ''}" for step, loss, norm in expected(name)]
        if done.stdout.decode().split()[1:] != rows:
            wrong.append(name)
    assert not wrong


@pytest.mark.parametrize("name", ["megatron", "llmc-file", "csv", "csv-loss-last", "jsonl", "print-bare", "hf-state"])
def test_a_cut_file_never_gives_a_wrong_value(name):
    text = SAMPLES[name][1].encode()
    start = text.rindex(b"8.31")
    for size in range(max(start - 6, text.rindex(b"\n", 0, start) + 1), min(start + 40, len(text))):
        found = steps("-", stdin=text[:size])
        assert found[:2] == expected(name)[:2]
        for step, loss, norm in found[2:]:
            assert step == expected(name)[2][0] and loss in (8.31, None) and norm in (0.77, None), text[:size]


def test_spreadsheet_numbers(save):
    text = "sep=;\nExport\n;;\nStep;Loss;Grad Norm\n999;9,12;1,25E+00\n;;\n1.000;8,75;1.234,5\n1 001;\u22120,5;n/a\n"
    assert steps(save(text)) == [(999, 9.12, 1.25), (1000, 8.75, 1234.5), (1001, -0.5, None)]
    assert steps(save('step,loss\n1,"9,12"\n2.0,8.5\n3.000,8.25\n')) == [
        (1, 9.12, None),
        (2, 8.5, None),
        (3, 8.25, None),
    ]
    assert "decimal commas" in refusal(save("step,loss\n1,9,12\n2,8,75\n"))


def test_numbers_are_read_to_the_last_bit(save):
    draw = random.Random(0)
    texts = [
        f"{draw.uniform(-1, 1) * 10 ** draw.randint(-30, 30):.{draw.randint(0, 18)}{draw.choice('eEfg')}}"
        for _ in range(3000)
    ]
    found = steps(save("step,loss\n" + "".join(f"{k},{text}\n" for k, text in enumerate(texts))))
    assert [loss for _, loss, _ in found] == [float(text) for text in texts]


def test_megatron_lines_of_changing_width_equal_a_regular_expression(save):
    draw = random.Random(1)
    rows = [
        (k, draw.choice([None, *[draw.uniform(1, 12)] * 9]), draw.choice([None, *[10 ** draw.uniform(-2, 7)] * 9]))
        for k in range(1, 3000)
    ]
    text = "".join(draw.choice(["", "7: ", "[default12]:"]) + megatron_line(*row) for row in rows)

    def field(name, line):
        found = re.search(name + r": (\S+)", line)
        return found and float(found[1])

    wanted = [(k + 1, field("lm loss", line), field("grad norm", line)) for k, line in enumerate(text.splitlines())]
    assert steps(save(text)) == wanted


def test_absent_and_not_finite_are_told_apart(save):
    assert steps(save("step,loss,grad_norm\n1,nan,-inf\n2,2.5,\n3,Infinity,NaN\n")) == [
        (1, "nan", "-inf"),
        (2, 2.5, None),
        (3, "inf", "nan"),
    ]


def test_keys_pick_columns_and_words(save):
    assert steps(save("n,loss,ce_a\n1,5.5,2.5\n"), "--loss-key", "CE_a", "--step-key", "n") == [(1, 2.5, None)]
    assert steps(save("tick 7 -> L=2.5 val L=9.5\ntick 8 -> L=2.25\n"), "--loss-key", "L", "--step-key", "tick") == [
        (7, 2.5, None),
        (8, 2.25, None),
    ]
    assert steps(save(SAMPLES["megatron-experts"][1]), "--loss-key", "z_loss")[0] == (1, 3.0, 1.25)
    two_runs = save('"Step","a - loss","a - loss__MIN","b - loss","b - loss__MIN"\n"1","2.5","0","3.5","0"\n')
    assert "--loss-key" in read(two_runs)["notes"][0]
    assert steps(two_runs, "--loss-key", "b") == [(1, 3.5, None)]
    assert "`objective`" in refusal(save("step,objective\n1,2.5\n"))
    assert "`lss`" in refusal(save(SAMPLES["csv"][1]), "--loss-key", "lss")


def test_a_restart_keeps_the_last_value_and_says_so(save):
    rows = [(k, 5.0, 1.0) for k in range(11, 31)] + [(k, 4.0, 1.0) for k in range(1, 21)]
    log = save(megatron(rows))
    assert [loss for _, loss, _ in steps(log)] == [4.0] * 20 + [5.0] * 10
    assert "10 steps come again" in read(log)["notes"][0]


def test_steps_that_restart_in_each_epoch_count_on(save):
    text = "".join(f"epoch {epoch} batch {k} loss {epoch}.{k}5\n" for epoch in (1, 2, 3) for k in (0, 1))
    assert [(step, loss) for step, loss, _ in steps(save(text))] == list(
        enumerate([1.05, 1.15, 2.05, 2.15, 3.05, 3.15])
    )


def test_an_epoch_may_have_a_line_of_its_own(save):
    text = "".join(f"Epoch {k}/3\n100/100 [====] - 1s 5ms/step - loss: {k}.25 - val_loss: 9.5\n" for k in (1, 2, 3))
    assert steps(save(text)) == [(100, 1.25, None), (200, 2.25, None), (300, 3.25, None)]


def test_a_key_may_be_in_any_script(save):
    assert steps(save("step 1 \u635f\u5931 2.5\n"), "--loss-key", "\u635f\u5931") == [(1, 2.5, None)]


def test_a_folder_of_ranks_is_one_log(tmp_path):
    arguments, _, lines = megatron([(1, 9.12, 1.25), (2, 8.75, 2.5)]).partition(" [2025")
    (tmp_path / "rank0.log").write_text(arguments)
    (tmp_path / "rank1.log").write_text(" [2025" + lines)
    (tmp_path / "model.ckpt").write_bytes(bytes(range(256)))
    assert steps(tmp_path) == [(1, 9.12, 1.25), (2, 8.75, 2.5)]
    assert b"seed = 1234" in run(tmp_path).stdout
    assert "last rank" in refusal(tmp_path / "rank0.log")
    (tmp_path / "other-run.log").write_text(megatron([(1, 5.0, 1.0)]))
    assert "several runs" in refusal(tmp_path)


def test_event_files_from_tensorboard_itself(tmp_path):
    pytest.importorskip("tensorboard")
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.compat.proto.tensor_pb2 import TensorProto
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    def write(folder, first, values):
        writer = EventFileWriter(str(tmp_path / folder))
        for step, value in enumerate(values, first):
            others = [
                Summary.Value(tag="grad_norm", simple_value=0.5),
                Summary.Value(tag="train/loss vs samples", simple_value=7),
                Summary.Value(tag="eval/loss", simple_value=7),
                Summary.Value(tag="loss", tensor=TensorProto(dtype="DT_FLOAT", float_val=[1, 2])),
            ]
            writer.add_event(
                Event(step=step, summary=Summary(value=[Summary.Value(tag="train/loss", **value), *others]))
            )
        writer.close()

    values = [
        {"simple_value": 2.5},
        {"tensor": TensorProto(dtype="DT_FLOAT", float_val=[2.25])},
        {"tensor": TensorProto(dtype="DT_DOUBLE", double_val=[2.1])},
        {"tensor": TensorProto(dtype="DT_FLOAT", tensor_content=struct.pack("<f", 1.5))},
    ]
    write("train", 0, values)
    write("validation", 0, [{"simple_value": 9}])
    wanted = [(0, 2.5, 0.5), (1, 2.25, 0.5), (2, 2.1, 0.5), (3, 1.5, 0.5)]
    assert steps(tmp_path) == wanted
    data = next((tmp_path / "train").iterdir()).read_bytes()
    assert steps("-", stdin=data[:-3]) == wanted[:3]
    damaged = data.replace(struct.pack("<d", 2.1), struct.pack("<d", 2.2))
    assert steps("-", stdin=damaged) == [*wanted[:2], wanted[3]]
    assert "corrupt" in read("-", stdin=damaged)["notes"][0]
