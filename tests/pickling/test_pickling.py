"""Pickles from earlier releases load without data loss. `write.py` generates the files."""

import copy
import gzip
import io
import pickle
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from conftest import predict_native
from numpy.testing import assert_allclose
from pickling.write import (
    X,
    Y,
    build_fixture,
    collect_calibration,
    collect_predictions,
    make_estimators,
)
from sklearn.base import clone

import basescore

FIXTURE_DIRECTORY = Path(__file__).parent
RELEASES = ["0.1.0-all", "0.2.0", "0.3.0", "0.4.0", "0.5.0"]
MODEL_NAMES = list(make_estimators())


@cache
def load_fixture(release):
    with warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "Trying to unpickle|(?s:.*)(serialized model|old encoding)"
        )
        return pickle.loads(gzip.decompress((FIXTURE_DIRECTORY / f"{release}.pkl.gz").read_bytes()))


@pytest.fixture(params=RELEASES)
def stored_objects(request):
    return load_fixture(request.param)


def test_release_0_1_0_fixture_predictions_are_unchanged():
    for model, proba in load_fixture("0.1.0"):
        assert_allclose(model.predict_proba(X), proba, atol=1e-6)


@pytest.mark.filterwarnings("ignore:These contributions leave out")
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_stored_model_outputs_are_unchanged_after_load_and_repickle(stored_objects, name):
    model, expected = stored_objects["models"][name]
    for actual in map(collect_predictions, (model, pickle.loads(pickle.dumps(model)))):
        for method in expected:
            actual_values, expected_values = np.array(actual[method]), np.array(expected[method])
            if method == "contributions" and "frozen wrapper" in name:
                # 0.1.0 put the pretrained model's contributions in the last column.
                actual_values, expected_values = (
                    actual_values.sum(axis=1),
                    expected_values.sum(axis=1),
                )
            assert_allclose(actual_values, expected_values, atol=1e-5, err_msg=method)


# scikit-learn itself cannot clone a LogisticRegression that an older version of it pickled.
@pytest.mark.parametrize("name", [name for name in MODEL_NAMES if "cross-fitted" not in name])
def test_stored_models_clone_and_refit_like_new_models(stored_objects, name):
    fitted, unfitted = stored_objects["models"][name][0], stored_objects["unfitted"][name]
    if "offset" in name:
        # The offset column is noise, so its loss is higher than the constant model's.
        fitted, unfitted = (
            copy.deepcopy(m).set_params(init__check=False) for m in (fitted, unfitted)
        )
    refitted = clone(fitted).fit(X, Y)
    assert vars(refitted).keys() == vars(fitted).keys()
    if "frozen" not in name:
        assert_allclose(
            refitted.predict_proba(X), make_estimators()[name].fit(X, Y).predict_proba(X)
        )
    assert_allclose(clone(unfitted).fit(X, Y).predict_proba(X), refitted.predict_proba(X))


@pytest.mark.parametrize("name", [name for name in MODEL_NAMES if "," in name])
@pytest.mark.parametrize("release", RELEASES)
def test_stored_models_export_exactly_or_raise(release, name):
    model, expected = load_fixture(release)["models"][name]
    is_init_exported_as_trees = release != "0.1.0-all" and name.endswith(
        (", scorecard", "frozen scorecard", "wrapper")
    )
    if any(expected["predict_offset"]) and not is_init_exported_as_trees:
        with pytest.raises(ValueError, match="predict_offset"):
            model.to_native()
    else:
        proba = [row[1] for row in expected["predict_proba"]]
        assert_allclose(predict_native(model.to_native(), X), proba, atol=1e-6)


