"""Format Markdown tables and write them to the docs between `<!-- name -->` markers."""

import argparse
import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

import lightgbm
import xgboost

ROOT = Path(__file__).resolve().parent.parent


def format_table(headings, rows):
    rows = [[str(cell) for cell in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths, strict=True))} |" for row in rows)


def publish(name, text, *, write):
    print(f"\n{name}\n\n{text}", flush=True)
    if write:
        section = re.compile(rf"(<!-- {name} -->\n).*?(<!-- end -->)", flags=re.DOTALL)
        (path,) = (page for page in ROOT.glob("docs/*.md") if section.search(page.read_text()))
        path.write_text(
            section.sub(lambda match: f"{match[1]}\n{text}\n\n{match[2]}", path.read_text())
        )


def parse_write_flag(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--write", action="store_true", help="update the docs")
    return parser.parse_args().write


def describe_machine():
    libraries = ", ".join(f"{name} {version(name)}" for name in ("numpy", "scikit-learn", "pandas"))
    return (
        f"{os.cpu_count()} cores, {platform.system()} {platform.machine()}, Python "
        f"{platform.python_version()}, {libraries}, LightGBM {lightgbm.__version__}, "
        f"XGBoost {xgboost.__version__}."
    )
