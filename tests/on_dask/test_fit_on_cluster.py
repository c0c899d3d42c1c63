"""Training on a real cluster of two workers. Run by `make test-cluster`."""

import faulthandler
import pickle
import socket

import dask
import dask.array as da
import dask.dataframe as dd
import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
from conftest import ESTIMATOR_FACTORIES, ZERO_STEP_PARAMS, predict_native
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose, assert_array_equal
from objectives import log_objective
from scipy.special import expit, logit
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from xgboost.dask import DaskXGBClassifier

from basescore import InitScoreClassifier, Offset, ScorecardInitEstimator, log_odds

pytestmark = pytest.mark.filterwarnings(
    "ignore:Parameter n_jobs will be ignored",
    "ignore::ResourceWarning",
    "ignore:(?s).*Empty dataset at worker",
)
CLASSIFIERS = {"lightgbm": lgb.DaskLGBMClassifier, "xgboost": DaskXGBClassifier}
FEATURES = ["a", "b", "kind"]


@pytest.fixture(scope="module", autouse=True)
def client():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.fail("The workers would listen on every interface. Use `make test-cluster`.")
    settings = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with LocalCluster(host="127.0.0.1", **settings) as cluster, Client(cluster) as client:
        yield client


@pytest.fixture(autouse=True)
def worker_traceback_dump(client):
    """Make the workers dump their tracebacks just before the make target's test timeout."""
    client.run(faulthandler.dump_traceback_later, 110)
    yield
    client.run(faulthandler.cancel_dump_traceback_later)


@pytest.fixture(params=list(CLASSIFIERS))
def make_estimator(request):
    defaults = {"n_estimators": 15, "max_depth": 3, **ESTIMATOR_FACTORIES[request.param].defaults}
    return lambda **params: CLASSIFIERS[request.param](**defaults | params)


def make_frame(seed, n_rows=6000):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(n_rows, 3)), columns=["a", "b", "known"])
    frame["kind"] = pd.Categorical(rng.choice(list("xyz"), n_rows))
    effects = frame.a - frame.b + frame.known + (frame.kind == "x") - 4.8
    frame["y"] = (rng.random(n_rows) < expit(effects)).astype(int)
    frame["three"] = np.digitize(frame.a + rng.normal(size=n_rows), [0.8, 2.2])
    return frame.assign(w=rng.uniform(0.5, 2, n_rows))


def scatter_by_class(client, frame, by="y"):
    """Assign one partition per class, and an empty partition, to the workers round-robin."""
    workers = list(client.nthreads())
    partitions = [*(partition for _, partition in frame.groupby(by)), frame[:0]]
    futures = [
        client.scatter(p, workers=workers[i % 2], hash=False) for i, p in enumerate(partitions)
    ]
    return dd.from_delayed(futures, meta=frame[:0])


@pytest.fixture(scope="module")
def training_frames(client):
    return make_frame(0), scatter_by_class(client, make_frame(0))


def compute_loss_ratio(model, columns=FEATURES):
    test_frame = make_frame(9)
    return log_loss(test_frame.y, model.predict_proba(test_frame[columns])) / log_loss(
        test_frame.y, [test_frame.y.mean()] * len(test_frame)
    )


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("library", "params"),
    [
        ("lightgbm", {"objective": "cross_entropy"}),
        ("lightgbm", {"class_weight": "balanced"}),
        ("lightgbm", {"is_unbalance": True, "sigmoid": 2}),
        ("lightgbm", {"scale_pos_weight": 10}),
        ("xgboost", {"scale_pos_weight": 10}),
    ],
)
def test_distributed_intercept_matches_local_fit(training_frames, library, params, weighted):
    frame, dask_frame = training_frames
    booster = CLASSIFIERS[library](
        **ESTIMATOR_FACTORIES[library].defaults | ZERO_STEP_PARAMS | params
    )
    model = InitScoreClassifier(booster, regularize=True).fit(
        dask_frame[FEATURES], dask_frame.y, dask_frame.w if weighted else None
    )
    local_model = InitScoreClassifier(
        ESTIMATOR_FACTORIES[library](**ZERO_STEP_PARAMS, **params), regularize=True
    )
    local_model.fit(frame[FEATURES], frame.y, frame.w if weighted else None)
    assert model.init_score_ == pytest.approx(local_model.init_score_, abs=1e-6)
    for name, expected in local_model.added_params_.items():
        # A cluster knows the weights' mean only from their squares.
        tolerance = 0.15 if name == "min_child_weight" else 0.01
        assert model.added_params_[name] == pytest.approx(expected, rel=tolerance)
    assert_allclose(
        model.predict_proba(frame[FEATURES]), local_model.predict_proba(frame[FEATURES]), atol=1e-6
    )


