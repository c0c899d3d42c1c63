import math

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.special import expit, softmax
from sklearn import metrics

from basescore import BasescoreWarning, log_loss


def test_matches_known_values():
    assert log_loss([1], [0.9]) == pytest.approx(0.10536, abs=1e-5)
    assert log_loss([1], [0.2]) == pytest.approx(1.60944, abs=1e-5)
    assert log_loss([0, 0, 0, 0, 1], [0.2] * 5) == pytest.approx(0.50040, abs=1e-5)
    assert log_loss([0], raw=[1000]) == 1000
    assert log_loss([1], raw=[40]) == pytest.approx(4.248e-18, rel=1e-3, abs=0)


@pytest.mark.parametrize("scale", [1e-300, 1, 1e300])
def test_matches_scikit_learn(scale):
    rng = np.random.default_rng(0)
    raw, weights = rng.normal(size=(140_000, 3)) * 3, rng.random(140_000)
    y, p = rng.integers(0, 3, len(raw)), expit(raw[:, 0])
    weight_kwargs = {"sample_weight": weights * scale}

    expected = pytest.approx(metrics.log_loss(y == 1, p, sample_weight=weights))
    assert log_loss(y == 1, p, **weight_kwargs) == expected
    assert log_loss(y == 1, np.column_stack([1 - p, p]), **weight_kwargs) == expected
    assert log_loss(y == 1, raw=raw[:, 0], **weight_kwargs) == expected

    expected = pytest.approx(metrics.log_loss(y, softmax(raw, axis=1), sample_weight=weights))
    assert log_loss(y, softmax(raw, axis=1), **weight_kwargs) == expected
    assert log_loss(y + 5, raw=raw, **weight_kwargs) == expected


@pytest.mark.parametrize(
    "make_container", [np.array, pd.DataFrame, lambda p: pl.DataFrame(p, orient="row")]
)
def test_columns_follow_sorted_labels_regardless_of_pos_label(make_container):
    y, proba = ["good", "bad"], make_container([[0.1, 0.9], [0.8, 0.2]])
    expected = pytest.approx(-(math.log(0.9) + math.log(0.8)) / 2)
    assert log_loss(y, proba) == expected
    assert log_loss(y, proba, pos_label="bad") == expected
    assert log_loss(y, [0.1, 0.8], pos_label="bad") == expected


def test_fractional_labels_give_cross_entropy():
    expected = pytest.approx(-0.3 * math.log(0.2) - 0.7 * math.log(0.8))
    assert log_loss([0.3], [0.2]) == expected
    assert log_loss([0.3], [[0.8, 0.2]]) == expected
    assert log_loss([0.3], raw=[math.log(0.25)]) == expected


@pytest.mark.parametrize(
    ("y", "proba", "kwargs", "likelihood"),
    [
        ([0, 0], [0.2, 0.2], {}, 0.8),
        ([-1], [[0.8, 0.2]], {}, 0.8),
        ([True], [[0.8, 0.2]], {}, 0.2),
        ([0], [[0.7, 0.2, 0.1]], {}, 0.7),
        (["good"], [0.2], {"pos_label": "bad"}, 0.8),
        (["good"], [[0.2, 0.8]], {"pos_label": "bad"}, 0.8),
        ([2], [[0.7, 0.2, 0.1]], {"labels": [1, 2, 3]}, 0.2),
    ],
)
def test_single_class_gives_negative_log_likelihood(y, proba, kwargs, likelihood):
    assert log_loss(y, proba, **kwargs) == pytest.approx(-math.log(likelihood))


def test_warns_only_if_loss_is_clipped():
    assert log_loss([0, 1], [0, 1]) == pytest.approx(0, abs=1e-14)
    with pytest.warns(BasescoreWarning, match="clipped"):
        assert log_loss([0, 1], np.array([1, 0], np.float32)) == pytest.approx(34.53878, abs=1e-5)


@pytest.mark.parametrize(
    ("y", "kwargs", "message"),
    [
        ([0, 1], {}, "either"),
        ([0, 1], {"proba": [0.1, 0.2], "raw": [0, 0]}, "not both"),
        ([0, 1], {"proba": [-2, 0.5]}, "raw="),
        ([0, 1], {"proba": [np.nan, 0.5]}, "missing"),
        ([0, 1], {"raw": [np.nan, 0.5]}, "missing"),
        ([0, 1], {"proba": [0.5]}, "differ in length"),
        ([0, 1], {"proba": [[0.5, 0.1], [0.5, 0.5]]}, "sum to 1"),
        (["a", "b"], {"proba": [0.1, 0.2]}, "pos_label"),
        (["bad"], {"proba": [[0.5, 0.5]]}, "labels=model.classes_"),
        ([1, 2], {"proba": [[0.5, 0.3, 0.2]] * 2}, "labels=model.classes_"),
        ([0, 1, 2], {"proba": [[0.5, 0.5]] * 3}, "2 columns"),
        ([0, 1], {"proba": [[0.5, 0.5]] * 2, "pos_label": 3}, "pos_label=3"),
    ],
)
def test_invalid_input_raises_with_specific_message(y, kwargs, message):
    with pytest.raises(ValueError, match=message):
        log_loss(y, **kwargs)
