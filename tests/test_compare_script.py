"""Tests for the `benchmarks/compare.py` command line on common CSV and Parquet variants."""

import importlib
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from test_docs import ROOT

from basescore import compare_starts


@pytest.fixture(scope="module")
def portfolio(data):
    columns = {
        "debt [k]": data.X[:300, 0].round(2),
        "town": np.where(data.X[:300, 1] > 0, "Köln", "Bern"),
    }
    return pd.DataFrame(columns).assign(bad=np.where(data.y[:300], "yes", "no"))


@pytest.fixture(scope="module")
def script():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "benchmarks")
        return importlib.import_module("compare")


@pytest.fixture
def loans():
    columns = {"income": [950, 1250, 23400, 4000], "city": ["Paris", "Orléans"] * 2}
    return pd.DataFrame(columns).assign(bad=[0, 1, 1, 0])


@pytest.fixture
def read_table(script, tmp_path):
    def read_table(name, *options):
        argv = [str(tmp_path / name), "--target", "bad", *options]
        return script.load_table(script.parse_arguments(argv))

    return read_table


def assert_table_equal(table, loans):
    assert table.X.to_numpy().tolist() == loans[["income", "city"]].to_numpy().tolist()
    assert table.y.tolist() == loans.bad.tolist()


def run_script(path, *options):
    command = [sys.executable, ROOT / "benchmarks" / "compare.py", path, "--target", "bad"]
    command += ["--starts", "log_odds", "--set", "n_estimators=5", *options]
    return subprocess.run(command, cwd=path.parent, capture_output=True, encoding="utf-8")


def test_csv_parquet_and_decimal_comma_files_give_same_output(portfolio, tmp_path):
    portfolio.to_csv(tmp_path / "plain.csv", index=False)
    portfolio.to_csv(tmp_path / "german.csv", index=False, sep=";", decimal=",")
    portfolio.to_parquet(tmp_path / "book.parquet")
    expected = run_script(tmp_path / "plain.csv").stdout
    assert f"300 rows, {(portfolio.bad == 'yes').mean():.2%} positive" in expected
    assert "town: 2 categories" in expected
    assert (tmp_path / "build" / "compare.png").is_file()
    assert run_script(tmp_path / "book.parquet", "--positive", "yes").stdout == expected
    assert run_script(tmp_path / "german.csv", "--decimal", ",").stdout == expected
    failed_run = run_script(tmp_path / "german.csv")
    assert failed_run.returncode == 1
    assert re.search(r"'debt \[k\]' looks like numbers.*--decimal", failed_run.stderr)


@pytest.mark.parametrize(
    ("name", "csv_kwargs", "options"),
    [
        ("a.csv", {"encoding": "latin-1"}, ["--encoding", "latin-1"]),
        ("a.csv", {"encoding": "utf-16", "sep": "\t"}, ["--encoding", "utf-16"]),
        ("a.csv", {"encoding": "utf-8-sig", "quoting": 1}, []),
        ("a.csv", {"encoding": "utf-8-sig", "index": True}, []),
        ("a.csv", {"index": True}, []),
        ("a.csv", {"sep": "|"}, ["--separator", "|"]),
        ("a.csv.gz", {}, []),
    ],
)
def test_csv_encodings_and_dialects_give_same_table(
    loans, read_table, tmp_path, name, csv_kwargs, options
):
    loans.to_csv(tmp_path / name, **{"index": False} | csv_kwargs)
    assert_table_equal(read_table(name, *options), loans)


@pytest.mark.parametrize("file_format", ["csv", "parquet"])
def test_path_is_not_parsed_as_glob_or_partition(loans, read_table, tmp_path, file_format):
    (tmp_path / "income=9").mkdir()
    getattr(loans, f"to_{file_format}")(tmp_path / f"income=9/d[1].{file_format}", index=True)
    getattr(loans[:2], f"to_{file_format}")(tmp_path / f"income=9/d1.{file_format}")
    assert_table_equal(read_table(f"income=9/d[1].{file_format}"), loans)