@pytest.mark.parametrize("init", ["log_odds", -3.0, ScorecardInitEstimator()])
def test_predictions_are_lazy_and_match_exported_booster(training_frames, make_estimator, init):
    frame, dask_frame = training_frames
    string_labels = dask_frame.y.map({0: "no", 1: "yes"}, meta=("y", object))
    model = InitScoreClassifier(make_estimator(), init).fit(dask_frame[FEATURES], string_labels)
    assert model.added_params_["max_delta_step"] >= 4
    assert compute_loss_ratio(model) < 0.9

    X = dask_frame[FEATURES].compute()
    for name in (
        "predict",
        "predict_proba",
        "decision_function",
        "predict_offset",
        "contributions",
    ):
        lazy_result = getattr(model, name)(dask_frame[FEATURES])
        assert isinstance(lazy_result, da.Array)
        assert_array_equal(lazy_result.compute(), getattr(model, name)(X))
    model = pickle.loads(pickle.dumps(model))
    assert_allclose(predict_native(model.to_native(), X), model.predict_proba(X)[:, 1], atol=1e-6)
    shifted = model.with_mean_rate(dask_frame[FEATURES], 0.1, dask_frame.w)
    assert np.average(
        shifted.predict_proba(frame[FEATURES])[:, 1], weights=frame.w
    ) == pytest.approx(0.1, abs=1e-5)


def test_offset_and_frozen_init_have_lower_loss_than_constant(training_frames, make_estimator):
    frame, dask_frame = training_frames
    columns = ["known", *FEATURES]
    model = InitScoreClassifier(make_estimator(), Offset("known")).fit(
        dask_frame[columns], dask_frame.y, dask_frame.w
    )
    assert model.init_score_ == pytest.approx(
        log_odds(frame.y, frame.w, offset=frame.known), abs=1e-5
    )
    assert compute_loss_ratio(model, columns) < 0.83
    frozen = FrozenEstimator(LogisticRegression().fit(make_frame(1)[["a", "b"]], make_frame(1).y))
    model = InitScoreClassifier(make_estimator(n_estimators=2), frozen).fit(
        dask_frame[["a", "b"]], dask_frame.y
    )
    assert compute_loss_ratio(model, ["a", "b"]) < 0.9


def test_early_stopping_and_target_rate_use_all_validation_rows(
    client, training_frames, make_estimator
):
    _, dask_frame = training_frames
    validation_frame, X = make_frame(1), make_frame(1)[FEATURES]
    dask_validation_frame = scatter_by_class(client, validation_frame)
    arguments = {
        "X_val": dask_validation_frame[FEATURES],
        "y_val": dask_validation_frame.y,
        "sample_weight_val": dask_validation_frame.w,
    }
    booster = make_estimator(n_estimators=120, scale_pos_weight=5, max_depth=6)
    model = InitScoreClassifier(booster, n_iter_no_change=5, target_rate=0.02)
    model.fit(dask_frame[FEATURES], dask_frame.y, **arguments)
    assert 3 < model.n_iter_ < 100

    def compute_validation_loss(rounds):
        scores = model.decision_function(X, num_iteration=rounds) - model.intercept_shift_
        return log_loss(
            validation_frame.y,
            expit(scores),
            sample_weight=validation_frame.w * (1 + 4 * validation_frame.y),
        )

    assert compute_validation_loss(model.n_iter_) < min(
        map(compute_validation_loss, range(1, model.n_iter_))
    )
    negative_mean, positive_mean = (
        np.average(
            model.predict_proba(X)[:, 1], weights=validation_frame.w * (validation_frame.y == k)
        )
        for k in (0, 1)
    )
    assert 0.98 * negative_mean + 0.02 * positive_mean == pytest.approx(0.02, rel=1e-4)


