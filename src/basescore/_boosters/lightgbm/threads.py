"""A single thread count for all concurrent calls from this package into LightGBM.

LightGBM's thread count is process-global, and it crashes if the count changes during a call:
https://github.com/microsoft/LightGBM/blob/master/src/utils/openmp_wrapper.cpp

A concurrent call therefore uses the active count. A fit that requests another count first waits for
active predictions to finish, because under continuous serving it would otherwise never get it.
No call waits for a fit to finish.
"""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache

from joblib import cpu_count

from basescore._boosters.lightgbm.params import Params, get_aliases
from basescore._typing import Kwargs

# Cached, because `cpu_count` is slow compared with a single-row prediction.
_count_cores = cache(cpu_count)


@dataclass
class _ActiveCalls:
    n_threads: int = 0  # The thread count that all active calls use.
    n_calls: int = 0  # Fits and predictions together.
    n_fits: int = 0


_active_calls = _ActiveCalls()
# Guards `_active_calls`, and is notified when a call ends.
_call_ended = threading.Condition()
# A waiting fit holds this lock, so that new predictions cannot starve it.
_entry_lock = threading.Lock()


def lock_for_prediction(requested_threads: int) -> AbstractContextManager[int]:
    """Return a context manager that yields the thread count for a short call."""
    return _register_call(requested_threads, is_fit=False)


def lock_for_fit(requested_threads: int) -> AbstractContextManager[int]:
    """Return a context manager that yields `requested_threads`, or another active fit's count."""
    return _register_call(requested_threads, is_fit=True)


@contextmanager
def _register_call(requested_threads: int, is_fit: bool) -> Iterator[int]:
    """Register an active call and yield the thread count, which is fixed until the call ends."""

    def can_begin() -> bool:
        is_idle = _active_calls.n_calls == 0
        accepts_any_count = not is_fit or _active_calls.n_fits > 0
        return is_idle or accepts_any_count or _active_calls.n_threads == requested_threads

    with _entry_lock, _call_ended:
        _call_ended.wait_for(can_begin)
        if _active_calls.n_calls == 0:
            _active_calls.n_threads = requested_threads
        _active_calls.n_calls += 1
        if is_fit:
            _active_calls.n_fits += 1
    try:
        yield _active_calls.n_threads
    finally:
        with _call_ended:
            _active_calls.n_calls -= 1
            if is_fit:
                _active_calls.n_fits -= 1
            _call_ended.notify()


def get_thread_params(params: Params, requested_threads: int, n_threads: int) -> Kwargs:
    """Return the overrides that change `params` from `requested_threads` to `n_threads`."""
    if n_threads == requested_threads:
        return {}
    names_in_use = params.keys() & get_aliases("num_threads")
    return dict.fromkeys(names_in_use or ["num_threads"], n_threads)


def resolve_thread_count(n_jobs: int | None) -> int:
    """Return the number of threads that `LGBMClassifier` uses for a value of `n_jobs`."""
    if n_jobs is None:
        return int(_count_cores(only_physical_cores=True))
    n_jobs = int(n_jobs)
    if n_jobs < 0:
        # As in joblib, -1 is every core, and -2 is all but one.
        return max(int(_count_cores()) + 1 + n_jobs, 1)
    return n_jobs
