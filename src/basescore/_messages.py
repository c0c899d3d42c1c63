"""Warnings, error message formatting and optional dependencies."""

import importlib
import os
import warnings
from collections.abc import Iterable
from itertools import islice
from types import ModuleType

# How many values a message lists before it ends in an ellipsis.
MAX_SHOWN_VALUES = 5
_PACKAGE_DIRECTORY = os.path.dirname(__file__) + os.sep


class BasescoreWarning(UserWarning):
    """The category of every warning that basescore issues."""


def warn(message: str) -> None:
    """Issue a warning attributed to the first stack frame outside this package."""
    warnings.warn(message, BasescoreWarning, skip_file_prefixes=(_PACKAGE_DIRECTORY,))


def format_values(values: Iterable[object]) -> str:
    """Return the reprs of the first few `values`, followed by "..." if there are more."""
    shown = [repr(value) for value in islice(values, MAX_SHOWN_VALUES + 1)]
    if len(shown) > MAX_SHOWN_VALUES:
        shown[-1] = "..."
    return ", ".join(shown)


def import_optional(module: str, extra: str) -> ModuleType:
    """Return `module`, or raise ModuleNotFoundError that names the `extra` to install."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This feature requires {module.partition('.')[0]}. Install it with "
            f'`pip install ".[{extra}]"` in a checkout of basescore.',
            name=error.name,
        ) from error


def check_version(library: ModuleType, minimum: tuple[int, int]) -> None:
    """Raise ImportError if the major and minor version of `library` are below `minimum`."""
    installed = tuple(map(int, library.__version__.split(".")[:2]))
    if installed < minimum:
        requirement = f"{library.__name__}>={minimum[0]}.{minimum[1]}"
        raise ImportError(
            f"basescore requires {requirement}, but {library.__version__} is installed. Uninstall "
            f'it, including any CPU-only build, and run `pip install "{requirement}"`.'
        )
