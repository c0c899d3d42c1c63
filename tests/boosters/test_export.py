"""An exported model combines the scorecard or pretrained booster with the new trees."""

import pickle

import lightgbm as lgb
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xgboost as xgb
from conftest import ZERO_STEP_PARAMS, make_lightgbm, make_xgboost, predict_native, predict_raw
from numpy.testing import assert_allclose
from objectives import focal_objective
from scipy import sparse
from scipy.special import expit
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import cross_val_score

from basescore import InitScoreClassifier, ScorecardInitEstimator, compare_starts

Scorecard = ScorecardInitEstimator
CATEGORY_EFFECTS = dict(zip("abcdefgh", [-1.5, 1, 0, 1.5, -1, 0.5, -0.5, 2], strict=True))


def make_data(seed, categories="abcde", ordered=False, n_rows=1200):
    """Return X and y with informative missing values and a column with the given `categories`."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(n_rows, 2)).round(2), columns=["x", "z z"])
    category_values = rng.choice(list(categories), n_rows)
    missing_mask = rng.random((2, n_rows)) < 0.1
    logits = (
        X.x
        - X["z z"] * (X.x > 0)
        + [CATEGORY_EFFECTS[k] for k in category_values]
        + missing_mask.sum(axis=0)
        - 1.5
    )
    X = X.assign(
        x=X.x.mask(missing_mask[0]), kind=pd.Categorical(category_values, list(categories), ordered)
    )
    y = (rng.random(n_rows) < expit(logits)).to_numpy(int)
    return X.assign(kind=X.kind.mask(missing_mask[1])), y


def reload_booster(booster):
    if isinstance(booster, lgb.Booster):
        return lgb.Booster(model_str=booster.model_to_string())
    return xgb.Booster(model_file=booster.save_raw("json"))


def assert_export_matches(model, X, **arguments):
    actual = predict_native(reload_booster(model.to_native()), X, **arguments)
    assert_allclose(actual, model.predict_proba(X)[:, 1], atol=1e-6)


def make_bin_edge_rows(model, X):
    """Return rows at every bin edge and one ULP to each side, in float32 and float64."""
    frames = []
    for table_row in pd.DataFrame(model.init_.table()).itertuples():
        if np.isfinite(table_row.upper):
            edges = np.float64(table_row.upper), np.float32(table_row.upper)
            values = [
                float(np.nextafter(edge, edge + direction))
                for edge in edges
                for direction in (-1, 0, 1)
            ]
            frames.append(X[:6].assign(**{table_row.feature: values}))
    return pd.concat(frames)


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("case", ["plain", "rescaled", "stopped", "dart", "focal", "weighted"])
def test_export_with_scorecard_init_matches_wrapper(make_estimator, case, ordered):
    X, y = make_data(0, ordered=ordered)
    params = {
        "rescaled": make_estimator.rescaled,
        "stopped": {"n_estimators": 200},
        "dart": make_estimator.dart,
        "focal": {"objective": focal_objective},
        "weighted": {"scale_pos_weight": 5},
    }.get(case, {})
    n_iter_no_change = 3 if case == "stopped" else None
    model = InitScoreClassifier(
        make_estimator(**params), Scorecard(), target_rate=0.1, n_iter_no_change=n_iter_no_change
    )
    model.fit(X, y)
    for rows in (
        X,
        make_bin_edge_rows(model, X),
        make_data(1, "dba")[0],
        X.astype({"x": "f4", "z z": "f4"}),
    ):
        assert_export_matches(model, rows)
    if make_estimator.name == "lightgbm":  # An XGBoost model raises on an unseen category.
        assert_export_matches(model, make_data(1, "hgab")[0])


def test_export_with_frozen_scorecard_on_other_categories_matches_wrapper(make_estimator):
    for ordered in (False, True):
        scorecard = Scorecard().fit(*make_data(0, "hgfabc"))
        model = InitScoreClassifier(make_estimator(), FrozenEstimator(scorecard)).fit(
            *make_data(1, "eab", ordered)
        )
        assert_export_matches(model, make_data(2, "abcefgh")[0])


@pytest.mark.parametrize("convert", [np.float32, np.float64, sparse.csr_matrix, pl.DataFrame])
def test_export_matches_wrapper_on_zeros_and_nans(make_estimator, data, convert):
    X = np.where(data.X[:, ::-1] > 1, np.nan, np.where(data.X < 0.3, 0, data.X))
    model = InitScoreClassifier(make_estimator(), Scorecard()).fit(convert(X), data.y)
    inputs = [X.astype(np.float32), X, sparse.csr_matrix(X)]
    if make_estimator.name == "xgboost":
        # Its native model needs the layout of training.
        inputs = inputs[2:] if convert is sparse.csr_matrix else inputs[:2]
    for rows in inputs:
        assert_export_matches(model, rows, validate_features=False)


@pytest.mark.parametrize("dtype", [np.int64, np.float64])
def test_export_matches_wrapper_beyond_float32_precision(make_estimator, data, dtype):
    X = (1.7e9 + 100 * data.X).astype(dtype)
    assert_export_matches(InitScoreClassifier(make_estimator(), Scorecard()).fit(X, data.y), X)


@pytest.mark.parametrize(
    ("booster", "scorecard", "arguments"),
    [
        (make_lightgbm(), Scorecard(), {"categorical_feature": [1]}),
        (make_lightgbm(zero_as_missing=True), Scorecard(), {}),
        (make_lightgbm(use_missing=False, linear_tree=True), Scorecard(), {}),
        (make_lightgbm(min_child_samples=5000), Scorecard(missing_values=-1), {}),
        (make_lightgbm(), Scorecard(categorical_features=[1]), {}),
        (make_xgboost(feature_types=["q", "c"]), Scorecard(), {}),
        (make_xgboost(missing=-1), Scorecard(), {}),
        (make_xgboost(num_parallel_tree=2, gamma=1e9), Scorecard(missing_values=-1), {}),
        (make_xgboost(), Scorecard(categorical_features=[1]), {}),
    ],
)
def test_export_matches_wrapper_on_category_codes_and_sentinels(booster, scorecard, arguments):
    X, y = make_data(0)
    X = np.column_stack([X.x.round(), X.kind.cat.codes.replace(-1, np.nan) * 2])
    model = InitScoreClassifier(booster, scorecard).fit(X, y, **arguments)
    edge_case_rows = np.array(
        [[x, code] for x in (-1, 0, np.nan) for code in (-1, 0, 1, 2, 2.5, 8, 99, np.nan)]
    )
    assert_export_matches(
        model, np.vstack([X, edge_case_rows]), missing=getattr(booster, "missing", np.nan)
    )


def test_lightgbm_export_matches_wrapper_on_infinite_values(data):
    X = np.where(np.abs(data.X) > 1.5, data.X * np.inf, data.X)
    assert_export_matches(InitScoreClassifier(make_lightgbm(), Scorecard()).fit(X, data.y), X)


def test_export_matches_wrapper_with_50000_categories(make_estimator):
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 50_000, 150_000)
    effects = rng.normal(-1, 1, 50_000)
    X = pd.DataFrame({"merchant": pd.Categorical.from_codes(codes, rng.permutation(50_000))})
    y = rng.random(len(X)) < expit(effects[codes])
    model = InitScoreClassifier(make_estimator(n_estimators=1, max_depth=2), Scorecard()).fit(X, y)
    assert model.predict_offset(X).std() > 0.3
    assert_export_matches(model, X[:20_000])


def test_pretrained_booster_with_different_column_types_raises(make_estimator):
    X, y = make_data(0)
    X_numeric = X.assign(kind=X.kind.cat.codes * 10 + 15)
    X_integer_categories = X_numeric.astype({"kind": "category"})
    for X_pretrain, X_train in [
        (X_numeric, X_integer_categories),
        (X_integer_categories, X_numeric),
        (X_integer_categories, X),
        (X_numeric.to_numpy(), X),
    ]:
        pretrained = InitScoreClassifier(make_estimator()).fit(X_pretrain, y).to_native()
        with pytest.raises(ValueError, match="pretrained model"):
            InitScoreClassifier(make_estimator(), pretrained).fit(X_train, y)


@pytest.mark.filterwarnings("ignore:Sparse arrays from pandas")
def test_export_matches_wrapper_on_sparse_columns_and_subnormal_values(make_estimator, data):
    X = pd.DataFrame({"a": pd.arrays.SparseArray(data.X[:, 1]), "b": data.X[:, 0] * 1e-40})
    assert_export_matches(InitScoreClassifier(make_estimator(), Scorecard()).fit(X, data.y), X)


def test_export_adds_no_tree_for_features_without_points(make_estimator, data):
    X = np.column_stack([data.X[:, :2], np.ones((1600, 5))])
    native = (
        InitScoreClassifier(make_estimator(n_estimators=3), Scorecard(), regularize=False)
        .fit(X, data.y)
        .to_native()
    )
    assert native.trees_to_dataframe().iloc[:, 0].nunique() == 2 + 3


@pytest.mark.parametrize("init_type", ["scorecard", "booster"])
def test_export_supports_contributions_and_continued_training(make_estimator, init_type):
    X, y = make_data(0)
    pretrained = InitScoreClassifier(make_estimator()).fit(*make_data(1, "edcba")).to_native()
    model = InitScoreClassifier(
        make_estimator(**make_estimator.rescaled),
        Scorecard() if init_type == "scorecard" else pretrained,
    )
    native = reload_booster(model.fit(X, y).to_native())
    if isinstance(native, lgb.Booster):
        contributions = native.predict(X, pred_contrib=True)
        continued = make_estimator(**ZERO_STEP_PARAMS).fit(X, y, init_model=native)
    else:
        contributions = native.predict(xgb.DMatrix(X, enable_categorical=True), pred_contribs=True)
        continued = make_estimator(**ZERO_STEP_PARAMS).fit(X, y, xgb_model=native)
    assert_allclose(contributions, model.contributions(X), atol=1e-5)
    assert_allclose(continued.predict_proba(X), model.predict_proba(X), atol=1e-6)
    assert set(native.trees_to_dataframe().filter(regex="split_feature|Feature").iloc[:, 0]) > {
        "x",
        "kind",
    }


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize(
    "init_type", ["booster", "frozen booster", "classifier", "wrapper", "dart"]
)
def test_export_with_pretrained_init_of_same_library_matches_wrapper(
    make_estimator, init_type, ordered
):
    X, y = make_data(0, "hdcba", ordered)
    pretrained = InitScoreClassifier(
        make_estimator(n_estimators=200, **make_estimator.rescaled),
        validation_fraction=0.2,
        n_iter_no_change=3,
    ).fit(X, y)
    classifier = pretrained.estimator_
    booster = classifier.booster_ if hasattr(classifier, "booster_") else classifier.get_booster()
    if init_type == "dart":
        pretrained = classifier = make_estimator(**make_estimator.dart).fit(X, y)
    if init_type == "wrapper":
        pretrained = InitScoreClassifier(make_estimator(), Scorecard()).fit(
            *make_data(0, "hgfedcba", ordered)
        )
    frozen = {"frozen booster": booster, "wrapper": pretrained}.get(init_type, classifier)
    init = booster if init_type == "booster" else FrozenEstimator(frozen)

    model = clone(InitScoreClassifier(make_estimator(), init, target_rate=0.2)).fit(
        *make_data(1, "abfdc", ordered)
    )
    X_seen_categories = make_data(2, "cab")[0]
    assert_allclose(
        expit(model.predict_offset(X_seen_categories) / model.init_slope_),
        pretrained.predict_proba(X_seen_categories)[:, 1],
        atol=1e-6,
    )
    model = pickle.loads(pickle.dumps(model))
    assert_export_matches(
        model, make_data(2, "hgfedcba" if make_estimator is make_lightgbm else "hfcabd")[0]
    )


def test_twelve_chained_exports_match_wrapper_and_outperform_constant_model(make_estimator):
    rng = np.random.default_rng(0)
    booster = None
    loss_ratios = []
    for index in range(12):
        X, y = make_data(index, "".join(rng.permutation(list("abcdefgh"))[:6]), n_rows=600)
        params = {
            "n_estimators": 4,
            "max_depth": 3,
            **(make_estimator.rescaled if index % 2 else {}),
        }
        model = InitScoreClassifier(
            make_estimator(**params), Scorecard() if booster is None else booster
        ).fit(X, y)
        assert_export_matches(model, X)
        booster = reload_booster(model.to_native())
        X, y = make_data(99, "".join(X.kind.cat.categories))
        loss_ratios.append(
            log_loss(y, predict_native(booster, X)) / log_loss(y, [y.mean()] * len(y))
        )
    assert max(loss_ratios) < 0.9


def test_booster_of_other_library_provides_raw_scores_but_export_raises(data):
    saturated = make_xgboost(learning_rate=1, n_estimators=40, reg_lambda=0, min_child_weight=0)
    saturated.fit(data.X_val, data.known_val > -2)
    assert predict_raw(saturated, data.X).max() > 17  # Its float32 probability is 1.
    for init in (saturated.get_booster(), FrozenEstimator(saturated)):
        model = InitScoreClassifier(make_lightgbm(), init).fit(data.X, data.y)
        assert_allclose(
            model.predict_offset(data.X) / model.init_slope_, predict_raw(saturated, data.X)
        )
    with pytest.raises(ValueError, match=r"different libraries.*predict_offset"):
        model.to_native()


def test_init_booster_keeps_best_iteration_after_clone_and_ignores_later_mutation(data):
    params = {"objective": "binary", "verbose": -1}
    training_booster = lgb.train(
        params, lgb.Dataset(data.X_val, data.y_val), 9, keep_training_booster=True
    )
    training_booster.best_iteration, expected = (
        3,
        training_booster.predict(data.X, raw_score=True, num_iteration=3),
    )
    model = clone(InitScoreClassifier(make_lightgbm(), training_booster)).fit(data.X, data.y)
    assert cross_val_score(model, data.X, data.y, cv=2, scoring="roc_auc").min() > 0.7
    assert (
        "Booster"
        in compare_starts(make_lightgbm(), data.X, data.y, starts=training_booster, cv=2).curves
    )
    training_booster.set_leaf_output(0, 0, 99)
    assert_allclose(model.predict_offset(data.X), expected)


def test_lightgbm_random_forest_init_averages_its_trees(data):
    forest = make_lightgbm(boosting_type="rf", subsample=0.5, subsample_freq=1)
    forest.fit(data.X_val, data.y_val)
    model = InitScoreClassifier(make_lightgbm(), forest.booster_).fit(data.X, data.y)
    log_odds = model.predict_offset(data.X) / model.init_slope_
    assert_allclose(expit(log_odds), forest.predict_proba(data.X)[:, 1])
    assert_export_matches(model, data.X)


def test_incompatible_pretrained_booster_or_unexportable_init_raises(make_estimator, data):
    pretrained = InitScoreClassifier(make_estimator()).fit(data.frame_val, data.y_val).to_native()
    with pytest.raises(ValueError, match=r"pretrained model.*another order"):
        InitScoreClassifier(make_estimator(), pretrained).fit(data.frame.iloc[:, ::-1], data.y)
    with pytest.raises(ValueError, match="trained on 5 columns, but X has 4"):
        InitScoreClassifier(make_estimator(), pretrained).fit(data.X, data.y)
    multiclass_booster = InitScoreClassifier(make_estimator()).fit(data.X, data.three).to_native()
    with pytest.raises(ValueError, match="must be a binary classifier"):
        InitScoreClassifier(make_estimator(), multiclass_booster).fit(data.X, data.y)
    for init in (LogisticRegression(), make_estimator(n_estimators=2)):
        with pytest.raises(ValueError, match=r"not this `init`.*predict_offset"):
            InitScoreClassifier(make_estimator(), init).fit(data.X, data.y).to_native()


def test_xgboost_export_with_different_missing_value_or_gblinear_raises(data):
    sentinel_init = FrozenEstimator(make_xgboost(missing=-999).fit(data.X_val, data.y_val))
    with pytest.raises(ValueError, match="missing=-999"):
        InitScoreClassifier(make_xgboost(), sentinel_init).fit(data.X, data.y).to_native()
    with pytest.raises(ValueError, match="gblinear model has no trees"):
        InitScoreClassifier(make_xgboost(booster="gblinear"), Scorecard()).fit(
            data.X, data.y
        ).to_native()


@pytest.mark.parametrize("init", ["log_odds", Scorecard()])
@pytest.mark.parametrize("objective", [{}, {"objective": focal_objective}])
def test_exported_classifier_matches_wrapper(make_estimator, init, objective):
    X, y = make_data(0)
    labels = np.array(["bad", "good"])[y] if make_estimator is make_lightgbm else y.astype(bool)
    model = InitScoreClassifier(make_estimator(**objective), init, target_rate=0.1).fit(X, labels)
    expected = model.predict_proba(X)
    native = pickle.loads(pickle.dumps(model.to_native(classifier=True)))
    assert (type(native), native.n_estimators) == (make_estimator.classifier, 15)
    assert_allclose(native.predict_proba(X), expected, atol=1e-6)
    assert (native.predict(X) == model.predict(X)).all()
    assert_allclose(model.predict_proba(X), expected)


def test_xgboost_classifier_export_with_labels_other_than_0_and_1_raises(data):
    with pytest.raises(ValueError, match="supports only the labels 0"):
        InitScoreClassifier(make_xgboost()).fit(data.X, data.y + 1).to_native(classifier=True)


def test_xgboost_refresh_updater_keeps_intercept(data):
    model = InitScoreClassifier(make_xgboost(), Scorecard()).fit(data.X, data.y).to_native()
    params = {"process_type": "update", "updater": "refresh", "eta": 0.1, "verbosity": 0}
    matrix = xgb.DMatrix(data.X, data.y)
    refreshed = xgb.train(params, matrix, model.num_boosted_rounds(), xgb_model=model)
    assert refreshed.predict(matrix).mean() == pytest.approx(data.y.mean(), rel=0.1)


def test_reloaded_pretrained_booster_keeps_its_missing_value(data):
    X = np.where((data.X > 1) | (data.y[:, None] & (data.X > 0)), -999, data.X)
    pretrained = InitScoreClassifier(make_xgboost(missing=-999)).fit(X, data.y)
    model = InitScoreClassifier(make_xgboost(), reload_booster(pretrained.to_native())).fit(
        X, data.y
    )
    assert_allclose(model.predict_offset(X), pretrained.decision_function(X), atol=1e-6)


def test_lightgbm_export_matches_wrapper_near_zero_threshold():
    rng = np.random.default_rng(0)
    x = rng.random(4000) * (rng.random(4000) < 0.6)
    y = rng.random(4000) < np.where(x == 0, 0.7, 0.1)
    for params in ({}, {"zero_as_missing": True}):
        model = InitScoreClassifier(make_lightgbm(**params), Scorecard()).fit(x[:, None], y)
        assert_export_matches(model, np.array([[0], [1e-40], [float(np.float32(1e-35))], [2e-35]]))


def test_sparse_contributions_of_pruned_trees_match_xgboost(data):
    X = sparse.csr_array(data.X)
    booster = xgb.XGBClassifier(tree_method="exact", gamma=1, n_estimators=10)
    model = InitScoreClassifier(booster).fit(X, data.y)
    expected = model.to_native().predict(xgb.DMatrix(X), pred_contribs=True)
    assert_allclose(model.contributions(X).toarray(), expected, atol=1e-6)
