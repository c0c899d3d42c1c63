"""Categories are matched by value, regardless of the data frame type."""

from decimal import Decimal

import lightgbm as lgb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xgboost as xgb
from conftest import make_lightgbm, make_xgboost, predict_native
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, logit
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator

from basescore import InitScoreClassifier, ScorecardInitEstimator, log_loss

TOWN_NAMES = ["Bern", "Köln", "München", "Nürnberg", "Zürich", "北京"]
ASCII_NAMES = list("abcdef")
POSITIVE_RATES = np.array([0.05, 0.6, 0.2, 0.8, 0.35, 0.5])
FRAME_FACTORIES = {
    "pandas category": lambda k, x, categories: pd.DataFrame(
        {"k": pd.Categorical(k, categories), "x": x}
    ),
    "pandas text": lambda k, x, _: pd.DataFrame({"k": k, "x": x}, index=range(len(k), 0, -1)),
    "Polars text": lambda k, x, _: pl.DataFrame({"k": k, "x": x}),
    "Polars category": lambda k, x, _: pl.DataFrame(
        {"k": pl.Series(k, dtype=pl.Categorical), "x": x}
    ),
    "Polars enum": lambda k, x, categories: pl.DataFrame(
        {"k": pl.Series(k, dtype=pl.Enum(categories)), "x": x}
    ),
    "Arrow text": lambda k, x, _: pa.table({"k": k, "x": x}),
    "Arrow dictionary": lambda k, x, _: pa.table({"k": pa.array(k).dictionary_encode(), "x": x}),
}
make_pandas_frame = FRAME_FACTORIES["pandas category"]


def make_data(seed, names, present_codes=range(6), n_rows=2000):
    """Return category values, a numeric feature and labels. Missing values have their own rate."""
    rng = np.random.default_rng(seed)
    codes = rng.choice([*present_codes, -1], n_rows)
    x = rng.normal(size=n_rows)
    y = rng.random(n_rows) < expit(logit(np.append(POSITIVE_RATES, 0.9)[codes]) + x)
    return [None if code < 0 else names[code] for code in codes], x, y


@pytest.mark.parametrize("init", ["log_odds", ScorecardInitEstimator(), "booster"])
def test_every_frame_type_gives_same_model(make_estimator, init):
    k, x, y = make_data(0, TOWN_NAMES, range(5))
    k_val, x_val, y_val = make_data(1, TOWN_NAMES)
    init = make_estimator(n_estimators=3) if init == "booster" else init
    model = InitScoreClassifier(make_estimator(), init, n_iter_no_change=5)
    expected = None
    for make_frame in FRAME_FACTORIES.values():
        model.fit(
            make_frame(k, x, TOWN_NAMES[:5]),
            y,
            X_val=make_frame(k_val, x_val, TOWN_NAMES[::-1]),
            y_val=y_val,
        )
        for make_test_frame in FRAME_FACTORIES.values():
            proba = model.predict_proba(make_test_frame(k_val, x_val, TOWN_NAMES[::-1]))
            expected = proba if expected is None else expected
            assert_allclose(proba, expected, atol=1e-6)
    assert log_loss(y_val, expected) < 0.95 * log_loss(y_val, [y.mean()] * len(y))


@pytest.mark.parametrize("make_frame", FRAME_FACTORIES.values(), ids=list(FRAME_FACTORIES))
@pytest.mark.parametrize("init", ["log_odds", ScorecardInitEstimator()])
def test_single_row_gets_category_rate_and_unseen_category_is_missing(
    make_estimator, make_frame, init
):
    k, x, y = make_data(0, TOWN_NAMES, n_rows=8000)
    model = InitScoreClassifier(make_estimator(n_estimators=60, max_depth=3), init).fit(
        make_frame(k, x, TOWN_NAMES), y
    )
    single_row_proba = [
        model.predict_proba(make_frame([town], [0.0], [town]))[0, 1]
        for town in [*TOWN_NAMES, "Kiel"]
    ]
    assert_allclose(single_row_proba, [*POSITIVE_RATES, 0.9], atol=0.1)
    assert (
        single_row_proba[-1] == model.predict_proba(pd.DataFrame({"k": [None], "x": [0.0]}))[0, 1]
    )


@pytest.mark.parametrize("seed", range(6))
def test_chained_refreshes_agree_across_frame_types_and_category_orders(make_estimator, seed):
    rng = np.random.default_rng(seed)
    init = ScorecardInitEstimator()
    names = TOWN_NAMES
    seen_codes = set()
    previous = None
    for month in range(4):
        present_codes = rng.permutation(6)[:4]
        k, x, y = make_data(month, names, present_codes)
        make_frame = rng.choice(list(FRAME_FACTORIES.values()))
        model = InitScoreClassifier(make_estimator(n_estimators=4), init)
        model.fit(make_frame(k, x, [names[code] for code in present_codes]), y)
        if previous is not None:
            expected = model.init_slope_ * previous[1]
            assert_allclose(model.predict_offset(previous[0]), expected, atol=1e-5)
        seen_codes |= set(present_codes.tolist())
        k, x, _ = make_data(99, names, sorted(seen_codes))
        X = make_pandas_frame(k, x, [names[code] for code in rng.permutation(sorted(seen_codes))])
        assert_allclose(
            predict_native(model.to_native(), X), model.predict_proba(X)[:, 1], atol=1e-6
        )
        previous = X, model.decision_function(X)
        init = FrozenEstimator(model) if rng.random() < 0.5 else model.to_native()


