"""Run every Python example in the README and the docs, in page order."""

import re
from pathlib import Path

import pytest
from matplotlib import pyplot as plt

ROOT = Path(__file__).parent.parent


def extract_examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def run_examples(page):
    exec(compile("\n".join(extract_examples(page)), page.name, "exec"), {"__name__": "example"})
    plt.close("all")


# tests/tools and tests/on_dask run these, with the packages and the network that they need.
EXCLUDED_PAGES = ("tools.md", "dask.md", "spark.md")
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = [page for page in PAGES if extract_examples(page) and page.name not in EXCLUDED_PAGES]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_examples_run_without_error(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page)
