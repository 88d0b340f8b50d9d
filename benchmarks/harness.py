"""Times voxloom beside its peers in one run, after checking that they compute the same thing."""

import ctypes
import gc
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

Job = Callable[[], Any]


@dataclass(frozen=True)
class Timing:
    """Milliseconds and MiB. The first call, which may compile, is kept apart."""

    median: float
    spread: float  # the interquartile range
    first: float
    peak: float


@dataclass(frozen=True)
class Row:
    """One workload. `target` is the speed-up wanted over the fastest peer; `limit` is a time in ms to stay under."""

    name: str
    ours: Timing
    peers: dict[str, Timing]
    target: float | None = None
    limit: float | None = None

    @property
    def speedup(self) -> float | None:
        return min(peer.median for peer in self.peers.values()) / self.ours.median if self.peers else None

    @property
    def met(self) -> bool:
        fast = self.target is None or (self.speedup or 0) >= self.target
        return fast and (self.limit is None or self.ours.median <= self.limit)

    def __str__(self) -> str:
        times = {"voxloom": self.ours, **self.peers}
        text = ", ".join(f"{name} {t.median:.4g} ±{t.spread:.2g} ms {t.peak:.0f} MiB" for name, t in times.items())
        ratio = f" = {self.speedup:.2f}x" if self.peers else ""
        return f"{self.name}: {text}{ratio}{'' if self.met else f'  MISSES {self.target or self.limit}'}"


def _wall(job: Job, device: str) -> float:
    if device == "cuda":
        torch.cuda.synchronize()
    start = time.perf_counter()
    job()
    if device == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3


def _kernels(job: Job, device: str, calls: int = 5) -> float:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(calls):
            job()
        torch.cuda.synchronize()
    return sum(event.self_device_time_total for event in profile.key_averages()) / calls / 1e3


def _status_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def peak_memory(job: Job, device: str) -> float:
    """The most memory that a job adds, in MiB: PyTorch's allocations on a GPU, resident pages on the CPU (Linux)."""
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        job()
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _status_mib("VmRSS")
    job()
    return _status_mib("VmHWM") - before


def compare(
    name: str,
    ours: Job,
    peers: dict[str, Job],
    agree: Callable[[Any, Any, str], None] | None,
    *,
    device: str = "cpu",
    target: float | None = None,
    limit: float | None = None,
    kernel_time: bool = False,
    peer_scale: float = 1.0,
) -> Row:
    """Time jobs in alternating rounds, so that a drifting machine treats all alike, and print the row.

    Args:
        name: The workload, as the table shows it.
        ours: Runs voxloom, through its public API.
        peers: The same job on each peer, by name.
        agree: `agree(our_result, peer_result, peer_name)` raises unless they match.
        device: "cpu" or "cuda".
        target: The speed-up wanted over the fastest peer.
        limit: The time wanted, in ms.
        kernel_time: Add up the GPU's kernel times instead of reading the clock.
        peer_scale: Multiplies the peers' times, where they are a yardstick that does a different amount of work.
    """
    jobs = {"voxloom": ours, **peers}
    results: dict[str, Any] = {}
    first = {who: _wall(lambda who=who: results.update({who: jobs[who]()}), device) for who in jobs}
    for who in peers:
        if agree is not None:
            agree(results["voxloom"], results[who], who)
    results.clear()
    samples: dict[str, list[float]] = {who: [] for who in jobs}
    for _ in range(9 if device == "cuda" and not kernel_time else 3):
        for who, job in jobs.items():
            if kernel_time:
                samples[who].append(_kernels(job, device))
                continue
            trial = _wall(job, device)  # lets the previous job's threads stop spinning; a long one is a fair sample
            calls = int(min(300 if trial < 2 and device == "cpu" else 30, (50 if device == "cuda" else 400) / trial))
            samples[who] += [_wall(job, device) for _ in range(calls)] or [trial]
    timings = {}
    for who, job in jobs.items():
        scale = 1 if who == "voxloom" else peer_scale
        low, median, high = statistics.quantiles([scale * sample for sample in samples[who]], n=4, method="inclusive")
        timings[who] = Timing(median, high - low, first[who], peak_memory(job, device))
    row = Row(name, timings.pop("voxloom"), timings, target, limit)
    print(row, flush=True)
    return row