@pytest.mark.parametrize(
    "names",
    [
        TOWN_NAMES,
        [0.5, 1.5, 2.5, 3.5, 4.5, 5.5],
        list(pd.interval_range(0, 6)),
        np.arange(6, dtype="i2"),
    ],
    ids=["accents", "floats", "intervals", "small integers"],
)
def test_export_matches_wrapper_or_raises_by_category_type(make_estimator, names):
    k, x, y = make_data(0, names)
    X = make_pandas_frame(k, x, names)
    model = InitScoreClassifier(make_estimator(), ScorecardInitEstimator()).fit(X, y)
    X_reversed = make_pandas_frame(k, x, names[::-1].copy())
    assert_array_equal(model.predict_proba(X_reversed), model.predict_proba(X))
    is_exportable = {str: True, float: make_estimator is make_lightgbm, np.int16: True}
    if is_exportable.get(type(names[0])):
        actual = predict_native(model.to_native(), X_reversed)
        assert_allclose(actual, model.predict_proba(X)[:, 1], atol=1e-6)
    else:
        with pytest.raises(ValueError, match="cannot store the categories"):
            model.to_native()


def test_pretrained_xgboost_model_matches_non_ascii_categories_by_value():
    k, x, y = make_data(0, TOWN_NAMES)
    X = make_pandas_frame(k, x, TOWN_NAMES)
    X_reversed = make_pandas_frame(k, x, TOWN_NAMES[::-1])
    pretrained = make_xgboost().fit(X, y)
    model = InitScoreClassifier(make_xgboost(), pretrained.get_booster()).fit(X, y)
    assert_allclose(
        expit(model.predict_offset(X_reversed)), pretrained.predict_proba(X)[:, 1], atol=1e-6
    )
    assert_allclose(
        model.fit(X_reversed, y).predict_offset(X), pretrained.predict(X, output_margin=True)
    )


@pytest.mark.parametrize("init", ["log_odds", ScorecardInitEstimator()])
def test_lightgbm_export_with_over_1000_categories_supports_continued_training(init):
    rng = np.random.default_rng(0)
    names = np.array([f"s{code:04}" for code in range(1200)])
    codes = rng.integers(1, 30, 8000)
    y = rng.normal(size=1200)[codes] + rng.normal(size=8000) > 0
    X_old, X_new = (
        pd.DataFrame({"c": pd.Categorical(names[codes], categories)})
        for categories in (names[1:], names)
    )
    pretrained = InitScoreClassifier(make_lightgbm(), init).fit(X_old[:4000], y[:4000]).to_native()
    model = InitScoreClassifier(make_lightgbm(), pretrained).fit(X_new[4000:], y[4000:])
    params = {"objective": "binary", "verbose": -1, "learning_rate": 1e-9}
    continued = lgb.train(params, lgb.Dataset(X_new, y), 1, init_model=model.to_native())
    assert_allclose(continued.predict(X_new), model.predict_proba(X_new)[:, 1], atol=1e-6)


def test_xgboost_accepts_string_columns_without_enable_categorical():
    k, x, y = make_data(0, ASCII_NAMES)
    X = FRAME_FACTORIES["pandas text"](k, x, ASCII_NAMES)
    default_model, explicit_model = (
        InitScoreClassifier(xgb.XGBClassifier(n_estimators=3, **params)).fit(X, y)
        for params in ({}, {"enable_categorical": True})
    )
    assert_array_equal(default_model.predict_proba(X), explicit_model.predict_proba(X))


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_decimals_and_nullable_booleans_are_numeric(make_estimator, data, make_frame):
    amounts = data.X[:, 0].round(2)
    flags = np.where(data.X[:, 2] > 1, np.nan, data.X[:, 1] > 0)
    X = make_frame(
        {
            "a": [Decimal(f"{x:.2f}") for x in amounts],
            "b": [None if np.isnan(x) else bool(x) for x in flags],
        }
    )
    model = InitScoreClassifier(make_estimator())
    X_float = np.column_stack([amounts, flags])
    assert_allclose(
        model.fit(X, data.y).predict_proba(X),
        clone(model).fit(X_float, data.y).predict_proba(X_float),
    )
    assert model.contributions(X[:0]).shape == (0, 3)


@pytest.mark.parametrize("init", ["log_odds", ScorecardInitEstimator()])
def test_string_column_is_factorized_once_per_fit_and_prediction(make_estimator, init, monkeypatch):
    rng = np.random.default_rng(0)
    factorized_columns = []
    factorize = pd.Series.factorize
    codes = rng.integers(len(ASCII_NAMES), size=2_000)
    X = pd.DataFrame({"k": np.array(ASCII_NAMES)[codes], "x": rng.normal(size=len(codes))})
    y = rng.random(len(codes)) < POSITIVE_RATES[codes]
    weights = rng.integers(1, 4, len(codes))

    def record_factorize(series, **options):
        factorized_columns.append(series.name)
        return factorize(series, **options)

    monkeypatch.setattr(pd.Series, "factorize", record_factorize)
    model = InitScoreClassifier(make_estimator(), init).fit(X, y, weights)
    assert factorized_columns == ["k"]
    model.predict_proba(X)
    assert factorized_columns == ["k", "k"]