def test_stored_results_tables_and_functions_are_unchanged(stored_objects):
    (comparison, text), (speedup, values) = stored_objects["comparison"], stored_objects["speedup"]
    assert type(comparison) is basescore.StartComparison
    for actual_line, expected_line in zip(
        str(comparison).splitlines()[:4], text.splitlines(), strict=False
    ):
        assert set(expected_line.split()[:9]) <= set(actual_line.split())
    assert type(speedup) is basescore.Speedup
    assert speedup == values
    assert comparison.speedup("log_odds").level == speedup.level

    table, columns, text = stored_objects["table"]
    assert (table, str(table)) == (columns, text)
    scorecard = stored_objects["models"]["scorecard"][0]
    assert all(
        scorecard.table()[name][: len(table[name])] == table[name] for name in ("share", "points")
    )

    scorer, score = stored_objects["scorer"]
    assert scorer(scorecard, X, Y) == pytest.approx(score)
    assert all(
        value is getattr(basescore, name) for name, value in stored_objects["functions"].items()
    )


def test_stored_calibration_and_periods_are_unchanged():
    stored_objects = load_fixture("0.5.0")
    for name, (model, expected) in stored_objects["calibrated models"].items():
        assert_allclose(collect_calibration(model), expected, atol=1e-6, err_msg=name)
    comparison, rates = stored_objects["timed comparison"]
    assert comparison.rates_by_period == rates


def test_new_pickles_reference_no_private_names():
    names = set()

    class RecordingUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            names.add((module, name))
            return super().find_class(module, name)

    native_functions = basescore.lightgbm.train, basescore.xgboost.base_score
    RecordingUnpickler(io.BytesIO(pickle.dumps([build_fixture(), native_functions]))).load()
    basescore_names = {f"{module}.{name}" for module, name in names if "basescore" in module}
    assert "basescore.log_odds" in basescore_names
    assert not [name for name in basescore_names if "._" in name and name != "basescore._restore"]


class ScorecardSubclass(basescore.ScorecardInitEstimator):
    pass


@pytest.mark.parametrize(
    "copy_function", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
@pytest.mark.parametrize("estimator_class", [ScorecardSubclass, basescore.ScorecardInitEstimator])
def test_copy_and_pickle_preserve_class(estimator_class, copy_function):
    model = estimator_class().fit(X, Y)
    assert type(copy_function(model)) is estimator_class
    assert collect_predictions(copy_function(model)) == collect_predictions(model)


def test_newer_pickle_format_raises():
    with pytest.raises(ValueError, match="newer basescore"):
        basescore.Offset("a").__setstate__({"_format": 99})


def test_release_0_2_0_polars_model_recovers_categories_from_booster():
    frame = pl.DataFrame(
        {"a": X.a, "b": pl.Series(X.b.astype(str).tolist(), dtype=pl.Enum(list("210")))}
    )
    model = make_estimators()["xgboost, scorecard"].fit(frame, Y)
    # 0.2.0 stored an empty category list for each Polars categorical column.
    migrated = basescore.InitScoreClassifier(None)
    migrated.__setstate__(
        model.__getstate__() | {"_format": 2, "_levels": {1: []}, "max_step_": None}
    )
    expected = model.predict_proba(frame)
    assert_allclose(migrated.predict_proba(frame), expected)
    assert_allclose(predict_native(migrated.to_native(), frame), expected[:, 1], atol=1e-6)


@pytest.mark.parametrize("release", ["0.1.0", "0.4.0"])
def test_categorical_models_stored_with_xgboost_3_2_predict_unchanged(release):
    """The stored models have non-ASCII categories, or `missing` equal to a category code."""
    for name, (model, columns, expected) in load_fixture(f"{release}-xgboost-3.2").items():
        frame = pd.DataFrame(columns).astype({"town": "category"})
        for loaded in (model, pickle.loads(pickle.dumps(model))):
            assert_allclose(loaded.predict_proba(frame)[:, 1], expected, atol=1e-6, err_msg=name)
        if name == "missing code":
            assert_allclose(model.estimator_.predict_proba(frame)[:, 1], expected, atol=1e-6)
