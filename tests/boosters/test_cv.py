"""Each fold of `cv` matches the result of `train` on the same rows."""

import lightgbm as lgb
import numpy as np
import pytest
import xgboost as xgb
from numpy.testing import assert_allclose
from objectives import log_objective, softmax_objective
from sklearn.metrics import log_loss

import basescore

FOLDS = [(np.arange(800), np.arange(800, 1600)), (np.arange(800, 1600), np.arange(800))]
QUIET_PARAMS = {"verbose": -1, "num_threads": 1}


def to_native_objective(objective):
    return lambda raw, dataset: objective(dataset.get_label(), raw)


@pytest.fixture
def labels(data):
    # Positives are rare in only one fold, so the folds differ in init score and `max_delta_step`.
    return np.where(np.arange(1600) < 800, data.y * (data.X[:, 2] > 1), data.y)


def make_fpreproc(data, y):
    """Return an `fpreproc` that bins each fold independently, as `train` does."""
    fold_iterator = iter(FOLDS)

    def rebuild_datasets(train_set, valid_set, params):
        train_indices, valid_indices = next(fold_iterator)
        train_set = lgb.Dataset(data.X[train_indices], y[train_indices], params=params)
        return (
            train_set,
            train_set.create_valid(data.X[valid_indices], y[valid_indices], params=params),
            params,
        )

    return rebuild_datasets


@pytest.mark.parametrize(
    "params",
    [
        {"objective": "binary"},
        {"objective": "binary", "scale_pos_weight": 2},
        {"objective": "binary", "scale_pos_weight": 2, "boosting": "dart"},
        {"objective": "binary", "scale_pos_weight": 2, "linear_tree": True},
        {"objective": to_native_objective(log_objective), "metric": "auc"},
        {"objective": "multiclass", "num_class": 3},
    ],
)
def test_lightgbm_cv_folds_match_train(data, labels, params):
    params, y = QUIET_PARAMS | params, data.three if "num_class" in params else labels
    result = basescore.lightgbm.cv(
        params,
        lgb.Dataset(data.X, y),
        5,
        FOLDS,
        fpreproc=make_fpreproc(data, y),
        return_cvbooster=True,
    )
    for (train_indices, valid_indices), booster in zip(
        FOLDS, result["cvbooster"].boosters, strict=True
    ):
        reference = basescore.lightgbm.train(
            params, lgb.Dataset(data.X[train_indices], y[train_indices]), 5
        )
        X_valid = data.X[valid_indices]
        gaps = booster.predict(X_valid, raw_score=True) - reference.predict(X_valid, raw_score=True)
        # Only `train` refits the intercepts of a multiclass model afterwards.
        assert_allclose(gaps - (gaps[0] if "num_class" in params else 0), 0, atol=1e-9)
        assert booster.params.get("max_delta_step") == reference.params.get("max_delta_step")


@pytest.mark.parametrize("was_continued", [False, True])
def test_lightgbm_cv_metrics_include_init_score(data, labels, was_continued):
    params = QUIET_PARAMS | {
        "objective": "binary",
        "scale_pos_weight": 2,
        "early_stopping_round": 3,
    }
    dataset = lgb.Dataset(data.X, labels, free_raw_data=False)
    if was_continued:
        unweighted_params = QUIET_PARAMS | {"objective": "binary"}
        lgb.train(
            unweighted_params, dataset, 1, init_model=lgb.train(unweighted_params, dataset, 1)
        )
    result = basescore.lightgbm.cv(params, dataset, 99, FOLDS, return_cvbooster=True)
    pairs = zip(FOLDS, result["cvbooster"].predict(data.X), strict=True)
    losses = [
        log_loss(labels[valid_indices], proba[valid_indices]) for (_, valid_indices), proba in pairs
    ]
    assert result["valid binary_logloss-mean"][-1] == pytest.approx(np.mean(losses))
    first_max_delta_step, second_max_delta_step = (
        booster.params.get("max_delta_step") for booster in result["cvbooster"].boosters
    )
    assert (first_max_delta_step, second_max_delta_step) == (4, None)
    with pytest.raises((AttributeError, lgb.basic.LightGBMError), match="train"):
        result["cvbooster"].boosters[0].update()
    assert was_continued or dataset.construct().get_init_score() is None


def test_lightgbm_cv_is_unchanged_for_regression_or_explicit_init_score(data):
    for params, arguments in [
        ({"objective": "l2"}, {}),
        ({"objective": "binary"}, {"init_score": data.known}),
    ]:
        actual, expected = (
            cv(QUIET_PARAMS | params, lgb.Dataset(data.X, data.y, **arguments), 3, FOLDS)
            for cv in (basescore.lightgbm.cv, lgb.cv)
        )
        assert actual == expected


@pytest.mark.parametrize(
    ("params", "obj"),
    [
        ({"objective": "binary:logistic", "scale_pos_weight": 2}, None),
        ({"objective": "binary:logistic"}, to_native_objective(log_objective)),
        (
            {"objective": "multi:softprob", "num_class": 3},
            to_native_objective(softmax_objective(2)),
        ),
        ({"objective": "multi:softprob", "num_class": 3, "booster": "gblinear", "eta": 0.1}, None),
    ],
)
def test_xgboost_cv_loss_matches_train(data, labels, params, obj):
    params, y = params | {"nthread": 1}, data.three if "num_class" in params else labels
    result = basescore.xgboost.cv(params, xgb.DMatrix(data.X, y), 5, folds=FOLDS, obj=obj)
    losses = []
    for train_indices, valid_indices in FOLDS:
        booster = basescore.xgboost.train(
            params, xgb.DMatrix(data.X[train_indices], y[train_indices]), 5, obj=obj
        )
        losses.append(
            log_loss(y[valid_indices], booster.predict(xgb.DMatrix(data.X[valid_indices])))
        )
    assert result.filter(regex="test.*mean").iloc[-1, 0] == pytest.approx(np.mean(losses), abs=1e-6)


def test_xgboost_cv_accepts_positional_nfold(data):
    matrix = xgb.DMatrix(data.X, data.y)
    params = {"objective": "binary:logistic"}
    expected = basescore.xgboost.cv(params, matrix, 2, nfold=4)
    assert basescore.xgboost.cv(params, matrix, 2, 4).equals(expected)
