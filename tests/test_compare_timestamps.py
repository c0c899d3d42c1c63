"""Tests for `compare_starts(..., timestamps=...)`."""

import pickle
from datetime import date

import numpy as np
import pandas as pd
import pytest
from conftest import make_lightgbm
from matplotlib import pyplot as plt
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import log_loss
from sklearn.model_selection import KFold

from basescore import InitScoreClassifier, compare_starts

REGULARIZED = "log_odds + regularization"
month_of_row = np.random.default_rng(0).permutation(np.arange(1600) // 400)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def compare_unregularized(X, y, starts="log_odds", **kwargs):
    model = InitScoreClassifier(make_lightgbm(), regularize=False)
    return compare_starts(model, X, y, starts=starts, **kwargs)


@pytest.mark.parametrize("cv", [3, 5])
def test_default_folds_train_on_all_earlier_rows(data, cv):
    result = compare_unregularized(data.X, data.y, timestamps=month_of_row, cv=cv)
    splits = [(month_of_row < month, month_of_row == month) for month in (1, 2, 3)]
    expected = compare_unregularized(data.X, data.y, cv=splits)
    assert_array_equal(result.curves["log_odds"], expected.curves["log_odds"])


@pytest.mark.parametrize("options", [{}, {"n_iter_no_change": 2}])
def test_fit_receives_timestamps_and_groups_of_training_rows(
    make_estimator, data, monkeypatch, options
):
    calls = []
    fit = InitScoreClassifier.fit

    def record_fit(self, *args, **kwargs):
        calls.append(kwargs)
        return fit(self, *args, **kwargs)

    monkeypatch.setattr(InitScoreClassifier, "fit", record_fit)
    groups = np.arange(1600) // 8
    model = InitScoreClassifier(make_estimator(), **options)
    result = compare_starts(model, data.X, data.y, timestamps=month_of_row, groups=groups)
    train = month_of_row < 3
    assert_array_equal(calls[-1]["timestamps"], month_of_row[train])
    assert_array_equal(calls[-1]["groups"], groups[train])
    model.fit(data.X[train], data.y[train], timestamps=month_of_row[train], groups=groups[train])
    expected = log_loss(data.y[~train], model.predict_proba(data.X[~train]))
    assert result.final_loss[REGULARIZED][-1] == pytest.approx(expected)


def test_splitter_overrides_forward_folds(data):
    result = compare_unregularized(data.X, data.y, timestamps=month_of_row, cv=KFold(2))
    expected = compare_unregularized(data.X, data.y, cv=KFold(2))
    assert_array_equal(result.curves["log_odds"], expected.curves["log_odds"])
    assert result.rates_by_period["from"] == [0, 1, 2, 3]


def test_constant_timestamps_are_ignored(data):
    result = compare_starts(make_lightgbm(), data.X, data.y, timestamps=np.ones(1600), cv=2)
    assert str(result) == str(compare_starts(make_lightgbm(), data.X, data.y, cv=2))
    with pytest.raises(ValueError, match="timestamps= with two or more distinct values"):
        result.plot_rates()


def test_folds_that_lack_class_are_skipped(data):
    result = compare_unregularized(data.X, data.y & (month_of_row > 0), timestamps=month_of_row)
    assert result.rates_by_period["from"] == [2, 3]
    with pytest.raises(ValueError, match="before the last period of timestamps lack a class"):
        compare_unregularized(data.X, data.y & (month_of_row == 3), timestamps=month_of_row)


@pytest.mark.parametrize("target", ["y", "three"])
def test_rates_match_weighted_means_of_manually_trained_model(data, target):
    y = getattr(data, target)
    dates = pd.Series(np.datetime64("2024-01") + month_of_row.astype("timedelta64[M]"))
    result = compare_unregularized(data.X, y, timestamps=dates, sample_weight=data.w)
    table = pd.DataFrame(pickle.loads(pickle.dumps(result)).rates_by_period)
    april = table[table["from"] == date(2024, 4, 1)]

    train = month_of_row < 3
    model = InitScoreClassifier(make_lightgbm(), regularize=False)
    proba = model.fit(data.X[train], y[train], data.w[train]).predict_proba(data.X[~train])
    classes = slice(1, None) if target == "y" else slice(None)
    predicted = np.average(proba, axis=0, weights=data.w[~train])
    observed = np.average(y[~train, None] == model.classes_, axis=0, weights=data.w[~train])
    assert april["class"].tolist() == model.classes_[classes].tolist()
    assert set(april["rows"]) == {400}
    assert_allclose(april["predicted log_odds"], predicted[classes], rtol=1e-3)
    assert_allclose(april["observed"], observed[classes], rtol=1e-3)
    assert "2024-04-01" in str(result)
    assert "2024-04-01" in result._repr_html_()


def test_plot_has_rate_panel_with_plain_text_labels(data):
    name = r"$\nonsense$"
    y = np.where(data.y, name, "#")
    result = compare_unregularized(data.X, y, starts={name: "zero"}, timestamps=month_of_row)
    figure = result.plot().figure
    figure.canvas.draw()
    _, ax = figure.axes
    assert ax.get_ylabel() == f"rate of class {name}"
    assert ax.get_legend().get_texts()[0].get_text() == name
    expected = [data.y[month_of_row == month].mean() for month in (1, 2, 3)]
    assert_allclose(ax.lines[-1].get_ydata(), expected, rtol=1e-3)