def test_ambiguous_thousands_separator_raises_unless_specified(loans, read_table, tmp_path):
    with_separators = loans.assign(income=["950", "1.250", "23.400", "4.000"])
    with_separators.to_csv(tmp_path / "a.csv", sep=";", index=False)
    with pytest.raises(ValueError, match=r"'income'.*'1\.250'.*--thousands"):
        read_table("a.csv")
    assert_table_equal(read_table("a.csv", "--thousands", "."), loans)
    assert read_table("a.csv", "--decimal", ".").X[0].tolist() == [950, 1.25, 23.4, 4]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("a,b,bad\n1,2,0\n3,4,5,1\n", [], "Expected 3 fields in line 3, saw 4"),
        ("a,b,bad\n1,2,0,7\n3,4,1,7\n", [], "Expected 3 fields in line 2, saw 4"),
        ("bad,a,b\n0,1,2\n1,3\n", [], "Expected 3 fields in row 3, saw 2"),
        ("Loans, 2026\n \na,b,bad\n1,2,0\n", [], "--skip"),
        ("a,bad\nOrléans,0\n", [], "--encoding"),
        ("a,a,bad\n1,2,0\n", [], "Two columns are named 'a'"),
        ("a,bad\n007,0\n012,1\n", [], "--categories"),
        ("a,bad\n1.5,0\n2.25,1\n", ["--thousands", "."], "'1.5' make it text"),
        ("a,t,bad\n1,01/02/2024,0\n2,03/02/2024,1\n", ["--time", "t"], "--time-format"),
        ("a,g,bad\n1,,0\n2,x,1\n", ["--groups", "g"], "'g' is empty in 1 rows"),
    ],
)
def test_invalid_file_raises_with_specific_message(read_table, tmp_path, text, options, message):
    (tmp_path / "a.csv").write_text(text, encoding="latin-1")
    with pytest.raises(ValueError, match=message):
        read_table("a.csv", *options)


def test_column_options_are_applied(read_table, tmp_path):
    rows = ["Loans", "id,zip,debt,n,t,bad", "1,01,?,2,01/02/2024,late", "2,02,3,5,02/01/2024,paid"]
    (tmp_path / "a.csv").write_text("\n".join(rows))
    options = "--skip 1 --drop id --categories zip --missing ? --weight n --positive late"
    table = read_table("a.csv", *options.split(), "--time", "t", "--time-format", "%d/%m/%Y")
    assert table.X[0].tolist() == ["01", "02"]
    np.testing.assert_array_equal(table.X[1], [np.nan, 3])
    assert table.y.tolist() == [True, False]
    assert table.weights.tolist() == [2, 5]
    assert table.times.dt.month.tolist() == [2, 1]


def test_prefixed_params_apply_only_to_named_booster(script):
    def resolve_params(library, *assignments):
        return script.resolve_params(library, [script.parse_param(text) for text in assignments])

    assignments = "xgboost.max_depth=2", "max_depth=3", "lightgbm.is_unbalance=true"
    assert resolve_params("LightGBM", *assignments) == {"max_depth": 3, "is_unbalance": True}
    assert resolve_params("XGBoost", *assignments) == {"max_depth": 2}
    with pytest.raises(ValueError, match=r"XGBoost.*write lightgbm\.num_leaves"):
        resolve_params("XGBoost", "num_leaves=8")
    with pytest.raises(ValueError, match="Did you mean 'scale_pos_weight'"):
        resolve_params("LightGBM", "scale_pos_wieght=10")


