import math
import tracemalloc
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy.optimize import brentq, minimize_scalar
from scipy.special import expit, logit

from basescore import BasescoreWarning, LogOddsInitEstimator, log_loss, log_odds, positive_rate

Y = [0, 0, 1, 0, 1, 0]
WEIGHTS = [1, 2, 3, 4, 5, 6]
STRING_LABELS = ["good", "good", "bad", "good", "bad", "good"]
EXPECTED_LOG_ODDS = math.log(8 / 13)
SHUFFLED_INDEX = [5, 3, 1, 0, 2, 4]


def test_matches_known_values():
    y = [0, 0, 0, 0, 1]
    assert positive_rate(y) == 0.2
    assert log_odds(y) == pytest.approx(-1.38629, abs=1e-5)
    assert log_odds(y, [1, 1, 1, 1, 4]) == 0
    assert log_odds(y, offset=np.ones(5)) == pytest.approx(-2.38629, abs=1e-5)


def test_single_class_is_clipped_symmetrically_and_warns_at_call_site():
    with pytest.warns(BasescoreWarning, match="one class") as record:
        low, high = log_odds([0, 0]), log_odds([1, 1])
    assert low == -high == pytest.approx(-34.53878, abs=1e-5)
    assert record[0].filename == __file__
    with pytest.warns(BasescoreWarning, match="clipped"):
        assert positive_rate([0] * 99 + [1], eps=0.1) == 0.1


def test_one_positive_in_ten_million_is_exact():
    y = np.zeros(10_000_000, dtype=np.float16)
    y[-1] = 1
    assert log_odds(y) == pytest.approx(-math.log(9_999_999), abs=1e-12)


def test_tiny_class_weight_avoids_catastrophic_cancellation():
    assert log_odds([1, 0], [1, 1e-14]) == pytest.approx(14 * math.log(10), abs=1e-12)
    assert log_odds([1, 1, 0], [1e-14, 1e-14, 2]) == pytest.approx(-14 * math.log(10), abs=1e-12)


def make_numeric_containers(values):
    array = np.array(values)
    return [
        *(values, tuple(values), array[:, None], np.repeat(array, 2)[::2], array[::-1][::-1]),
        *(array.astype(dtype) for dtype in ("i1", "u8", ">i4", "f2", "f4", "g", object)),
        *(
            pd.Series(values, SHUFFLED_INDEX, dtype)
            for dtype in (int, "Int8", "Float64", "category")
        ),
        *(pd.Series(values, dtype="int64[pyarrow]"), pd.Series(values, dtype="Sparse[int]")),
        *(pd.DataFrame({"a": values}), pd.Index(values), pd.array(values), pd.Categorical(values)),
        *(pl.Series(values), pl.DataFrame({"a": values}), pl.Series(values).cast(pl.Decimal(9, 0))),
        *(pa.array(values), pa.chunked_array([values[:2], values[2:]]), pa.table({"a": values})),
        [Decimal(value) for value in values],
    ]


@pytest.mark.parametrize("index", range(len(make_numeric_containers(Y))))
def test_numeric_containers_give_same_result(index):
    y, weights = make_numeric_containers(Y)[index], make_numeric_containers(WEIGHTS)[index]
    assert log_odds(y, weights) == pytest.approx(EXPECTED_LOG_ODDS)
    assert LogOddsInitEstimator().fit(None, y, weights).init_score_ == pytest.approx(
        EXPECTED_LOG_ODDS
    )
    proba = np.linspace(0.1, 0.6, 6)
    expected_loss = np.average(-np.log(np.where(Y, proba, 1 - proba)), weights=WEIGHTS)
    assert log_loss(y, proba, sample_weight=weights) == pytest.approx(expected_loss)


@pytest.mark.parametrize(
    "y",
    [
        np.array(Y, bool),
        pd.Series(Y).astype("boolean"),
        pl.Series(Y).cast(pl.Boolean),
        pa.array(np.array(Y, bool)),
        2 * np.array(Y) - 1,
    ],
)
def test_conventional_labels_need_no_pos_label(y):
    assert log_odds(y, WEIGHTS) == pytest.approx(EXPECTED_LOG_ODDS)


