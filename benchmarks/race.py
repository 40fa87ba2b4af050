"""Time contenders one after another, each in a fresh process, so that its peak memory is its own."""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

DATA = Path(os.environ.get("IRDS_DATA", Path(__file__).resolve().parents[2] / "shared" / "data"))
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Timed:
    result: Any
    seconds: float
    gigabytes: float  # The peak of the process, or of the GPU if one was used.

    def __str__(self):
        return f"{self.seconds:.2f} s, {self.gigabytes:.1f} GB"


def _measure(prepare, arguments):
    import resource
    import sys

    work = prepare(*arguments)
    torch = sys.modules.get("torch")
    on_gpu = torch is not None and torch.cuda.is_initialized()
    start = time.perf_counter()
    result = work()
    if on_gpu:
        torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    peak = torch.cuda.max_memory_allocated() if on_gpu else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return Timed(result, seconds, peak / 2**30)


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other:
        return other.submit(function, *arguments).result()


def timed(prepare, *arguments):
    """`prepare(*arguments)` makes the inputs and returns the work, which alone is timed."""
    return in_new_process(_measure, prepare, arguments)


def _product_rate(device, dtype):
    import torch

    from irds.engines.models import choose_device

    device, dtype = choose_device(device, dtype)
    size = 2048 if device == "cpu" else 8192
    square, best = torch.randn(size, size, device=device).to(getattr(torch, dtype)), float("inf")
    for _ in range(5):
        start = time.perf_counter()
        float((square @ square)[0, 0])
        best = min(best, time.perf_counter() - start)
    return 2 * size**3 / best, f"{torch.cuda.get_device_name() if device == 'cuda' else device}, {dtype}"


def product_rate(device=None, dtype=None):
    """The machine's floating-point operations a second in a large matrix product."""
    rate, name = in_new_process(_product_rate, device, dtype)
    print(f"{name}, {psutil.cpu_count()} cores: {rate / 1e9:,.0f} GFLOP/s in a matrix product", flush=True)
    return rate


def report(row, ours, peer_name=None, peer=None, *remarks):
    against = [f"{peer_name}: {peer}", f"{peer.seconds / ours.seconds:.1f}x"] if peer else []
    print(" | ".join([row, f"irds: {ours}", *against, *remarks]), flush=True)