@pytest.mark.parametrize(
    ("target", "init"), [("y", "log_odds"), ("y", Offset("known")), ("three", "log_odds")]
)
def test_early_stopping_works_when_worker_has_no_validation_rows(
    client, make_estimator, target, init
):
    columns, validation_frame = [*FEATURES, "known"], make_frame(1)
    dask_frame, dask_validation_frame = (
        scatter_by_class(client, make_frame(0)),
        dd.from_pandas(validation_frame, npartitions=1),
    )
    model = InitScoreClassifier(
        make_estimator(n_estimators=120, max_depth=6), init, n_iter_no_change=5
    )
    model.fit(
        dask_frame[columns],
        dask_frame[target],
        X_val=dask_validation_frame[columns],
        y_val=dask_validation_frame[target],
    )
    loss_curve = [
        log_loss(
            validation_frame[target],
            model.predict_proba(validation_frame[columns], num_iteration=rounds),
        )
        for rounds in range(1, model.n_iter_ + 1)
    ]
    assert 1 < model.n_iter_ < 100
    # A multiclass model's intercepts are refitted after the best round is chosen.
    assert loss_curve[-1] == pytest.approx(min(loss_curve), rel=1e-3 if target == "three" else 0)
    assert log_loss(
        validation_frame[target], model.predict_proba(validation_frame[columns])
    ) == pytest.approx(loss_curve[-1])


def test_xgboost_uses_native_early_stopping_without_categorical_features(client, training_frames):
    dask_frame, dask_validation_frame = training_frames[1], scatter_by_class(client, make_frame(1))
    model = InitScoreClassifier(DaskXGBClassifier(n_estimators=120), n_iter_no_change=5)
    model.fit(
        dask_frame[["a", "b"]],
        dask_frame.y,
        X_val=dask_validation_frame[["a", "b"]],
        y_val=dask_validation_frame.y,
    )
    assert len(model.evals_result_["validation_0"]["logloss"]) == model.n_iter_ + 5


def test_target_rate_is_met_without_x_val(training_frames, make_estimator):
    frame, dask_frame = training_frames
    model = InitScoreClassifier(make_estimator(scale_pos_weight=9), target_rate="observed")
    proba = model.fit(dask_frame[FEATURES], dask_frame.y).predict_proba(make_frame(9)[FEATURES])[
        :, 1
    ]
    assert proba.mean() == pytest.approx(frame.y.mean(), rel=0.1)


def test_multiclass_arrays_sorted_by_label_recover_class_priors(make_estimator):
    frame = make_frame(0).sort_values("three")
    X, y = frame[["a", "b"]].to_numpy(), frame.three.to_numpy()
    chunks = (*np.bincount(y).tolist(), 0)
    dask_arrays = da.from_array(X, (chunks, 1)), da.from_array(y, (chunks,))
    model = InitScoreClassifier(make_estimator(), validation_fraction=0.2, n_iter_no_change=3).fit(
        *dask_arrays
    )
    proba = model.predict_proba(dask_arrays[0])
    assert proba.shape == (6000, 3)
    assert_allclose(proba.mean(axis=0).compute(), np.bincount(y) / 6000, atol=0.01)
    assert log_loss(y, proba.compute()) < 0.85 * log_loss(
        y, np.tile(np.bincount(y) / 6000, (6000, 1))
    )


def test_scorecard_is_fitted_on_bounded_sample(make_estimator):
    frame = make_frame(0, 200_000)
    dask_frame = dd.from_pandas(frame, npartitions=4)
    model = InitScoreClassifier(make_estimator(**ZERO_STEP_PARAMS), ScorecardInitEstimator()).fit(
        dask_frame[FEATURES], dask_frame.y
    )
    assert model.init_.table()["rows"][-1] < 60_000
    assert logit(model.predict_proba(frame[FEATURES])[:, 1].mean()) == pytest.approx(
        log_odds(frame.y), abs=1e-4
    )


