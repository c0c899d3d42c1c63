import socket
import sys

import pytest
from test_docs import ROOT, run_examples


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", ["dask.md", pytest.param("spark.md", marks=pytest.mark.spark)])
def test_cluster_page_examples_run_without_error(page, tmp_path, monkeypatch):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Use the make target."
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
    monkeypatch.setenv("PYSPARK_PYTHON", sys.executable)
    run_examples(ROOT / "docs" / "how-to" / page)
