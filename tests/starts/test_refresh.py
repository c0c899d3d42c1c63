"""A refresh updates a pretrained model only as far as the new batch supports statistically."""

import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from conftest import ZERO_STEP_PARAMS, make_lightgbm, make_xgboost, predict_native
from numpy.testing import assert_allclose, assert_array_equal
from objectives import log_objective
from scipy.special import expit, logit
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from basescore import BasescoreWarning, InitScoreClassifier, Offset, ScorecardInitEstimator


def make_batch(n_rows, seed, intercept=-6.0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 3))
    return X, rng.random(n_rows) < expit(intercept + X @ [1, -0.7, 0.8])


def iter_pretrained_models(make_estimator):
    X, y = make_batch(30_000, 0)
    wrapper = InitScoreClassifier(make_estimator()).fit(X, y)
    estimators = wrapper, LogisticRegression().fit(X, y), ScorecardInitEstimator().fit(X, y)
    yield wrapper.to_native(), wrapper
    yield from ((FrozenEstimator(model), model) for model in estimators)


@pytest.mark.parametrize("options", [{}, {"target_rate": 0.01, "n_iter_no_change": 3}])
def test_batch_without_events_keeps_pretrained_model(make_estimator, options):
    (X, y), (X_new, _) = make_batch(300, 1), make_batch(1000, 2)
    for init, pretrained in iter_pretrained_models(make_estimator):
        model = InitScoreClassifier(make_estimator(scale_pos_weight=5), init, **options)
        with pytest.warns(BasescoreWarning, match="pretrained model was kept"):
            model.fit(X[~y], y[~y])
        expected = pretrained.predict_proba(X_new)
        assert_allclose(model.predict_proba(X_new), expected, atol=1e-6)
        assert model.classes_.tolist() == [False, True]
        if not isinstance(pretrained, LogisticRegression):
            assert_allclose(predict_native(model.to_native(), X_new), expected[:, 1], atol=1e-6)
            assert_allclose(
                model.contributions(X_new).sum(axis=1), logit(expected[:, 1]), atol=1e-4
            )


def test_single_string_label_with_pretrained_booster_raises(make_estimator):
    init, _ = next(iter_pretrained_models(make_estimator))
    with pytest.raises(ValueError, match="only the label 'good'"):
        InitScoreClassifier(make_estimator(), init).fit(make_batch(9, 0)[0], ["good"] * 9)


def test_small_batches_keep_mean_prediction_stable(make_estimator):
    (booster, _), (X_new, y_new) = (
        next(iter_pretrained_models(make_estimator)),
        make_batch(100_000, 99),
    )
    for month in range(1, 9):
        booster = (
            InitScoreClassifier(make_estimator(n_estimators=3), booster)
            .fit(*make_batch(1500, month))
            .to_native()
        )
        assert 0.67 < predict_native(booster, X_new).mean() / y_new.mean() < 1.5


def test_intercept_follows_significant_event_rate_change(make_estimator):
    X, y = make_batch(30_000, 1, intercept=-4.5)
    for init, pretrained in iter_pretrained_models(make_estimator):
        model = InitScoreClassifier(make_estimator(**ZERO_STEP_PARAMS), init).fit(X, y)
        pretrained_proba = pretrained.predict_proba(X)[:, 1]
        excess_events, variance = (
            pretrained_proba.sum() - y.sum(),
            ((pretrained_proba - y) ** 2).sum(),
        )
        expected = y.sum() + 4 * variance / excess_events
        assert model.predict_proba(X)[:, 1].sum() == pytest.approx(expected, rel=1e-4)


def test_refitting_frozen_init_does_not_change_predictions(data):
    pipeline = make_pipeline(InitScoreClassifier(make_lightgbm()))
    for pretrained in (
        make_lightgbm(),
        pipeline[0],
        pipeline,
        LogisticRegression(),
        ScorecardInitEstimator(),
    ):
        model = InitScoreClassifier(
            make_lightgbm(), FrozenEstimator(pretrained.fit(data.X_val, data.y_val))
        )
        expected = model.fit(data.X, data.y).predict_proba(data.X)
        pretrained.fit(data.X, 1 - data.y)
        assert_array_equal(model.predict_proba(data.X), expected)


def test_model_can_use_itself_as_frozen_init(make_estimator, data):
    model = InitScoreClassifier(make_estimator()).fit(data.X_val, data.y_val)
    expected = model.decision_function(data.X)
    model.set_params(init=FrozenEstimator(model)).fit(data.X, data.y)
    assert_allclose(model.predict_offset(data.X), expected, atol=1e-6)


@pytest.mark.parametrize("fault", ["percent", "grade", "missing code", "score with a missing code"])
def test_offset_with_higher_loss_than_constant_raises(fault):
    rng = np.random.default_rng(0)
    X, known = rng.normal(size=(10_000, 2)), rng.normal(-3.5, 0.9, 10_000)
    y, is_missing = rng.random(10_000) < expit(known), rng.random(10_000) < 0.03
    column = {
        "percent": 100 * expit(known),
        "grade": 1 + known.argsort().argsort() // 1000,
        "missing code": np.where(is_missing, -999, known),
        "score with a missing code": np.where(is_missing, 9999, 600 - 30 * known),
    }[fault]
    offset = Offset(2, scale="score" if "score" in fault else "log_odds")
    with pytest.raises(ValueError, match=r"worse than a constant.*code for missing.*check=False"):
        InitScoreClassifier(make_lightgbm(), offset).fit(np.column_stack([X, column]), y)


@pytest.mark.parametrize("case", ["no weight", "sampled rows", "dart"])
def test_batch_without_events_keeps_pretrained_model_with_zero_weights_subsample_or_dart(
    make_estimator, case
):
    X, y = make_batch(3000, 0, intercept=-2)
    X = pd.DataFrame({"x": X[:, 0], "kind": pd.Categorical(np.where(X[:, 1] > 0, "a", "b"))})
    pretrained = InitScoreClassifier(make_estimator()).fit(X, y)
    sampling = {"subsample": 0.1} | (
        {"subsample_freq": 1} if make_estimator is make_lightgbm else {}
    )
    params = {"sampled rows": sampling, "dart": make_estimator.dart}.get(case, {})
    model = InitScoreClassifier(make_estimator(**params), FrozenEstimator(pretrained))
    with pytest.warns(BasescoreWarning, match="pretrained model was kept"):
        model.fit(X, *((y, 1.0 - y) if case == "no weight" else (y & False,)))
    assert_allclose(model.predict_proba(X), pretrained.predict_proba(X), atol=1e-6)
    assert_allclose(
        predict_native(model.to_native(), X), pretrained.predict_proba(X)[:, 1], atol=1e-6
    )


@pytest.mark.parametrize(
    "booster",
    [
        make_lightgbm(objective=log_objective),
        make_xgboost(objective=log_objective, early_stopping_rounds=2),
        xgb.XGBRFClassifier(n_estimators=5),
    ],
)
def test_batch_without_events_keeps_pretrained_model_for_any_booster_config(data, booster):
    pretrained = LogisticRegression().fit(data.X, data.y)
    with pytest.warns(BasescoreWarning, match="pretrained model was kept"):
        model = InitScoreClassifier(booster, FrozenEstimator(pretrained)).fit(data.X[:50], [0] * 50)
    assert_allclose(model.predict_proba(data.X), pretrained.predict_proba(data.X), atol=1e-6)