def test_failed_fit_keeps_previous_model(training_frames, make_estimator):
    frame, dask_frame = training_frames
    model = InitScoreClassifier(make_estimator()).fit(dask_frame[FEATURES], dask_frame.y)
    expected = model.predict_proba(frame[FEATURES])
    with pytest.raises(ValueError, match="negative"):
        model.fit(dask_frame[FEATURES], dask_frame.y, dask_frame.w - 1)
    with pytest.raises(Exception, match="max_bin"):
        model.set_params(estimator__max_bin=-5).fit(dask_frame[FEATURES], dask_frame.y)
    assert_array_equal(model.predict_proba(frame[FEATURES]), expected)


def test_unsupported_arguments_raise_before_training(training_frames, make_estimator):
    frame, dask_frame = training_frames
    X, y = dask_frame[FEATURES], dask_frame.y
    X_mixed_categories = dd.from_delayed(
        [dask.delayed(frame[:9].assign(kind=pd.Categorical([k] * 9))[FEATURES]) for k in "xy"],
        verify_meta=False,
    )
    for model, arguments, message in [
        (InitScoreClassifier(make_estimator(objective=log_objective)), {}, "custom objective"),
        (
            InitScoreClassifier(make_estimator(), LogisticRegression()),
            {},
            "cross-fitted on a cluster",
        ),
        (
            InitScoreClassifier(make_estimator()),
            {"groups": dask_frame.kind},
            "groups does not work",
        ),
        (InitScoreClassifier(make_estimator()), {"y": frame.y}, "must all be Dask"),
        (
            InitScoreClassifier(make_estimator()),
            {"y": y.repartition(npartitions=1)},
            "partitioned alike",
        ),
        (InitScoreClassifier(make_estimator()), {"y": y * 0}, "only one class"),
        (
            InitScoreClassifier(make_estimator()),
            {"X": X_mixed_categories, "y": dd.from_pandas(frame.y[:18], npartitions=2)},
            "categorize",
        ),
        (
            InitScoreClassifier(make_estimator()),
            {"X_val": dask_frame[FEATURES[::-1]], "y_val": y},
            "another order",
        ),
        (
            InitScoreClassifier(lgb.DaskLGBMClassifier(early_stopping_rounds=3)),
            {},
            "n_iter_no_change",
        ),
        (InitScoreClassifier(lgb.LGBMClassifier()), {}, "is a Dask collection"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            model.fit(**{"X": X, "y": y, **arguments})


def test_training_stops_when_no_split_reaches_min_gain(training_frames, make_estimator):
    _, dask_frame = training_frames
    model = InitScoreClassifier(make_estimator(n_estimators=300)).fit(
        dask_frame[FEATURES], dask_frame.y, dask_frame.w
    )
    assert model.n_iter_ < 200
    assert compute_loss_ratio(model) < 0.9


@pytest.mark.parametrize("init", ["log_odds", "default", ScorecardInitEstimator()])
@pytest.mark.parametrize("settings", [{}, {"n_iter_no_change": 5, "validation_fraction": 0.3}])
def test_max_class_ratio_downsamples_majority_class_on_workers(
    client, make_estimator, init, settings
):
    frame = make_frame(0, 60_000)
    dask_frame = dd.from_pandas(frame, npartitions=4)
    model = InitScoreClassifier(
        make_estimator(n_estimators=30), init, max_class_ratio=4, **settings
    )
    proba = model.fit(dask_frame[FEATURES], dask_frame.y, dask_frame.w).predict_proba(
        frame[FEATURES]
    )[:, 1]
    assert proba.mean() == pytest.approx(frame.y.mean(), rel=0.1)
    assert compute_loss_ratio(model) < 0.85
    if isinstance(native := model.to_native(), lgb.Booster) and init == "log_odds" and not settings:
        # The root's weight is the summed Hessian of the sample, whose event rate is 0.2.
        expected = 5 * frame.y.sum() * frame.w.mean() * 0.2 * 0.8
        assert native.trees_to_dataframe()["weight"][0] == pytest.approx(expected, rel=0.05)


def test_pilot_regularizes_noisy_labels_more_than_deterministic_labels(
    make_estimator, training_frames
):
    frame, dask_frame = training_frames
    model = InitScoreClassifier(make_estimator())
    assert model.fit(dask_frame[FEATURES], dask_frame.y).regularization_strength_ > 0.4
    dask_frame = dd.from_pandas(frame.assign(y=frame.a * frame.b > 1), 4)
    assert model.fit(dask_frame[FEATURES], dask_frame.y).regularization_strength_ < 0.2


def test_frequency_weight_detection_is_robust_to_atypical_rows(client):
    def has_frequency_weights(frame):
        dask_frame = dd.from_pandas(frame.reset_index(drop=True), 3)
        model = InitScoreClassifier(lgb.DaskLGBMClassifier(n_estimators=1, verbose=-1))
        return (
            "min_child_samples"
            in model.fit(dask_frame[["a", "b"]], dask_frame.y, dask_frame.w).added_params_
        )

    aggregated = (
        make_frame(0, 100_000).round(1).groupby(["a", "b", "y"]).size().reset_index(name="w")
    )
    assert has_frequency_weights(
        pd.concat([aggregated, aggregated[:20]]).assign(w=lambda rows: rows.w * 0.73)
    )
    amount_weighted = make_frame(0).assign(w=lambda rows: np.ceil(100 * rows.w))
    amount_weighted.loc[[amount_weighted.y.idxmin(), amount_weighted.y.idxmax()], ["a", "b"]] = (
        np.nan
    )
    assert not has_frequency_weights(amount_weighted)


def test_duplicates_across_partitions_stay_in_same_split(make_estimator):
    frame, test_frame = make_frame(0), make_frame(9, 20_000)
    duplicates = frame[frame.y == 1].sample(4000, replace=True, random_state=0)
    dask_frame = dd.from_pandas(
        pd.concat([frame, duplicates]).sample(frac=1, random_state=0, ignore_index=True), 4
    )
    model = InitScoreClassifier(
        make_estimator(n_estimators=60, max_depth=6), target_rate=test_frame.y.mean()
    )
    proba = model.fit(dask_frame[FEATURES], dask_frame.y).predict_proba(test_frame[FEATURES])[:, 1]
    assert proba.mean() == pytest.approx(test_frame.y.mean(), rel=0.2)


def test_frequency_weights_match_expanded_rows(make_estimator, client):
    frame = make_frame(0, 100_000).round(1)
    aggregated = frame.groupby(["a", "b", "y"]).size().reset_index(name="count")
    dask_frame, model = (
        scatter_by_class(client, aggregated),
        InitScoreClassifier(make_estimator(), target_rate="observed"),
    )
    model.fit(dask_frame[["a", "b"]], dask_frame.y, dask_frame["count"])
    assert model.added_params_.get("reg_lambda", 1) <= 3
    assert model.predict_proba(frame[["a", "b"]])[:, 1].mean() == pytest.approx(
        frame.y.mean(), rel=0.05
    )
    assert compute_loss_ratio(model, ["a", "b"]) < 0.92


@pytest.mark.parametrize("options", [{}, {"n_iter_no_change": 3}, {"max_class_ratio": 3}], ids=str)
def test_timestamps_give_latest_rate(client, make_estimator, options):
    rng = np.random.default_rng(0)
    frame = make_frame(0, n_rows=12_000)
    frame["date"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(frame.index % 200, unit="D")
    is_late = frame.index % 200 >= 140
    frame["y"] = (rng.random(len(frame)) < expit(frame.a + np.where(is_late, -1.5, -3))).astype(int)
    dask_frame = scatter_by_class(client, frame)
    model = InitScoreClassifier(make_estimator(), **options)
    model.fit(dask_frame[FEATURES], dask_frame.y, timestamps=dask_frame.date)
    mean_proba = model.predict_proba(frame[FEATURES])[:, 1].mean()
    assert mean_proba == pytest.approx(frame.y[is_late].mean(), rel=0.15)
