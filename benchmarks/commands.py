"""Time whole commands, from the start of the process, with an empty store.

python benchmarks/commands.py
"""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from irds.pool import read_pool

DATA = Path(os.environ.get("IRDS_DATA", "../shared/data")).resolve()
MATH = DATA / "pools" / "math_train.parquet"
COUNTS = ["--pass-rate", "pass_rate_qwen25_1p5b_instruct", "--rollouts", "50", "--out", "subset.parquet"]
IRDS = ["select", MATH, *COUNTS, "--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--report", "report.html"]
COMMANDS = {
    "--help": ["--help"],
    "select, MATH train, budget 1,500": [*IRDS, "--budget", "1500"],
    "the same again, budget 3,000": [*IRDS, "--budget", "3000"],
    "select --method band, MATH train": ["select", MATH, *COUNTS, "--method", "band", "--budget", "1500"],
    "check, MATH train against MATH500": ["check", MATH, "--against", DATA / "benchmarks" / "math500.jsonl"],
    "check, 1.8 million rows of Parquet": ["check", "copies.parquet"],
    "check, 1.8 million rows of JSONL": ["check", "copies.jsonl"],
}


def write_copies(folder):
    """18,000 prompts in verl's layout, inside a long shared instruction, 100 times over."""
    pools = [read_pool(path) for path in (MATH, DATA / "pools" / "gsm8k_train.jsonl")]
    problems = [(pool.texts[index], pool.gold(index)) for pool in pools for index in range(len(pool))]
    problems += [(f"{text} Then add {n}.", gold) for n, (text, gold) in enumerate(problems[: 18_000 - len(problems)])]
    opening = "Work through the problem below with care, and end your reply with a line that gives the result alone."
    frame = pd.DataFrame(
        {
            "data_source": "copies",
            "prompt": [{"role": "user", "content": f"{opening}\n\n{text}\n\nDo not forget that last line."}],
            "reward_model": {"ground_truth": gold, "style": "rule"},
            "extra_info": {"index": f"{index:036}"},
        }
        for index, (text, gold) in enumerate(problems)
    )
    pq.write_table(pa.concat_tables([pa.Table.from_pandas(frame)] * 100), folder / "copies.parquet")
    with (folder / "copies.jsonl").open("w") as file:
        file.writelines([frame.to_json(orient="records", lines=True)] * 100)


def timed(arguments, folder):
    start = time.perf_counter()
    command = [Path(sys.executable).with_name("irds"), *arguments]
    _, status, usage = os.wait4(subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL).pid, 0)
    assert status == 0, arguments
    return time.perf_counter() - start, usage.ru_maxrss / 2**20


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        with ProcessPoolExecutor(1) as other:  # A child's peak memory starts at its parent's, so this one stays small.
            other.submit(write_copies, Path(scratch)).result()
        for label, arguments in COMMANDS.items():
            seconds, gigabytes = timed(arguments, scratch)
            print(f"| {label} | {seconds:.1f} s | {gigabytes:.1f} GB |", flush=True)
