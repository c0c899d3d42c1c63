import pickle
import tracemalloc
from decimal import Decimal
from itertools import product

import numpy as np
import pandas as pd
import polars as pl
import pytest
import real_data
from conftest import ZERO_STEP_PARAMS
from matplotlib import pyplot as plt
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.special import expit
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.utils.estimator_checks import parametrize_with_checks

from basescore import InitScoreClassifier, ScorecardInitEstimator, compare_starts


@parametrize_with_checks([ScorecardInitEstimator()])
def test_sklearn_estimator_checks_pass(estimator, check):
    check(estimator)


def fit_and_predict_scores(X, y, weights=None, **params):
    return ScorecardInitEstimator(**params).fit(X, y, weights).decision_function(X)


def test_loss_is_close_to_correctly_specified_model(data):
    model = ScorecardInitEstimator().fit(data.X, data.y)
    linear_model = LogisticRegression().fit(data.X, data.y)
    scorecard_loss, linear_loss = (
        log_loss(data.y_val, candidate.predict_proba(data.X_val))
        for candidate in (model, linear_model)
    )
    assert scorecard_loss < 1.03 * linear_loss
    assert model.predict_proba(data.X)[:, 1].mean() == pytest.approx(data.y.mean())


def test_large_categories_recover_event_rates_when_subsampled():
    rng = np.random.default_rng(0)
    rates, category_codes = np.array([0.01, 0.05, 0.3]), rng.integers(0, 3, 300_000)
    X = pd.DataFrame({"level": pd.Categorical.from_codes(category_codes, list("abc"))})
    assert_allclose(
        expit(fit_and_predict_scores(X, rng.random(len(X)) < rates[category_codes])),
        rates[category_codes],
        rtol=0.1,
    )


def test_edge_case_columns_get_valid_contributions(data):
    partly_missing = np.where(data.y & (data.X[:, 2] > 0), np.nan, data.X[:, 3])
    X = data.frame.assign(
        gappy=partly_missing,
        infinite=np.where(data.X[:, 2] > 1, np.inf, np.where(data.X[:, 2] < -1, -np.inf, 1e308)),
        constant=7,
        empty=np.nan,
        twin=data.frame.a,
        flag=pd.array(data.X[:, 1] > 0, "boolean"),
        identifier=[f"row {index}" for index in range(1600)],
    )
    model = ScorecardInitEstimator().fit(X, data.y)
    contributions = dict(zip(X, model.contributions(X).T, strict=False))
    assert contributions["gappy"][np.isnan(partly_missing)].min() > 2
    assert not contributions["constant"].any()
    assert not contributions["empty"].any()
    assert np.abs(contributions["identifier"]).max() < 0.2
    assert_allclose(model.contributions(X).sum(axis=1), model.decision_function(X))


def test_categories_are_matched_by_value():
    categories = ["low", "high", None] * 200
    y = np.tile([0, 1, 1, 0, 1, 0, 0, 1, 1, 0, 1, 1, 1, 0, 1], 40)
    model = ScorecardInitEstimator().fit(pd.DataFrame({"risk": pd.Categorical(categories)}), y)
    new_values = ["high", "never seen", "low", None]
    expected = model.decision_function(pd.DataFrame({"risk": new_values}))
    assert expected[0] > expected[1] == pytest.approx(model.intercept_)
    assert expected[1] > expected[2]
    for frame in (
        pd.DataFrame({"risk": pd.Categorical(new_values, ["never seen", "low", "high"])}),
        pl.DataFrame({"risk": new_values}),
        pl.DataFrame({"risk": new_values}, schema={"risk": pl.Categorical}),
    ):
        assert_allclose(pickle.loads(pickle.dumps(model)).decision_function(frame), expected)


def test_scores_are_equal_across_input_containers(loans):
    X, y = loans
    expected = fit_and_predict_scores(X, y)
    assert_allclose(fit_and_predict_scores(pl.from_pandas(X), y), expected, atol=1e-8)
    assert_allclose(
        fit_and_predict_scores(X.convert_dtypes().set_index(X.index[::-1]), y), expected, atol=1e-8
    )
    X_numeric = pd.get_dummies(X).to_numpy(dtype=float)
    for container in (sparse.csr_array, sparse.coo_matrix, np.asfortranarray):
        assert_allclose(
            fit_and_predict_scores(container(X_numeric), y),
            fit_and_predict_scores(X_numeric, y),
            atol=1e-8,
        )
    model = ScorecardInitEstimator().fit(X_numeric, y)
    assert_allclose(
        model.decision_function(X_numeric.astype(np.float32)), fit_and_predict_scores(X_numeric, y)
    )


