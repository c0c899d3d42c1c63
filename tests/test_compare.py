import pickle
from dataclasses import replace

import numpy as np
import pytest
from conftest import make_lightgbm, make_xgboost
from matplotlib import pyplot as plt
from numpy.testing import assert_allclose
from objectives import focal_loss, focal_objective
from scipy.special import logit
from scipy.stats import sem
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import brier_score_loss, log_loss, roc_auc_score
from sklearn.model_selection import GroupKFold, StratifiedKFold, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from basescore import (
    BasescoreWarning,
    InitScoreClassifier,
    Offset,
    StartComparison,
    compare_starts,
    plot_constant_loss,
)

REGULARIZED = "log_odds + regularization"


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def get_first_split(data, y):
    return next(StratifiedKFold(2, shuffle=True, random_state=0).split(data.X, y))


@pytest.mark.parametrize("init", ["zero", "log_odds", Offset("known"), LogisticRegression()])
@pytest.mark.parametrize("dart", [False, True])
def test_metrics_match_manually_trained_model(make_estimator, data, init, dart):
    params = {"scale_pos_weight": 3, "learning_rate": 0.3}
    if dart:
        params |= make_estimator.dart
    result = compare_starts(
        make_estimator(**params), data.frame, data.y, starts={"s": init}, cv=2, sample_weight=data.w
    )
    assert result.curves["s"].shape == result.seconds["s"].shape == (2, 16)
    is_training = np.diff(result.curves["s"]) != 0
    assert (np.diff(result.seconds["s"])[is_training] > 0).all()

    train, test = get_first_split(data, data.y)
    model = InitScoreClassifier(make_estimator(**params), init, regularize=False)
    model.fit(data.frame.iloc[train], data.y[train], data.w[train])
    y, weights, proba = data.y[test], data.w[test], model.predict_proba(data.frame.iloc[test])[:, 1]
    expected_loss = log_loss(y, proba, sample_weight=weights * np.where(y, 3, 1))
    assert result.curves["s"][0, -1] == pytest.approx(expected_loss, abs=1e-5)
    assert result.final_loss["s"][0] == pytest.approx(expected_loss, abs=1e-5)
    assert result.brier["s"][0] == pytest.approx(
        brier_score_loss(y, proba, sample_weight=weights), abs=1e-5
    )
    auc = roc_auc_score(y, proba, sample_weight=weights)
    assert result.gini["s"][0] == pytest.approx(2 * auc - 1, abs=1e-4)


@pytest.mark.parametrize(
    ("options", "target", "name"),
    [
        ({}, "y", REGULARIZED),
        ({}, "three", REGULARIZED),
        ({"n_iter_no_change": 2, "random_state": 7}, "y", REGULARIZED),
        ({"n_iter_no_change": 2}, "three", REGULARIZED),
        ({"target_rate": 0.02}, "y", REGULARIZED),
        ({"max_class_ratio": 1}, "y", REGULARIZED),
        ({"max_class_ratio": 1, "regularize": False}, "y", "log_odds"),
        ({"n_iter_no_change": 2, "regularize": False}, "y", "log_odds + validation"),
        ({"n_iter_no_change": 2, "init": "default"}, "y", "default + validation"),
        ({"init": -2.0}, "y", "-2.0 + regularization"),
        ({"init": LogisticRegression()}, "y", "LogisticRegression + regularization"),
    ],
)
def test_metrics_match_predict_proba_of_wrapper(make_estimator, data, options, target, name):
    y = getattr(data, target)
    groups = np.arange(1600) // 20
    model = InitScoreClassifier(make_estimator(learning_rate=0.5), **options)
    train, test = np.arange(1000), np.arange(1000, 1600)
    result = compare_starts(model, data.X, y, starts="zero", cv=[(train, test)], groups=groups)
    proba = model.fit(data.X[train], y[train], groups=groups[train]).predict_proba(data.X[test])
    constant_proba = DummyClassifier().fit(train, y[train]).predict_proba(test)
    expected_skill = 1 - log_loss(y[test], proba) / log_loss(y[test], constant_proba)
    assert result.skill[name] == pytest.approx(expected_skill, abs=1e-5)
    expected_brier = brier_score_loss(y[test], proba, scale_by_half=True)
    assert result.brier[name][0] == pytest.approx(expected_brier, abs=1e-6)
    assert result.added_params[name] == [model.added_params_]


