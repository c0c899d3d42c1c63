"""Helpers to measure time and peak memory."""

import tracemalloc
from time import perf_counter

import numpy as np


def time_interleaved(*calls, seconds=0.3, min_repeats=3):
    """Return each call's median time, interleaving the calls so that noise affects all equally."""
    times, start_time = [], perf_counter()
    while len(times) < min_repeats or perf_counter() - start_time < seconds:
        times.append([0.0] * len(calls))
        for index in np.roll(range(len(calls)), len(times)):
            call_start_time = perf_counter()
            calls[index]()
            times[-1][index] = perf_counter() - call_start_time
        if perf_counter() - start_time > 40 * seconds:
            break
    return np.median(times, axis=0)


def measure_peak_mb(call):
    tracemalloc.start()
    call()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak_bytes / 1e6


def format_duration(seconds):
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.3g} {unit}"
