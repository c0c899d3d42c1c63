from test_docs import ROOT, run_examples


def test_tools_page_examples_run_without_error(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    run_examples(ROOT / "docs" / "how-to" / "tools.md")
