"""Audit the test sides of the verdict benchmark and of the corpus, with no reference, and print the figures."""

import argparse
import collections
import json
import os
import random
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tests.support.harness.cases import CASES
from tests.support.harness.launchers import fork_server
from tests.support.harness.run import SHARDCHECK

from .corpus import case as corpus
from .corpus import environments
from .verdicts.program_pairs import shape_for

KINDS = """replica_init_differs shards_same_init fused_weight_split_wrong wrong_slice_loaded batch_wrong_rank
    bias_added_n_times local_head_index position_offset_missing cp_keys_dropped exchange_wrong_axis
    fp8_scale_not_shared dropout_seed_wrong_group label_shift_after_split vocab_loss_local mean_of_means
    loss_not_divided input_grad_not_reduced grad_reduced_twice backward_wrong_shard recompute_mismatch
    stage_grad_rescaled replicated_grad_not_reduced tied_grad_not_synced dp_grad_not_synced grad_wrong_divisor
    expert_grad_scale aux_loss_scale accumulation_lost buffer_race grad_norm_partial grad_norm_counts_replicas
    clip_on_one_rank stale_params overflow_skip_not_shared optimizer_sees_shard""".split()  # noqa: SIM905
PARTS = ("bugs", "healthy", "corpus")


@dataclass
class Job:
    id: str
    group: str  # a row of the summary
    words: list[str]
    kind: str | None = None  # of its bug
    is_place: Callable[[str, str], bool] = lambda phase, tensor: True
    variables: dict[str, str] | None = None


def planted(args, launcher) -> Iterator[Job]:
    """The first pair of each kind and the last, on at most four ranks; and the healthy ones, or a seeded sample."""
    for precision in args.precisions:
        cases = [c for c in CASES if precision in c.precisions and c.test.world_size <= 4 and "infer" not in c.layout]
        chosen = []
        for kind in KINDS if "bugs" in args.parts else ():
            own = [case for case in cases if case.verdict == "bug" and case.kind == kind and "-hides" not in case.id]
            chosen += dict.fromkeys([own[0], own[-1]][: args.each])
        healthy = [case for case in cases if case.verdict != "bug"]
        if "healthy" in args.parts:
            count = len(healthy) if precision == "fp32" else min(args.healthy, len(healthy))
            chosen += random.Random(f"{args.seed} {precision}").sample(healthy, count)
        for case in chosen:
            shape, is_bug = shape_for(case, precision, args.seed), case.verdict == "bug"
            words = case.test.command(launcher, *shape.flags())
            yield Job(
                f"{case.id} {precision}",
                f"{'planted' if is_bug else 'healthy'} {precision}",
                words,
                case.kind if is_bug else None,
                lambda phase, tensor, case=case, shape=shape: case.accepts_place(phase, tensor, shape),
            )


def from_corpus(args, is_wanted) -> Iterator[Job]:
    """A seeded sample of the distinct test commands, with one server at a time."""
    cases = list({(case.environment, case.test): case for case in corpus.all_cases()}.values())
    cases = random.Random(args.seed).sample(cases, min(args.corpus, len(cases)))
    for name in environments.ENVIRONMENTS:
        if waiting := [c for c in cases if c.environment == name and is_wanted(f"{c.id} {name}")]:
            with environments.entered(name) as (launcher, variables):
                for case in waiting:
                    kind = "bug" if case.truth == "bug" else None
                    group = f"corpus, {'faulty' if kind else 'healthy'}"
                    yield Job(
                        f"{case.id} {name}", group, corpus.command(case.test, launcher), kind, variables=variables
                    )


def audit(job: Job, flags: list[str]) -> dict:
    with tempfile.TemporaryDirectory(prefix="audit-") as folder:
        started = time.monotonic()
        words = [SHARDCHECK, "audit", "--json", "--timeout", "300", *flags, "--", *job.words]
        done = subprocess.run(words, cwd=folder, env=job.variables or os.environ, capture_output=True, check=False)
    report = json.loads(done.stdout or "{}")
    first = (report.get("findings") or [{}])[0]
    verdict = report.get("verdict", "failed")
    said = report.get("summary") or report.get("failure", {}).get("message")
    print(
        f"{verdict:12} {job.id:56} {time.monotonic() - started:4.1f}s",
        *map(first.get, ("kind", "phase")),
        said,
        flush=True,
    )
    placed = verdict == "bug" and job.is_place(first["phase"], first["tensor"])
    return {"id": job.id, "group": job.group, "kind": job.kind, "verdict": verdict, "placed": placed, "said": said}


def summarise(results: list[dict]) -> None:
    for group in sorted({result["group"] for result in results}):
        own = [result for result in results if result["group"] == group]
        counts = collections.Counter(result["verdict"] for result in own)
        print(f"{group}: {len(own)} programs;", ", ".join(f"{n} {verdict}" for verdict, n in counts.most_common()))
        if group.startswith("planted"):
            found = {result["kind"] for result in own if result["verdict"] == "bug"}
            placed = {result["kind"] for result in own if result["placed"]}
            print(f"    {len(found)} of {len(KINDS)} kinds found, {len(placed)} of them placed")
            print("    not found:", *(kind for kind in KINDS if kind not in found))
            print("    not placed:", *sorted(found - placed))


def main() -> None:
    flags = argparse.ArgumentParser(prog="python -m bench.audit", description=__doc__)
    flags.add_argument("file", metavar="FILE", type=Path, help="the results; programs that it has are skipped")
    flags.add_argument("--parts", nargs="*", choices=PARTS, default=PARTS, help="with none, only summarise")
    flags.add_argument("--precisions", nargs="+", default=["fp32", "bf16"])
    flags.add_argument("--seed", type=int, default=0)
    flags.add_argument("--each", type=int, choices=(1, 2), default=2, help="pairs of each kind")
    flags.add_argument(
        "--healthy", type=int, default=30, metavar="N", help="healthy programs in each precision but fp32"
    )
    flags.add_argument("--corpus", type=int, default=1000, metavar="N", help="programs of the corpus")
    flags.add_argument("--own-types", action="store_true", help="do not lift; give this its own FILE")
    flags.add_argument("-k", metavar="REGEX", default="", help="only programs whose id matches")
    args = flags.parse_args()
    results = [json.loads(line) for line in args.file.read_text().splitlines()] if args.file.exists() else []

    def is_wanted(name: str) -> bool:
        return bool(re.search(args.k, name)) and all(result["id"] != name for result in results)

    def run(jobs: Iterator[Job]) -> None:
        for job in (job for job in jobs if is_wanted(job.id)):
            results.append(audit(job, ["--own-types"] * args.own_types))
            with args.file.open("a") as file:
                file.write(json.dumps(results[-1]) + "\n")

    if {"bugs", "healthy"} & set(args.parts):
        with fork_server() as launcher:
            run(planted(args, launcher))
    if "corpus" in args.parts:
        run(from_corpus(args, is_wanted))
    summarise(results)


if __name__ == "__main__":
    main()