@pytest.mark.parametrize(
    "date_format",
    [
        *("%Y-%m-%d", "%Y-%m-%dT%H:%M", "%Y-%m-%dT%H:%M:%S.%fZ", "%Y-%m-%d %H:%M UTC"),
        *("%Y%m%dT%H%M%SZ", "%m/%d/%Y %I:%M %p", "%m/%d/%y %I:%M %p", "%I:%M%p", "%H:%M CET"),
        *("%d-%b-%y", "%d%b%Y:%H:%M:%S", "%b-%y", "%B %Y", "%Y-%b-%d", "%A, %B %dth, %Y at %H:%M"),
        *("%a %b %d %H:%M:%S %Y", "%a, %d %b %Y %H:%M:%S GMT", "%d. März %Y", "%d-janv.-%y"),
        *("%Y年%m月%d日", "%YQ1", "Q3 %Y", "%G-W%V"),
    ],
)
def test_date_feature_raises_unless_declared_categorical(loans, read_table, tmp_path, date_format):
    dates = pd.date_range("2012-01-01 06:16", periods=4, freq="1000h").strftime(date_format)
    loans.assign(opened=dates).to_csv(tmp_path / "a.csv")
    with pytest.raises(ValueError, match=r"'opened' looks like.*dates.*--time"):
        read_table("a.csv")
    assert read_table("a.csv", "--categories", "opened").X[2].tolist() == dates.tolist()


@pytest.mark.parametrize(
    "value", ["May", "Monday", "A1", "36 months", "Market 2", "10+ years", "SKU-2012-01", "Q1"]
)
def test_text_that_is_not_date_is_categorical(loans, read_table, tmp_path, value):
    loans.assign(code=value).to_csv(tmp_path / "a.csv")
    assert read_table("a.csv").X[2].tolist() == [value] * 4


def test_column_names_match_in_another_case_if_unambiguous(read_table, tmp_path):
    (tmp_path / "a.csv").write_text("id,ID,Zip,N,G,T,BAD\n1,7,01,2,a,5,0\n2,8,02,3,b,6,1\n")
    options = ["--categories", "zip", "--weight", "n", "--groups", "g", "--time", "t", "--drop"]
    table = read_table("a.csv", *options, "id")
    assert table.X.to_numpy().tolist() == [[7, "01"], [8, "02"]]
    assert (table.y.tolist(), table.weights.tolist()) == ([False, True], [2, 3])
    assert (table.groups.tolist(), table.times.tolist()) == ([0, 1], [5, 6])
    with pytest.raises(ValueError, match=r"'Id' matches the columns \['id', 'ID'\]"):
        read_table("a.csv", *options, "Id")


@pytest.mark.parametrize("positive", ["impay\u00e9", "impaye\u0301"])
def test_target_labels_are_unicode_normalized(loans, read_table, tmp_path, positive):
    loans.assign(bad=["ok", "impay\u00e9", "impaye\u0301", "ok"]).to_csv(tmp_path / "a.csv")
    assert_table_equal(read_table("a.csv", "--positive", positive), loans)


@pytest.mark.parametrize(("option", "argument"), [("--groups", "groups"), ("--time", "timestamps")])
def test_splits_and_params_are_passed_to_compare_starts(
    script, portfolio, tmp_path, monkeypatch, option, argument
):
    calls = []

    def record_call(booster, X, y, **kwargs):
        calls.append((booster, X, kwargs))
        return compare_starts(booster, X, y, **kwargs)

    monkeypatch.setattr(script, "compare_starts", record_call)
    month = np.arange(len(portfolio)) % 3
    portfolio.assign(month=month).to_csv(tmp_path / "a.csv")
    argv = [tmp_path / "a.csv", "--target", "bad", option, "month", "--plot", tmp_path / "a.png"]
    argv += ["--starts", "default", "--set", "n_estimators=2", "scale_pos_weight=10"]
    script.main(script.parse_arguments(map(str, argv)))
    script.plt.close()
    assert len(calls) == 2
    for booster, X, kwargs in calls:
        assert booster.get_params()["scale_pos_weight"] == 10
        assert X.shape[1] == 2
        np.testing.assert_array_equal(kwargs[argument], month)
