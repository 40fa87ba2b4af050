"""Accuracy and speed of the verifier on public data, beside math-verify.

python benchmarks/verifier.py [--show]

The data folder is IRDS_DATA (default ../shared/data). `--show` lists the pairs behind each count.
"""

import argparse
import json
import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import math_verify
import pyarrow.parquet as pq
from race import DATA

from irds import verifier
from irds.grading import notation, workers


def read_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().split("\n") if line]


def gold_of(row: dict[str, Any]) -> str:
    if "final_answer" in row:
        return ", ".join(row["final_answer"])
    if "answer" in row:
        return str(row["answer"]).rpartition("####")[2].strip()
    return verifier.last_boxed(row["solution"]) or ""


def boxed(answers: Sequence[str]) -> list[str]:
    return [rf"So the result is $\boxed{{{answer}}}$." for answer in answers]


def benchmark_golds(show: bool) -> None:
    print("| Benchmark | Rows | Own gold accepted | Other pairs | Accepted | Failed |\n|---|---|---|---|---|---|")
    for path in sorted((DATA / "benchmarks").glob("*.jsonl")):
        golds = [gold_of(row) for row in read_lines(path)]
        own = verifier.grade(boxed(golds), golds)
        # Neighbours in sorted order are the hardest to tell apart; neighbours in the file are the typical case.
        distinct = sorted(set(golds))
        pairs = [(gold, order[row - 1]) for order in (golds, distinct) for row, gold in enumerate(order)]
        pairs = [(gold, other) for gold, other in pairs if gold != other]
        others = verifier.grade(boxed([other for _, other in pairs]), [gold for gold, _ in pairs])
        counts = [len(golds), own.count(True), len(pairs), others.count(True), others.count(None)]
        print(f"| {path.stem} | {' | '.join(map(str, counts))} |")
        if show:
            print("  rejected:", [gold for gold, verdict in zip(golds, own, strict=True) if not verdict])
            for wanted in (True, None):
                print(f"  {wanted}:", [pair for pair, verdict in zip(pairs, others, strict=True) if verdict is wanted])


def timed(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """From cold: no worker is running and nothing is cached."""
    workers.stop_workers()
    notation.standardise.cache_clear()
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def math_verify_loop(completions: Sequence[str], golds: Sequence[str]) -> list[bool]:
    pairs = zip(completions, golds, strict=True)
    return [math_verify.verify(math_verify.parse(f"${gold}$"), math_verify.parse(text)) for text, gold in pairs]


def race(name: str, completions: list[str], golds: list[str], labels: list[bool], show: bool) -> None:
    for grader, function in (("irds", verifier.grade), ("math-verify", math_verify_loop)):
        verdicts, seconds = timed(function, completions, golds)
        misses = [row for row, label in enumerate(labels) if verdicts[row] != label]
        agreed = f"{len(labels) - len(misses)} of {len(labels)}"
        print(f"{name}, {grader}: {agreed} agree, {verdicts.count(None)} failed, {seconds:.2f} s")
        if show and grader == "irds":
            for row in misses:
                print(f"  {verdicts[row]} for gold {golds[row]!r}: {completions[row][-120:]!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--show", action="store_true")
    show = parser.parse_args().show
    logging.disable(logging.WARNING)
    benchmark_golds(show)

    rows = read_lines(DATA / "rollouts" / "gsm8k_model_solutions.jsonl")
    samples = [(row, sample) for row in rows for sample in row.values() if isinstance(sample, dict)]
    golds = [row["ground_truth"].rpartition("A:")[2].strip() for row, _ in samples]
    labels = [sample["is_correct"] for _, sample in samples]
    race("GSM8K model solutions", [sample["solution"] for _, sample in samples], golds, labels, show)

    column = pq.read_table(DATA / "pools" / "math_train.parquet")["reward_model"].to_pylist()
    truths = [row["ground_truth"] for row in column]
    golds = [truth["target"] for truth in truths]
    race("MATH train solutions", [truth["solution"] for truth in truths], golds, [True] * len(golds), show)
    faults, seconds = timed(verifier.gold_faults, golds)
    unusable = [gold for gold, fault in zip(golds, faults, strict=True) if fault]
    print(f"MATH train golds: {len(unusable)} unusable, {seconds:.2f} s", unusable if show else "")

    rows = read_lines(Path(__file__).resolve().parents[1] / "tests" / "data" / "verifier_cases.jsonl")
    race("Hard cases", *([row[key] for row in rows] for key in ("completion", "gold", "correct")), show)


if __name__ == "__main__":
    main()