@pytest.mark.parametrize(
    "y",
    [
        STRING_LABELS,
        *(np.array(STRING_LABELS, dtype) for dtype in (str, object, "T")),
        *(
            pd.Series(STRING_LABELS, SHUFFLED_INDEX, dtype)
            for dtype in (object, "str", "string", "category")
        ),
        pd.Series(pd.Categorical(STRING_LABELS, ["unused", "good", "bad"])),
        *(
            pl.Series(STRING_LABELS, dtype=d)
            for d in (pl.String, pl.Categorical, pl.Enum(["good", "bad"]))
        ),
        pa.array(STRING_LABELS),
        pa.chunked_array([STRING_LABELS[:1], STRING_LABELS[1:]]),
        pa.chunked_array([pa.array(STRING_LABELS).dictionary_encode()]),
    ],
)
def test_string_containers_give_same_result(y):
    assert log_odds(y, WEIGHTS, pos_label="bad") == pytest.approx(EXPECTED_LOG_ODDS)
    model = LogOddsInitEstimator().fit(None, y, WEIGHTS)
    assert model.classes_.tolist() == ["bad", "good"]
    assert model.init_score_ == pytest.approx(-EXPECTED_LOG_ODDS)


def test_floats_between_zero_and_one_are_rates():
    assert positive_rate([0.1, 0.5, 1.0], [2, 1, 1]) == pytest.approx(1.7 / 4)
    assert positive_rate([0.25, 0.25]) == 0.25
    assert positive_rate([0.2, 0.7, 0.7], pos_label=0.7) == pytest.approx(2 / 3)


def test_last_block_is_read_and_validated():
    y = np.zeros(200_000)
    y[-2:] = 1, 0.5
    assert positive_rate(y) == pytest.approx(1.5 / len(y))
    y[-1] = -1
    with pytest.raises(ValueError, match=r"-1\.0, 0\.0, 1\.0"):
        log_odds(y)
    y[:3] = 0.1, 0.2, 0.3
    with pytest.raises(ValueError, match=r"\[0, 1\].*-1"):
        log_odds(y)


@pytest.mark.parametrize(
    "y",
    [
        *([0, 1, np.nan], [0, 1, None], [0, 1, pd.NA], ["a", "b", np.nan], [np.nan]),
        *(pd.Series([0, 1, None], dtype=dtype) for dtype in ("Int8", "boolean", "category")),
        *(pd.Series(["a", None], dtype=dtype) for dtype in (object, "string", "category")),
        *(pl.Series([0, 1, None]), pl.Series(["a", None]), pl.Series([True, None])),
        *(pa.array([0, None]), pa.chunked_array([["a", None]]), np.ma.array([0, 1], mask=[0, 1])),
    ],
)
def test_missing_labels_raise(y):
    with pytest.raises(ValueError, match="missing"):
        log_odds(y)


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"y": []}, "no rows"),
        ({"y": np.eye(2)}, "one value per row"),
        ({"y": "bad"}, "is a str"),
        ({"y": [0, 1, 2]}, "labels 0, 1, 2"),
        ({"y": [0, 1, -1]}, "labels -1, 0, 1"),
        ({"y": [1, 2]}, "pos_label=1"),
        ({"y": [1, "a"]}, "different types"),
        ({"y": ["good", "bad"]}, "'bad', 'good'.*pos_label='bad'"),
        ({"y": ["good", "bad"], "pos_label": "Bad"}, "'Bad' is not in y.*'bad', 'good'"),
        ({"y": [1, 1], "pos_label": "1"}, "is not in y"),
        ({"sample_weight": [1, np.nan]}, "NaN"),
        ({"sample_weight": [1, None]}, "missing"),
        ({"sample_weight": [1, pd.NA]}, "missing"),
        ({"sample_weight": [1, np.inf]}, "infinite"),
        ({"sample_weight": [2, -1]}, "negative"),
        ({"sample_weight": [0, 0]}, "sums to zero"),
        ({"sample_weight": [1]}, "differ in length"),
        ({"offset": [0, np.inf]}, "offset has"),
        ({"offset": [0]}, "differ in length"),
        *(({"eps": eps}, "eps must") for eps in (0, 0.5, -1, np.nan, "auto")),
    ],
)
def test_invalid_input_raises_with_specific_message(kwargs, message):
    with pytest.raises(ValueError, match=message):
        log_odds(**{"y": [0, 1], **kwargs})


