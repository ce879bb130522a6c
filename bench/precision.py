"""Is `check` right where types differ, in fp8, and where it must lift to fp32? Exits 1 on a wrong answer."""

import argparse
import json
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.harness.launchers import fork_server
from tests.support.harness.run import SHARDCHECK, describe

TEXT, IMAGES = (str(Path(__file__).parent / path) for path in ("depth/model.py", "resnet.py"))
SHALLOW, EXPLAINED = "--layers 4", "setup, then rounding"
# The program, its flags in both runs, those of the test alone, those of `check`, and the right answer.
CASES = [
    (IMAGES, "", "--channels-last", "", "rounding"),
    (IMAGES, "", "--scale 1.5", "", "bug"),
    (TEXT, "", "--layout fsdp --eager", "--in-fp32", "rounding"),
    (TEXT, "", "--scale 1.001", "--in-fp32", "bug"),
    (TEXT, "--type autocast", "--layout ddp --scale 1.001", "--in-fp32", "bug"),
    (TEXT, f"{SHALLOW} --type fp32", "--type bf16", "", EXPLAINED),
    (TEXT, f"{SHALLOW} --type fp32 --model gpt2", "--type autocast --eager", "", EXPLAINED),
    (TEXT, f"{SHALLOW} --type fp32", "--type fp16 --layout ddp", "", EXPLAINED),
    (TEXT, f"{SHALLOW} --type fp16", "--type bf16", "", EXPLAINED),
    (TEXT, SHALLOW, "--type fp32", "", EXPLAINED),
    (TEXT, "--type fp32", "--type bf16", "", EXPLAINED),
    (TEXT, "--model smollm2 --type fp32", "--type bf16", "", EXPLAINED),
    (TEXT, "--type fp32", "--type bf16 --scale 1.1", "", "bug"),
    (TEXT, SHALLOW, "--fp8 tensorwise", "", EXPLAINED),
    (TEXT, SHALLOW, "--fp8 rowwise --scale 1.1", "", "bug"),
    (TEXT, f"{SHALLOW} --fp8 tensorwise", "--accumulate --eager", "", "rounding"),
    (TEXT, f"{SHALLOW} --fp8 rowwise --seed 1", "--layout ddp --eager", "", "rounding"),
    (TEXT, "--fp8 tensorwise --type autocast --seed 2", "--layout fsdp", "", "rounding"),
    (TEXT, f"{SHALLOW} --fp8 tensorwise", "--scale 1.1", "", "bug"),
    (TEXT, f"{SHALLOW} --fp8 rowwise", "--scale 1.1", "", "bug"),
]


def main() -> None:
    flags = argparse.ArgumentParser(prog="python -m bench.precision", description=__doc__)
    flags.add_argument("-k", metavar="REGEX", default="", help="only cases whose line matches")
    flags.add_argument("-j", type=int, default=1, metavar="N", help="cases at once")
    args = flags.parse_args()

    def label(case: tuple[str, ...]) -> str:
        return " | ".join((Path(case[0]).stem, *case[1:4]))

    def run(case: tuple[str, ...]) -> bool:
        program, both, test, own, expected = case
        ref_line = f"{shlex.join([*launcher(1), program])} {both}"
        test_line = f"{shlex.join([*launcher(2 if '--layout' in test else 1), program])} {both} {test}"
        with tempfile.TemporaryDirectory() as output:
            words = ["check", "--ref", ref_line, "--test", test_line, "-o", output, "--json", *own.split()]
            report = json.loads(subprocess.run([SHARDCHECK, *words], capture_output=True, check=False).stdout)
        answer, last = report.get("verdict"), report.get("after_alignment") or report
        right = expected == (f"setup, then {last['verdict']}" if answer == "setup" else answer)
        limit = f", median limit {last['resolution']['median']:.1e}" if last.get("resolution") else ""
        lifted = ", lifted" if any(fact["label"] == "in fp32" for fact in last.get("facts", [])) else ""
        print(f"{'ok' if right else 'WRONG':5} {label(case)}: {describe(report)}{limit}{lifted}", flush=True)
        return right

    with fork_server(TEXT) as launcher, ThreadPoolExecutor(args.j) as pool:
        outcomes = list(pool.map(run, [case for case in CASES if re.search(args.k, label(case))]))
    print(f"{sum(outcomes)} of {len(outcomes)} right")
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