def test_small_integer_weights_equal_repeated_rows(data):
    X, y, frequency_weights = data.X[:600], data.y[:600], np.arange(600) % 4
    repeated = ScorecardInitEstimator().fit(
        X.repeat(frequency_weights, axis=0), y.repeat(frequency_weights)
    )
    assert_allclose(fit_and_predict_scores(X, y, frequency_weights), repeated.decision_function(X))


def test_scores_are_invariant_to_weight_scale(data):
    for scale in (1e-300, 1e4, 1e300):
        assert_allclose(
            fit_and_predict_scores(data.X, data.y, data.w * scale),
            fit_and_predict_scores(data.X, data.y, data.w),
        )


def test_sparse_input_is_not_densified():
    rng = np.random.default_rng(0)
    X = sparse.random_array((50_000, 1_000), density=0.002, format="csr", random_state=rng)
    y = rng.random(50_000) < expit(4 * X[:, :20].sum(axis=1) - 2)
    tracemalloc.start()
    scores = fit_and_predict_scores(X, y)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 30e6
    assert log_loss(y, expit(scores)) < 0.97 * log_loss(y, np.full(len(y), y.mean()))


def add_id_column(X, rows_per_id=1, prefix=""):
    ids = [f"{prefix}{index // rows_per_id}" for index in range(len(X))]
    return X.assign(id=pd.Categorical(ids))


WEIGHTING_CASES = [
    "plain",
    "1 to 3",
    "1 to 15",
    "skewed",
    "light class",
    "heavy class",
    "twice",
    "uneven",
]


@pytest.mark.parametrize(
    ("case", "rows_per_id"), [*product(WEIGHTING_CASES, [1, 2, 6]), ("panel", 1)]
)
def test_id_column_adds_under_two_percent_loss(case, rows_per_id):
    X, y = real_data.load("credit_data")
    rng = np.random.default_rng(1)
    train, test, y, y_test = (
        add_id_column(X[::2], rows_per_id),
        add_id_column(X[1::2], 1, "new"),
        y[::2],
        y[1::2],
    )
    weights = {
        "1 to 3": rng.integers(1, 4, len(y)),
        "1 to 15": rng.integers(1, 16, len(y)),
        "skewed": rng.lognormal(0, 1.5, len(y)),
        "light class": np.where(y, 1, 10),
        "heavy class": np.where(y, 10, 1),
    }.get(case)
    repeat_counts = {"twice": 2, "panel": 4, "uneven": rng.integers(1, 9, len(y))}.get(case, 1)
    row_indices = np.arange(len(y)).repeat(repeat_counts)
    train, y = train.iloc[row_indices], y[row_indices]
    if case == "panel":
        train = train.assign(Price=train.Price + rng.random(len(y)))

    def compute_test_loss(columns):
        model = ScorecardInitEstimator().fit(train[columns], y, weights)
        return log_loss(y_test, model.predict_proba(test[columns]))

    assert compute_test_loss(train.columns) < 1.02 * compute_test_loss(X.columns)


@pytest.mark.parametrize("seed", range(6))
def test_noise_column_with_skewed_weights_causes_no_shrinkage(seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"x": rng.normal(size=4000)})
    y, weights = rng.random(4000) < expit(X.x - 2.5), rng.lognormal(0, 2, 4000)
    assert ScorecardInitEstimator().fit(add_id_column(X, 4), y, weights).shrinkage_ == 1


def test_naturally_identical_rows_count_as_independent_observations():
    rng = np.random.default_rng(0)
    category_codes, effects = rng.integers(0, 200, 20_000), rng.normal(-1, 1, 200)
    y = rng.random(len(category_codes)) < expit(effects[category_codes])
    scores = fit_and_predict_scores(category_codes[:, None], y, categorical_features=[0])
    assert (scores - effects[category_codes]).std() < 0.3


def test_many_noise_columns_are_not_overfitted():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(1000, 500)), rng.random(1000) < 0.2
    assert fit_and_predict_scores(X, y).std() < 0.25


def test_interactions_shrink_scorecard_only_when_used_as_init(make_estimator, loans):
    model = InitScoreClassifier(make_estimator(**ZERO_STEP_PARAMS), ScorecardInitEstimator())
    assert model.fit(*loans).init_slope_ > 0.9
    X, y = real_data.load("mlc_churn")
    assert model.fit(X, y).init_slope_ < 0.5
    assert np.abs(model.init_.decision_function(X) - fit_and_predict_scores(X, y)).mean() < 0.01
    assert_allclose(model.predict_offset(X), model.init_slope_ * model.init_.decision_function(X))
    assert fit_and_predict_scores(X, y, shrinkage=0.5).std() == pytest.approx(
        fit_and_predict_scores(X, y, shrinkage=1).std() / 2
    )