def test_calibration_that_removes_class_weights_keeps_skill(make_estimator, data):
    booster = make_estimator(scale_pos_weight=10, learning_rate=0.1)
    plain, calibrated = (
        compare_starts(InitScoreClassifier(booster, target_rate=rate), data.X, data.y, cv=2)
        for rate in (None, "observed")
    )
    assert calibrated.skill[REGULARIZED] == pytest.approx(plain.skill[REGULARIZED], abs=0.05)
    assert calibrated.brier[REGULARIZED].mean() < plain.brier[REGULARIZED].mean()


def test_table_reports_negative_skill_of_overfitted_model():
    result = make_comparison(overfitted=[3, 2.7, 3.78], converged=[3, 2.7, 2.4])
    assert result.skill == pytest.approx({"overfitted": -0.26, "converged": 0.2})
    assert str(result).splitlines()[1].split()[6:9] == ["1", "3.780", "-26.0%"]
    warnings = [line for line in str(result).splitlines() if line.startswith("Warning")]
    assert warnings == ["Warning: 'overfitted' ends 26% worse than the best constant."]


def test_result_without_final_loss_labels_its_metrics_as_best_round():
    stored = make_comparison(overfitted=[3, 2.7, 3.78])
    del vars(stored)["final_loss"], vars(stored)["rates_by_period"]
    result = pickle.loads(pickle.dumps(stored))
    assert "Skill, Gini and Brier are at the best round" in str(result)
    assert "ends 26% worse" in str(result)
    assert result.plot().lines[1].get_ydata() == [3.78]


def test_band_excludes_loss_level_of_each_fold():
    levels = np.array([1.0, 5.0, 9.0])
    gains = np.array([[0, 0.1], [0, 0.2], [0, 0.3]])
    result = replace(
        make_comparison(a=[3, 2]), curves={"a": levels[:, None] - gains}, constant_loss=levels
    )
    x, y = result.plot().collections[0].get_paths()[0].vertices.T
    assert_allclose(y[x == 0], 5)
    assert np.ptp(y[x == 1]) == pytest.approx(2 * sem(gains[:, 1]))


def test_legends_of_adjacent_panels_do_not_overlap():
    names = [f"LogisticRegression + regularization {index}" for index in range(4)]
    result = make_comparison(**{name: [3, 2, 800] for name in names})
    figure, axes = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    legends = [result.plot(ax).get_legend() for ax in axes]
    figure.canvas.draw()
    assert legends[0].get_window_extent().x1 < legends[1].get_window_extent().x0


def test_log_odds_beats_zero_and_ties_the_default_on_real_loans(make_estimator, loans):
    result = compare_starts(
        make_estimator(learning_rate=0.05, n_estimators=90),
        *loans,
        cv=2,
    )
    assert result.speedup("log_odds").rounds > 2
    assert result.speedup("log_odds", over="default").rounds == 1
    assert result.speedup("log_odds", over="default").seconds == 1
    assert_allclose(result.curves["zero"][:, 0], np.log(2))
    assert_allclose(result.curves["log_odds"][:, 0], result.constant_loss)
    assert "'default' and 'log_odds' are the same start" in str(result)


def make_comparison(**curves):
    arrays = {name: np.array([curve], dtype=float) for name, curve in curves.items()}
    zeros = dict.fromkeys(arrays, np.zeros(1))
    seconds = {name: 10.0 + np.arange(curve.size)[None] for name, curve in arrays.items()}
    final_loss = {name: curve[:, -1] for name, curve in arrays.items()}
    return StartComparison(
        arrays, seconds, zeros, zeros, zeros, np.array([3.0]), [], "log loss", final_loss=final_loss
    )


