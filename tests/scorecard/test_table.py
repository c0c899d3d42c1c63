"""The scorecard table contains all that is needed to score a row."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import real_data
from conftest import predict_native
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.special import expit

from basescore import InitScoreClassifier, ScorecardInitEstimator


def get_bin_mask(table_row, X):
    if table_row.bin == "all":
        return np.ones(len(X), dtype=bool)
    column = X[table_row.feature]
    if table_row.bin == "missing":
        return column.isna().to_numpy()
    if np.isnan(table_row.lower):
        return (column == table_row.bin).to_numpy()
    return ((column > table_row.lower) & (column <= table_row.upper)).to_numpy()


def sum_table_points(table, X):
    return sum(
        table_row.points * get_bin_mask(table_row, X)
        for table_row in pd.DataFrame(table).itertuples()
    )


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("name", ["credit_data", "Fertility"])
def test_bounds_counts_and_rates_describe_all_training_rows(name, weighted):
    X, y = real_data.load(name)
    weights = np.random.default_rng(0).random(len(y)) if weighted else np.ones(len(y))
    model = ScorecardInitEstimator().fit(X, y, weights if weighted else None)
    for table_row in pd.DataFrame(model.table()).itertuples():
        bin_mask = get_bin_mask(table_row, X)
        assert table_row.rows == bin_mask.sum()
        assert table_row.share == pytest.approx(weights[bin_mask].sum() / weights.sum())
        assert table_row.event_rate == pytest.approx(
            np.average(y[bin_mask], weights=weights[bin_mask])
        )
    assert_allclose(sum_table_points(model.table(), X), model.decision_function(X), atol=1e-12)


def test_sparse_input_gives_same_table_as_dense_input(data):
    X = np.where(data.X > 0.5, data.X, 0)
    dense_table, sparse_table = (
        ScorecardInitEstimator().fit(X, data.y).table() for X in (X, sparse.csr_array(X))
    )
    pd.testing.assert_frame_equal(pd.DataFrame(dense_table), pd.DataFrame(sparse_table))
    assert dense_table["rows"][0] >= (X[:, 0] == 0).sum()
    assert sum(dense_table["rows"]) == 5 * len(X)


def test_scaled_points_double_good_to_bad_odds_every_pdo(loans):
    model = ScorecardInitEstimator().fit(*loans)
    points = sum_table_points(model.table(pdo=20, base_points=600, base_odds=50), loans[0])
    negative_proba, positive_proba = model.predict_proba(loans[0]).T
    assert_allclose(50 * 2 ** ((points - 600) / 20), negative_proba / positive_proba)
    assert_allclose(model.total_points(loans[0], pdo=20, base_points=600, base_odds=50), points)
    for arguments in ({"pdo": 20}, {"pdo": -20, "base_points": 600, "base_odds": 50}):
        with pytest.raises(ValueError, match="need all of pdo"):
            model.table(**arguments)


@pytest.mark.parametrize(
    ("low", "high", "edge"),
    [
        (np.float32(0.1021), np.float32(0.1022), "0.10215"),
        *((0, 1, "0.5"), (-3, 8, "0"), (870, 1290, "1000"), (1e-9, 4e-9, "3e-09")),
        (1_700_000_001, 1_700_000_002, "1700000001.5"),
    ],
)
def test_bin_edges_are_shortest_decimals_between_values(low, high, edge):
    X, y = np.array([[low], [high]] * 100), [0, 1] * 80 + [1, 0] * 20
    model = ScorecardInitEstimator().fit(X, y)
    assert model.table()["bin"][0] == f"(-inf, {edge}]"
    assert model.table()["upper"][0] == float(edge)


@pytest.mark.parametrize("low", [5e-324, 1.0, 1e308, -1e308])
def test_adjacent_floats_get_separate_bins(low):
    X = np.array([[low], [np.nextafter(low, np.inf)]] * 100)
    assert ScorecardInitEstimator().fit(X, [0, 1] * 100).table()["rows"] == [100, 100, 200]


def make_credit_bureau_data(n_rows=40_000):
    rng = np.random.default_rng(0)
    months = rng.choice([-9, -8, -7, 0], n_rows, p=[0.05, 0.02, 0.1, 0.83])
    months = np.where(months == 0, rng.integers(0, 80, n_rows), months)
    amount = np.where(rng.random(n_rows) < 0.03, 5000, rng.uniform(0, 10_000, n_rows))
    months_effect = np.select(
        [months == -9, months == -8, months == -7], [0.3, -3.2, -0.5], -0.8 - months / 40
    )
    y = rng.random(n_rows) < expit(months_effect + 1.5 * (amount == 5000))
    return pd.DataFrame({"months": months, "amount": amount}), y


def test_frequent_value_with_distinct_event_rate_gets_separate_points():
    X, y = make_credit_bureau_data()
    proba = ScorecardInitEstimator().fit(X, y).predict_proba(X)[:, 1]
    for row_mask in (
        *(X.months == code for code in (-9, -8, -7)),
        X.amount == 5000,
        X.amount.between(5010, 5400),
    ):
        assert proba[row_mask].mean() == pytest.approx(y[row_mask].mean(), rel=0.15)


def test_special_values_get_separate_bins_exempt_from_monotone_constraint(make_estimator):
    X, y = make_credit_bureau_data()
    scorecard = ScorecardInitEstimator(missing_values=[-9, -8, -7, -1])
    model = InitScoreClassifier(make_estimator(monotone_constraints=(-1, 0)), scorecard).fit(X, y)
    table = pd.DataFrame(model.init_.table()).query("feature == 'months'").set_index("bin")
    assert table.points[table.lower < table.upper].is_monotonic_decreasing
    proba = model.init_.predict_proba(X)[:, 1]
    for code in (-9, -8, -7):
        assert table.rows[f"= {code}"] == (X.months == code).sum()
        assert proba[X.months == code].mean() == pytest.approx(y[X.months == code].mean(), rel=0.15)
    X_special = pd.DataFrame({"months": [-1, np.nan, -9, -8.5, -8, -7, 0], "amount": 1.0})
    assert len(set(model.init_.decision_function(X_special[:2]))) == 1
    assert_allclose(
        predict_native(model.to_native(), X_special),
        model.predict_proba(X_special)[:, 1],
        atol=1e-6,
    )


@pytest.mark.parametrize("max_bins", [2, 5, 20])
def test_bins_respect_max_bins_and_min_size_and_have_distinct_points(max_bins):
    X, y = real_data.load("credit_data")
    table = pd.DataFrame(ScorecardInitEstimator(max_bins=max_bins).fit(X, y).table())
    for _, feature_bins in table[table.lower < table.upper].groupby("feature"):
        assert len(feature_bins) <= max_bins
        assert feature_bins.rows.min() >= 20
        assert feature_bins.points.diff().ne(0).all()


@pytest.mark.parametrize("case", ["target_rate", "with_mean_rate", "max_class_ratio"])
def test_fitted_scorecard_init_is_calibrated_to_model_event_rate(make_estimator, case):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40_000, 3))
    y = rng.random(len(X)) < expit(-3.5 + X[:, 0] - 0.7 * X[:, 1] + 0.4 * X[:, 0] * X[:, 2])
    row_mask = y | (np.arange(len(y)) % 3 == 0) | (case == "max_class_ratio")
    options = {"target_rate": {"target_rate": y.mean()}, "max_class_ratio": {"max_class_ratio": 4}}
    model = InitScoreClassifier(
        make_estimator(), ScorecardInitEstimator(), **options.get(case, {})
    ).fit(X[row_mask], y[row_mask])
    model = model.with_mean_rate(X, y.mean()) if case == "with_mean_rate" else model
    proba = model.init_.predict_proba(X)[:, 1]
    top_decile_mask = proba > np.quantile(proba, 0.9)
    assert model.init_slope_ < 0.95
    assert proba.mean() == pytest.approx(y.mean(), rel=0.05)
    assert proba[top_decile_mask].mean() == pytest.approx(y[top_decile_mask].mean(), rel=0.07)
    assert model.init_.table()["event_rate"][-1] == pytest.approx(y.mean())


def test_plot_uses_table_scale_and_includes_largest_effect():
    rng = np.random.default_rng(0)
    shop = rng.choice(40, 20_000, p=np.r_[0.005, np.full(39, 0.995 / 39)])
    y = rng.random(len(shop)) < expit(np.r_[3, rng.normal(-2, 0.3, 39)][shop])
    scorecard = ScorecardInitEstimator().fit(pd.DataFrame({"shop": pd.Categorical(shop)}), y)
    scale = {"pdo": 20, "base_points": 600, "base_odds": 50}
    (ax,) = (figure := scorecard.plot(**scale)).axes
    assert min(bar.get_width() for bar in ax.patches) == scorecard.table(**scale)["points"][0] < -50
    plt.close(figure)


def test_uninformative_columns_of_wide_input_get_no_points():
    rng = np.random.default_rng(0)
    column_blocks = (
        sparse.random_array((5000, n_columns), density=density, random_state=rng)
        for n_columns, density in ((5, 0.03), (50_000, 1e-3))
    )
    X = sparse.hstack(list(column_blocks), format="csr")
    y = rng.random(5000) < expit(6 * X[:, :5].sum(axis=1) - 2)
    points = ScorecardInitEstimator().fit(X, y).points_
    assert [index for index, column_points in enumerate(points) if column_points.any()] == [
        0,
        1,
        2,
        3,
        4,
    ]
