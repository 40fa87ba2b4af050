"""Time the reflection commands with no language model, from the start of the process and with an empty store.

python benchmarks/reflect_speed.py
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from reflect_classifier import read

from irds.reflection.budget import Items, choose
from irds.reflection.demo import demo_records


def timed(command, records, *flags):
    with tempfile.TemporaryDirectory() as folder:
        with (Path(folder) / "logs.jsonl").open("w") as file:
            file.writelines(json.dumps(record) + "\n" for record in records)
        arguments = [Path(sys.executable).with_name("irds"), "reflect", command, "logs.jsonl", "--out", "out.jsonl"]
        start = time.perf_counter()
        process = subprocess.Popen(
            [*arguments, *flags], cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        assert status == 0
        with (Path(folder) / "out.jsonl").open() as file:
            return seconds, sum(json.loads(line)["tokens"] for line in file), usage.ru_maxrss / 1024


def copies(trajectories, count):
    """Each copy's texts differ, so that no cache of repeated text flatters the time."""
    for copy in range(count):
        for item in trajectories:
            messages = [
                {
                    **message,
                    "content": message["content"] and message["content"].replace(" the ", f" the {copy} ") + " " * copy,
                }
                for message in item.messages
            ]
            yield {"task_id": f"{copy}/{item.task_id}", "success": item.success, "messages": messages}


if __name__ == "__main__":
    print(f"Load average at the start: {os.getloadavg()[0]:.1f}")
    corpora = {
        "all public logs": ("alfworld_inline", "r1_traces", "reflexion", "tau_bench"),
        "r1_traces": ("r1_traces",),
    }
    for label, names in corpora.items():
        trajectories = [item for name in names for item in read(name)]
        for count in (1, 10):
            seconds, tokens, memory = timed("profile", copies(trajectories, count))
            speed = f"{tokens / seconds:,.0f} a second"
            print(f"profile {label} x{count}: {tokens:,} tokens, {seconds:.1f} s, {speed}, {memory:.0f} MB")
    for size in (10_000, 100_000):
        draw = np.random.default_rng(0)
        patterns = [set(draw.zipf(1.3, draw.integers(1, 4)) % 2000) for _ in range(size)]
        items = Items((draw.random(size) ** 3).tolist(), draw.integers(200, 8000, size).tolist(), patterns)
        start = time.perf_counter()
        choose(items, sum(items.costs) // 5)
        print(f"choose among {size:,} random items: {time.perf_counter() - start:.1f} s")
    for size in (10_000, 100_000):
        seconds, _, memory = timed("curate", demo_records(size // 4), "--budget", str(20 * size))
        print(f"curate {size:,} demo trajectories, from file to file: {seconds:.1f} s, {memory:.0f} MB")