@pytest.mark.parametrize("frozen", [False, True])
def test_scorecard_init_points_are_attributed_to_features(make_estimator, loans, frozen):
    X, y = loans
    scorecard = ScorecardInitEstimator().fit(X, y)
    init = FrozenEstimator(scorecard) if frozen else ScorecardInitEstimator(shrinkage=1)
    model = InitScoreClassifier(make_estimator(**ZERO_STEP_PARAMS), init).fit(X, y)
    assert model.init_score_ == pytest.approx(0, abs=1e-8)
    assert_allclose(model.contributions(X[:50]), scorecard.contributions(X[:50]), atol=1e-5)


def test_scorecard_init_converges_faster_than_default_on_loan_data(make_estimator, loans):
    starts = {"default": "default", "scorecard": ScorecardInitEstimator()}
    result = compare_starts(
        make_estimator(learning_rate=0.05, n_estimators=40), *loans, starts=starts, cv=3
    )
    speedup = result.speedup("scorecard", over="default")
    assert speedup.rounds >= 5
    assert speedup.best_losses[0] < speedup.best_losses[1]


def test_table_and_plot_show_points_and_escape_markup(data):
    X = pd.DataFrame({"$\\x$": data.X[:, 0], "<b>": np.where(data.X[:, 1] > 0, "$\\y$", "<i>")})
    model = ScorecardInitEstimator().fit(X, data.y)
    table = pd.DataFrame(model.table())
    assert_allclose(table.groupby("feature").share.sum(), 1)
    assert "&lt;i&gt;" in model.table()._repr_html_()
    points_by_category = table[table.feature == "<b>"].set_index("bin").points
    assert_allclose(points_by_category[X["<b>"]], model.contributions(X)[:, 1])
    assert "<i>" not in model.table()._repr_html_()

    figure = model.plot()
    figure.canvas.draw()
    assert [bar.get_width() for bar in figure.axes[1].patches] == sorted(points_by_category)
    plt.close(figure)
    with pytest.raises(ValueError, match="features must name"):
        model.plot(["other"])


def test_invalid_column_types_and_params_raise(data):
    with pytest.raises(ValueError, match="'when' has the type"):
        fit_and_predict_scores(data.frame.assign(when=pd.Timestamp(0)), data.y)
    with pytest.raises(ValueError, match="'a' has changed type"):
        ScorecardInitEstimator().fit(data.frame, data.y).predict(data.frame.assign(a="text"))
    with pytest.raises(ValueError, match="max_bins"):
        fit_and_predict_scores(data.X, data.y, max_bins=1000)
    with pytest.raises(ValueError, match="shrinkage"):
        fit_and_predict_scores(data.X, data.y, shrinkage=2)


def test_infinite_and_decimal_values_stay_informative(data):
    for value in (np.inf, -np.inf):
        assert (
            log_loss(
                data.y, expit(fit_and_predict_scores(np.where(data.y, value, 1.0)[:, None], data.y))
            )
            < 0.05
        )
    assert_allclose(
        fit_and_predict_scores(data.frame.map(Decimal), data.y),
        fit_and_predict_scores(data.frame, data.y),
    )


def test_changed_category_dtype_raises(data):
    grades = pd.DataFrame({"grade": np.sign(data.X[:, 0]).astype(int)})
    model = ScorecardInitEstimator().fit(grades.astype("category"), data.y)
    assert_allclose(
        model.decision_function(grades), fit_and_predict_scores(grades.astype("category"), data.y)
    )
    with pytest.raises(ValueError, match="'grade' has changed type"):
        model.predict(grades.astype(str))


def test_scores_are_invariant_to_class_weight_scale(data):
    weights = np.where(data.y, 10, 1)
    assert_allclose(
        fit_and_predict_scores(data.X, data.y, weights),
        fit_and_predict_scores(data.X, data.y, weights / 7),
    )


def test_unit_weights_match_unweighted_fit(data):
    for n_rows in range(1490, 1510):
        X, y = data.X[:n_rows], data.y[:n_rows]
        assert_allclose(fit_and_predict_scores(X, y, np.ones(n_rows)), fit_and_predict_scores(X, y))
