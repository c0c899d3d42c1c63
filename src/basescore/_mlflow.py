"""Pausing MLflow's autologging."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# A stack of the flag's previous values, one per active pause. Pauses in several threads may end in
# any order, and the last to end restores the original value.
_saved_flags: list[bool] = []
_flag_lock = threading.Lock()


@contextmanager
def pause_autologging() -> Iterator[None]:
    """Prevent MLflow from logging a booster before its init score and calibration are applied.

    MLflow's `disable_autologging` cannot be nested, because it clears a global flag on exit,
    even if an outer call still needs it. So the flag is set and restored here:
    https://github.com/mlflow/mlflow/blob/master/mlflow/utils/autologging_utils/__init__.py
    """
    mlflow: Any = sys.modules.get("mlflow.utils.autologging_utils")
    if mlflow is None:
        yield
        return
    with _flag_lock:
        _saved_flags.append(mlflow._AUTOLOGGING_GLOBALLY_DISABLED)
        mlflow._AUTOLOGGING_GLOBALLY_DISABLED = True
    try:
        yield
    finally:
        with _flag_lock:
            mlflow._AUTOLOGGING_GLOBALLY_DISABLED = _saved_flags.pop()