def fit_init_score(y, weights=None):
    return LogOddsInitEstimator().fit(None, y, weights).init_score_


@pytest.mark.parametrize("compute_score", [log_odds, fit_init_score])
@pytest.mark.parametrize("seed", range(8))
def test_score_is_invariant_to_duplication_order_and_weight_scale(compute_score, seed):
    rng = np.random.default_rng(seed)
    n_rows = int(rng.choice([10, 1000, 8192, 140_000]))
    y = np.append(rng.random(n_rows) < rng.random(), [True, False])
    frequency_weights = np.append(rng.integers(0, 4, n_rows), [1, 1])
    expected = pytest.approx(logit(np.average(y, weights=frequency_weights)), abs=1e-11)
    order = rng.permutation(len(y))

    assert compute_score(y, frequency_weights) == expected
    assert compute_score(y.repeat(frequency_weights)) == expected
    assert compute_score(y[order], frequency_weights[order]) == expected
    assert -compute_score(~y, frequency_weights) == expected
    for scale in (1e-300, 1e-5, 1e300):
        assert compute_score(y, frequency_weights * scale) == expected


@pytest.mark.parametrize("offset_scale", [0.1, 1, 10, 1000])
def test_intercept_with_offset_matches_scipy_root(offset_scale):
    rng = np.random.default_rng(0)
    y, weights, offset = rng.random(500) < 0.1, rng.random(500), rng.normal(size=500) * offset_scale
    root = brentq(lambda c: weights @ (expit(offset + c) - y), -1e5, 1e5, xtol=1e-13)
    assert log_odds(y, weights, offset=offset) == pytest.approx(root, abs=1e-8)
    assert log_odds(y, weights * 1e300, offset=offset + 1e6) == pytest.approx(root - 1e6, abs=1e-6)


def test_intercept_is_stable_for_extreme_offsets():
    assert log_odds([1, 0, 0, 0, 1], offset=[1e300, -1e300, 0, 0, 0]) == pytest.approx(-math.log(2))
    assert log_odds([0, 1, 0], offset=[1e300] * 3) == pytest.approx(-1e300)
    assert abs(log_odds([0, 1], offset=[-1000, 1000])) < 1000
    with pytest.warns(BasescoreWarning, match="one class"):
        assert log_odds([0, 0], offset=[2, 2]) == pytest.approx(-36.53878, abs=1e-5)


def test_log_odds_minimizes_log_loss(data):
    optimum = minimize_scalar(lambda c: np.average(np.logaddexp(0, c) - data.y * c, weights=data.w))
    assert log_odds(data.y, data.w) == pytest.approx(optimum.x, abs=1e-6)


@pytest.mark.parametrize("make_container", [np.asarray, pd.Series, pl.Series, pd.array])
def test_peak_memory_is_bounded_for_large_input(make_container):
    y, values = (
        make_container(np.arange(4_000_000) % 2),
        make_container(np.full(4_000_000, 0.5, dtype=np.float32)),
    )
    tracemalloc.start()
    log_odds(y, values), fit_init_score(y, values)
    log_loss(y, values, sample_weight=values), log_loss(y, raw=values)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 8e6


def test_weight_sum_overflow_raises():
    with pytest.raises(ValueError, match="sum overflows"):
        log_odds([0, 1, 1], [1e308] * 3)