def test_speedup_matches_values_computed_from_definition():
    result = make_comparison(
        zero=[9, 5, 3, 2.009, 2], fast=[3, 2.02, 1.5, 1.6, 1.7], ready=[1, 2, 3, 4, 5]
    )
    speedup = result.speedup("fast")
    assert speedup.level == pytest.approx(2.01)
    assert (speedup.rounds, speedup.seconds, speedup.best_losses) == (3 / 2, 13 / 12, (1.5, 2))
    assert (
        make_comparison(slow=[9, 5, 3, 2], fast=[3, 2, 2, 2]).speedup("slow", "fast").rounds
        == 1 / 3
    )
    assert result.speedup("ready").rounds == 3
    assert "4*" in str(result)
    assert "Still falling" not in str(make_comparison(zero=[3, 2, 4]))
    with pytest.raises(ValueError, match="Choose from 'zero', 'fast'"):
        result.speedup("slow")


def test_names_are_escaped_in_html_and_plots():
    names = ["<script>x</script>", r"$\nonsense$", "_hidden"]
    result = make_comparison(**{name: [3, 2, 1] for name in names})
    assert "<script>" not in result._repr_html_()
    assert "&lt;script&gt;" in result._repr_html_()
    ax = result.plot()
    ax.figure.canvas.draw()
    assert [text.get_text() for text in ax.get_legend().get_texts()][:3] == names
    assert ax.lines[0].get_ydata().tolist() == [3, 2, 1]
    assert len(ax.collections) == 3


@pytest.mark.parametrize("cv", [GroupKFold(3), TimeSeriesSplit(3), 3])
def test_parallel_and_serial_curves_match_for_pipeline_and_splitters(make_estimator, data, cv):
    groups = None if isinstance(cv, TimeSeriesSplit) else np.arange(1600) // 100
    pipeline = make_pipeline(
        StandardScaler(), make_estimator(early_stopping_rounds=1, subsample=0.5)
    )
    serial, parallel = (
        compare_starts(pipeline, data.X, data.y, starts=-1.0, cv=cv, groups=groups, n_jobs=n_jobs)
        for n_jobs in (None, 2)
    )
    assert serial.curves["-1.0"].shape == (3, 16)
    assert_allclose(serial.curves["-1.0"], parallel.curves["-1.0"])


@pytest.mark.parametrize("objective", [{"objective": focal_objective}, {}])
def test_curves_use_custom_loss(make_estimator, data, objective):
    result = compare_starts(make_estimator(**objective), data.X, data.y, cv=2, loss=focal_loss)
    train, test = get_first_split(data, data.y)
    model = InitScoreClassifier(make_estimator(**objective)).fit(data.X[train], data.y[train])
    expected = focal_loss(data.y[test], model.decision_function(data.X[test]))
    assert result.curves[REGULARIZED][0, -1] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("booster", "target"),
    [
        (make_lightgbm(metric="multi_error"), "three"),
        (make_lightgbm(objective="multiclass", num_class=2), "y"),
        (make_lightgbm(sigmoid=2.0), "y"),
        (make_xgboost(eval_metric="auc"), "three"),
        (make_xgboost(objective="reg:logistic"), "y"),
        (make_xgboost(objective="binary:logitraw"), "y"),
    ],
)
def test_curves_use_log_loss_regardless_of_booster_metric(data, booster, target):
    y = getattr(data, target)
    result = compare_starts(booster, data.X, y, cv=2)
    train, test = get_first_split(data, y)
    model = InitScoreClassifier(booster).fit(data.X[train], y[train])
    proba = model.predict_proba(data.X[test])
    # The curve ends before the intercepts of a softmax are refitted.
    odds = proba / np.exp(model.intercept_shift_)
    uncalibrated = odds / odds.sum(axis=1, keepdims=True)
    assert result.curves[REGULARIZED][0, -1] == pytest.approx(log_loss(y[test], uncalibrated))
    assert result.final_loss[REGULARIZED][0] == pytest.approx(log_loss(y[test], proba))
    assert "log_odds" in str(result)


