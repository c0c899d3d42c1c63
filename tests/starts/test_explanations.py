"""Contributions and feature importances include the init model."""

import tracemalloc

import numpy as np
import pytest
from conftest import ZERO_STEP_PARAMS
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.decomposition import PCA
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from basescore import BasescoreWarning, InitScoreClassifier, Offset, ScorecardInitEstimator


@pytest.mark.parametrize("model_type", ["wrapper", "classifier", "booster"])
def test_contributions_include_pretrained_booster(make_estimator, data, model_type):
    pretrained = InitScoreClassifier(make_estimator(**make_estimator.rescaled)).fit(
        data.X_val, data.y_val
    )
    init = {
        "wrapper": pretrained,
        "classifier": pretrained.estimator_,
        "booster": pretrained.to_native(),
    }[model_type]
    model = InitScoreClassifier(make_estimator(**ZERO_STEP_PARAMS), FrozenEstimator(init)).fit(
        data.X, data.y
    )
    contributions = model.contributions(data.X)
    assert_allclose(contributions[:, :-1], pretrained.contributions(data.X)[:, :-1], atol=1e-5)
    assert_allclose(contributions.sum(axis=1), model.decision_function(data.X), atol=1e-5)
    assert model.feature_importances_.argmax() == 0


@pytest.mark.parametrize("frozen", [False, True])
def test_linear_pipeline_contributions_are_attributed_to_input_columns(
    make_estimator, data, frozen
):
    X = data.X * [1, 50, 1, 1] + 100
    linear_pipeline = make_pipeline(SimpleImputer(), StandardScaler(), LogisticRegression()).fit(
        X, data.y
    )
    model = InitScoreClassifier(
        make_estimator(**ZERO_STEP_PARAMS),
        FrozenEstimator(linear_pipeline) if frozen else linear_pipeline,
    )
    contributions = model.fit(X, data.y).contributions(X)
    expected = model.init_slope_ * linear_pipeline[-1].coef_ * (X - X.mean(axis=0)) / X.std(axis=0)
    assert_allclose(contributions[:, :-1], expected, atol=1e-5)
    assert_allclose(contributions.sum(axis=1), model.decision_function(X), atol=1e-5)


@pytest.mark.parametrize(
    "init",
    [
        GaussianNB(),
        make_pipeline(PCA(), LogisticRegression()),
        SGDClassifier(loss="modified_huber", random_state=0),
    ],
)
def test_non_additive_init_model_warns_in_contributions(make_estimator, data, init):
    model = InitScoreClassifier(make_estimator(**ZERO_STEP_PARAMS), init).fit(data.X, data.y)
    with pytest.warns(BasescoreWarning, match="leave out the init model"):
        contributions = model.contributions(data.X)
    assert_allclose(contributions[:, -1], model.decision_function(data.X), atol=1e-5)


def test_feature_importances_include_scorecard(make_estimator, data):
    booster = make_estimator(n_estimators=1, max_depth=1)
    model = InitScoreClassifier(booster, ScorecardInitEstimator()).fit(data.X, data.y)
    first_importance, second_importance, *noise_importances = model.feature_importances_
    assert first_importance > second_importance > 3 * max(noise_importances)
    assert model.feature_importances_.sum() == pytest.approx(1)


@pytest.mark.parametrize("container", [sparse.csr_matrix, sparse.csc_array])
@pytest.mark.parametrize("init", ["log_odds", Offset(0), ScorecardInitEstimator()])
def test_sparse_contributions_equal_dense_contributions(make_estimator, data, init, container):
    model = InitScoreClassifier(make_estimator(), init).fit(container(data.X), data.y)
    contributions = model.contributions(container(data.X))
    assert sparse.isspmatrix(contributions) == sparse.isspmatrix(container(data.X))
    assert_allclose(contributions.toarray(), model.contributions(data.X), atol=1e-5)


def test_sparse_multiclass_contributions_equal_dense_contributions(make_estimator, data):
    model = InitScoreClassifier(make_estimator()).fit(data.X, data.three)
    by_class = [
        class_contributions.toarray()
        for class_contributions in model.contributions(sparse.csr_matrix(data.X))
    ]
    assert_allclose(np.stack(by_class, axis=1), model.contributions(data.X), atol=1e-5)


@pytest.mark.parametrize("use_linear_init", [False, True])
def test_wide_sparse_contributions_are_not_densified(make_estimator, use_linear_init):
    rng = np.random.default_rng(0)
    X = sparse.random_array((2_000, 20_000), density=0.001, format="csr", random_state=rng)
    X = sparse.csr_matrix(sparse.hstack([X, sparse.csr_array(rng.random((2_000, 1)))]))
    y = X[:, [-1]].toarray().ravel() > rng.random(2_000)
    model = InitScoreClassifier(
        make_estimator(n_estimators=2), LogisticRegression() if use_linear_init else "log_odds"
    )
    model.fit(X, y)
    tracemalloc.start()
    contributions = model.contributions(X)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 30e6
    assert_allclose(np.ravel(contributions.sum(axis=1)), model.decision_function(X), atol=1e-5)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_offset_contribution_is_attributed_to_offset_column(make_estimator, data, container):
    X = np.column_stack([data.X[:, 1:], 600 - 30 * data.known])
    model = InitScoreClassifier(make_estimator(), Offset(3, scale="score")).fit(
        container(X), data.y
    )
    contributions = sparse.csr_array(model.contributions(container(X))).toarray()
    assert_allclose(contributions[:, 3], model.init_slope_ * (X[:, 3] - X[:, 3].mean()), atol=1e-9)
    assert_allclose(contributions.sum(axis=1), model.decision_function(container(X)), atol=1e-4)
    assert np.ptp(contributions[:, -1]) < 1e-5
