"""Stress tests: random parameters, concurrency, refitting and missing dependencies."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from conftest import predict_native
from numpy.testing import assert_allclose, assert_array_equal
from objectives import focal_objective
from sklearn.model_selection import GridSearchCV

from basescore import InitScoreClassifier, Offset, ScorecardInitEstimator

PARAM_CHOICES = {
    "lightgbm": {
        "objective": ["binary", "cross_entropy", focal_objective],
        "boosting_type": ["gbdt", "dart"],
        "linear_tree": [False, False, True],
        "sigmoid": [1, 0.5],
        "class_weight": [None, "balanced"],
        "min_child_samples": [5, 20, 5000],
        "feature_pre_filter": [False],
    },
    "xgboost": {
        "objective": ["binary:logistic", "binary:logitraw", "reg:logistic", focal_objective],
        "booster": ["gbtree", "dart", "gblinear"],
    },
}


@pytest.mark.parametrize("seed", range(25))
def test_wrapper_inner_estimator_and_export_agree_for_random_params(make_estimator, data, seed):
    rng = np.random.default_rng(seed)

    def choose_option(options):
        return options[rng.integers(len(options))]

    params = {
        name: choose_option(options) for name, options in PARAM_CHOICES[make_estimator.name].items()
    }
    is_custom = callable(params["objective"])
    params |= {} if is_custom else {"scale_pos_weight": choose_option([1, 6])}
    can_split = params.get("min_child_samples") != 5000
    can_stop = not is_custom and not {"dart", "gblinear"} & set(params.values())
    model = InitScoreClassifier(
        make_estimator(**params),
        choose_option(["log_odds", "zero", "default", *[-1.0] * can_split]),
        validation_fraction=0.2,
        n_iter_no_change=choose_option([None, 1]) if can_stop else None,
        target_rate=choose_option([None, 0.01, 0.9]),
    ).fit(data.X, data.y, choose_option([None, data.w]))

    proba = model.predict_proba(data.X_val)
    model = pickle.loads(pickle.dumps(model))
    assert_allclose(model.predict_proba(data.X_val), proba, atol=1e-7)
    assert_allclose(model.estimator_.predict_proba(data.X_val), proba, atol=1e-6)
    assert_allclose(predict_native(model.to_native(), data.X_val), proba[:, 1], atol=1e-6)


def test_parallel_search_on_memmap_matches_serial_search(make_estimator, data, tmp_path):
    for name in ("X", "y"):
        np.save(tmp_path / name, getattr(data, name))
    X, y = (np.load(tmp_path / f"{name}.npy", mmap_mode="r") for name in ("X", "y"))
    grid = {"init": ["log_odds", Offset(0), ScorecardInitEstimator()]}
    memmap_scores, in_memory_scores = (
        GridSearchCV(
            InitScoreClassifier(make_estimator()), grid, cv=2, n_jobs=n_jobs, error_score="raise"
        )
        .fit(*arrays)
        .cv_results_["mean_test_score"]
        for n_jobs, arrays in ((2, (X, y)), (None, (data.X, data.y)))
    )
    assert_array_equal(memmap_scores, in_memory_scores)


@pytest.mark.parametrize("init", ["log_odds", ScorecardInitEstimator()])
def test_concurrent_predictions_match_serial_predictions(make_estimator, data, init):
    model = InitScoreClassifier(make_estimator(), init, target_rate=0.05).fit(data.X, data.y)
    with ThreadPoolExecutor(4) as pool:
        batch_probabilities = list(pool.map(model.predict_proba, np.split(data.X_val, 80)))
    assert_allclose(np.vstack(batch_probabilities), model.predict_proba(data.X_val), atol=1e-12)


def test_failed_fit_preserves_state_and_refit_resets_it(make_estimator, data):
    model = InitScoreClassifier(make_estimator(), Offset("known")).fit(data.frame, data.y)
    expected = model.predict_proba(data.frame)
    with pytest.raises(ValueError, match="neither a number nor a category"):
        model.fit(data.frame.assign(day=np.datetime64("2020-01-01")), data.y)
    assert_array_equal(model.predict_proba(data.frame), expected)

    model.set_params(init="log_odds").fit(data.X, data.three)
    fresh = InitScoreClassifier(make_estimator()).fit(data.X, data.three)
    assert_array_equal(model.predict_proba(data.X), fresh.predict_proba(data.X))
    assert not hasattr(model, "feature_names_in_")


ID_COLUMN_SCRIPT = """
import tracemalloc
import lightgbm, numpy as np, basescore as b
numbers, X = np.arange(2_000_000), np.zeros((2_000_000, 1))
wrapper = b.InitScoreClassifier(lightgbm.LGBMClassifier())
for y in numbers, numbers.astype(str).astype(object):
    tracemalloc.start()
    for call in (
        lambda: b.log_odds(y), lambda: b.log_loss(y, X), lambda: wrapper.fit(X, y),
        lambda: b.LogOddsInitEstimator().fit(X, y), lambda: b.ScorecardInitEstimator().fit(X, y),
    ):
        try:
            call()
        except ValueError as error:
            print("labels" in str(error) and tracemalloc.get_traced_memory()[1] < 40e6)
    tracemalloc.stop()
"""


def run_script(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)


def test_id_column_as_target_raises_with_bounded_memory():
    assert run_script(ID_COLUMN_SCRIPT).stdout.split() == ["True"] * 10


def test_import_does_not_load_boosters_or_matplotlib():
    script = (
        "import sys, basescore; print({'lightgbm', 'xgboost', 'matplotlib'} & set(sys.modules))"
    )
    assert run_script(script).stdout.strip() == "set()"


@pytest.mark.parametrize(
    ("missing_module", "statement", "extra"),
    [
        ("lightgbm", "basescore.lightgbm", "lightgbm"),
        ("xgboost", "import basescore.xgboost", "xgboost"),
        ("matplotlib", "basescore.plot_constant_loss([0, 1])", "plot"),
    ],
)
def test_missing_extra_raises_with_install_command(missing_module, statement, extra):
    result = run_script(
        f"import sys; sys.modules['{missing_module}'] = None; import basescore; {statement}"
    )
    assert f'pip install ".[{extra}]"' in result.stderr


SERVING_SCRIPT = """
import time, lightgbm, numpy as np, basescore
from concurrent.futures import ThreadPoolExecutor
X = np.random.default_rng(0).normal(size=(2000, 20))
y, deadline = X[:, 0] > 1, time.time() + 3
def fit(init, n_jobs):
    booster = lightgbm.LGBMClassifier(n_estimators=30, n_jobs=n_jobs, verbose=-1)
    return basescore.InitScoreClassifier(booster, init).fit(X, y ^ (X[:, 1] ** 2 > 2))
first = fit("log_odds", 2)
models = first, fit("log_odds", 1), fit(first.to_native(), 3)
def predict_repeatedly(job):
    model, n_rows = job
    expected = model.predict_proba(X[:n_rows])
    while time.time() < deadline:
        assert (model.predict_proba(X[:n_rows]) == expected).all()
jobs = [(model, n_rows) for model in models for n_rows in (8, 40)]
with ThreadPoolExecutor(6) as pool:
    list(pool.map(predict_repeatedly, jobs))
"""


def test_concurrent_predictions_with_mixed_batch_sizes_do_not_crash():
    # Run in a subprocess, because a regression crashes the interpreter.
    assert subprocess.run([sys.executable, "-c", SERVING_SCRIPT], timeout=120).returncode == 0