def test_missing_loss_duplicate_names_and_single_class_fold_raise(make_estimator, data):
    with pytest.raises(ValueError, match="needs loss="):
        compare_starts(make_estimator(objective=focal_objective), data.X, data.y)
    with pytest.raises(ValueError, match="same name"):
        compare_starts(make_estimator(), data.X, data.y, starts=[Offset(0), Offset(1)])
    with pytest.raises(ValueError, match="Every training fold"):
        compare_starts(make_estimator(), data.X, np.sort(data.y), cv=TimeSeriesSplit(2))


def test_constant_loss_plot_marks_optimum_zero_and_named_scores():
    ax = plot_constant_loss([0, 0, 0, 0, 1], scores={"$mine": -3})
    ax.figure.canvas.draw()
    curve, optimum, zero, named_score = (np.ravel(line.get_xydata()) for line in ax.lines)
    assert_allclose(optimum, [-1.38629, 0.50040], atol=1e-5)
    assert_allclose(zero, [0, np.log(2)])
    assert named_score[0] == -3
    assert curve[1::2].min() >= optimum[1]
    (top_axis,) = ax.child_axes
    assert_allclose(
        top_axis.get_xticks(), logit([float(t.get_text()) for t in top_axis.get_xticklabels()])
    )


def test_constant_loss_plot_labels_clipped_score_for_single_class():
    with pytest.warns(BasescoreWarning, match="one class"):
        ax = plot_constant_loss([1, 1])
    assert ax.get_legend().get_texts()[0].get_text().startswith("clip at eps=1e-15: 34.539")


def test_boolean_mask_splits_match_index_splits(make_estimator, data):
    train_mask = np.arange(1600) < 1000
    mask_curves, index_curves = (
        compare_starts(make_estimator(), data.frame, data.y, starts="zero", cv=[split]).curves[
            "zero"
        ]
        for split in ((train_mask, ~train_mask), (range(1000), range(1000, 1600)))
    )
    assert_allclose(mask_curves, index_curves)


def test_curves_with_only_equal_prefix_are_not_reported_as_tie():
    assert "they tie" in str(make_comparison(a=[3, 2, 1], b=[3, 2, 1]))
    assert "they tie" not in str(make_comparison(a=[3, 2, 1], b=[3, 2, 2]))


@pytest.mark.parametrize(
    ("zero", "other", "note"),
    [
        ([9, 3, 2], [3, 4, 5], "its skill at the best round is 0.0%, against 33.3% for 'zero'"),
        ([9, 3, 2], [3, 2.26, 5], "its skill at the best round is 24.7%"),
        ([9, 9, 9], [3, 2, 1], "'zero' never beats the best constant, and 'zero' has the higher"),
        ([9, 3, 3], [5, 4, 4], "'zero' never beats the best constant, and 'other' has the higher"),
        ([9, 3, 3], [3, 4, 4], "neither it nor 'zero' ever beats"),
    ],
)
def test_speedup_is_nan_if_loss_is_higher_or_baseline_never_improves(zero, other, note):
    result = make_comparison(zero=zero, other=other)
    assert np.isnan(result.speedup("other")[:2]).all()
    assert f"'other' has no speed-up: {note}" in str(result)
    assert str(result).splitlines()[2].split()[-1] == "none"


def test_speedup_defaults_to_table_baseline():
    assert make_comparison(a=[3, 2.24, 5], default=[9, 3, 2]).speedup("a").rounds == 2


def test_plot_limits_exclude_high_initial_loss_and_diverging_curve():
    ax = make_comparison(zero=[700, 4, 2.9], default=[3, 90, 800]).plot()
    assert 2.8 < ax.get_ylim()[0] < 2.9 < 3 < ax.get_ylim()[1] < 3.3
    assert ax.get_legend().get_texts()[1].get_text() == "default (ends at 800)"


def test_wrapper_init_is_included_in_comparison(make_estimator, data):
    def get_curve_names(init, **kwargs):
        wrapper = InitScoreClassifier(make_estimator(n_estimators=2), init)
        return list(compare_starts(wrapper, data.frame, data.y, cv=2, **kwargs).curves)

    assert get_curve_names("log_odds") == ["zero", "default", "log_odds", REGULARIZED]
    assert get_curve_names("default") == ["zero", "default", "log_odds"]
    assert get_curve_names("scorecard", starts="scorecard") == [
        "scorecard",
        "scorecard + regularization",
    ]
    assert get_curve_names(Offset("known")) == [
        "zero",
        "default",
        "log_odds",
        "Offset",
        "Offset + regularization",
    ]
    assert get_curve_names(Offset("known"), starts=[Offset("a")])[:2] == ["Offset", "own Offset"]


def test_params_are_passed_to_booster_fit(data):
    X, params = np.digitize(data.X, [-1, 0, 1]) * 5 % 4, {"categorical_feature": [0, 1]}
    result = compare_starts(make_lightgbm(), X, data.y, starts="default", cv=2, params=params)
    train, test = get_first_split(data, data.y)
    proba = make_lightgbm().fit(X[train], data.y[train], **params).predict_proba(X[test])
    assert result.curves["default"][0, -1] == pytest.approx(log_loss(data.y[test], proba))
    with pytest.raises(ValueError, match="splits the rows itself"):
        compare_starts(make_lightgbm(), X, data.y, params={"eval_set": [(X, data.y)]})


def test_table_reports_final_loss_and_added_params(make_estimator, data):
    y = data.y & (np.arange(1600) % 5 == 0)
    result = compare_starts(make_estimator(n_estimators=200), data.X, y, cv=2)
    train, test = get_first_split(data, y)
    model = InitScoreClassifier(make_estimator(n_estimators=200)).fit(data.X[train], y[train])
    assert model.n_iter_ < 100
    assert result.curves[REGULARIZED].shape == result.curves["zero"].shape == (2, 201)
    final_loss = log_loss(y[test], model.predict_proba(data.X[test]))
    assert result.curves[REGULARIZED][0, -1] == pytest.approx(final_loss, rel=1e-5)
    assert f"{result.curves[REGULARIZED][:, -1].mean():#.4g}" in str(result).splitlines()[4]
    assert result.added_params[REGULARIZED][0] == model.added_params_
    assert f"{REGULARIZED!r} adds max_delta_step=4, reg_lambda=" in str(result)
    assert "'log_odds' adds max_delta_step=4." in str(result)
    assert "'zero' adds" not in str(result)

    unregularized = InitScoreClassifier(make_estimator(), regularize=False)
    assert "reg_lambda" not in str(compare_starts(unregularized, data.X, y, cv=2))


def test_identical_runs_are_trained_once(data):
    iterations = []
    params = {"callbacks": [lambda env: iterations.append(env.iteration)]}
    booster = InitScoreClassifier(make_lightgbm(n_estimators=1), regularize=False)
    compare_starts(booster, data.X, data.y, starts=["log_odds", "default"], cv=2, params=params)
    assert iterations == [0, 0]


def test_legend_does_not_overlap_curves():
    ax = make_comparison(zero=[9, 5, 3], default=[3, 2, 4]).plot()
    ax.figure.canvas.draw()
    legend = ax.get_legend().get_window_extent()
    assert 0 <= legend.y0 < legend.y1 <= ax.xaxis.label.get_window_extent().y0


@pytest.mark.parametrize(("progress", "is_shown"), [(None, False), (False, False), (True, True)])
def test_progress_is_printed_to_non_tty_only_if_enabled(data, capsys, progress, is_shown):
    compare_starts(make_lightgbm(n_estimators=1), data.X, data.y, cv=2, progress=progress)
    assert ("fold" in capsys.readouterr().err) == is_shown
