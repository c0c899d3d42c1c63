"""LightGBM has one process-wide thread count, and crashes if it changes during a call."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from conftest import make_lightgbm
from numpy.testing import assert_array_equal

from basescore import InitScoreClassifier

# Runs in a subprocess because the failure is a segfault.
CONCURRENT_CALLS_SCRIPT = """
from concurrent.futures import ThreadPoolExecutor
import lightgbm as lgb, numpy as np, basescore

rng = np.random.default_rng(0)
X = rng.normal(size=(200, 20))
y = X[:, 0] + rng.normal(size=200) > 0

def fit(n_jobs):
    booster = lgb.LGBMClassifier(n_jobs=n_jobs, n_estimators=3, verbose=-1)
    return basescore.InitScoreClassifier(booster).fit(X, y)

served, fits = fit(1), []

def serve():
    while len(fits) < 200:
        served.predict_proba(X)

def train(index):
    params = {"objective": "binary", "verbose": -1, "num_threads": 3, "scale_pos_weight": 2}
    try:
        if index % 2:
            fit(2)
        else:
            basescore.lightgbm.train(params, lgb.Dataset(X, y).subset(range(150)), 3)
    finally:
        fits.append(index)

with ThreadPoolExecutor(3) as pool:
    serving = pool.submit(serve)
    list(pool.map(train, range(200)))
    serving.result()
"""


def test_concurrent_calls_with_different_thread_counts_do_not_crash():
    assert (
        subprocess.run([sys.executable, "-c", CONCURRENT_CALLS_SCRIPT], check=False).returncode == 0
    )


def test_prediction_is_not_blocked_by_concurrent_fit(data):
    fitted_model = InitScoreClassifier(make_lightgbm(n_jobs=1)).fit(data.X, data.y)
    predictions = []
    with ThreadPoolExecutor(1) as pool:

        def predict_in_thread(env):
            predictions.append(pool.submit(fitted_model.predict_proba, data.X).result(timeout=60))

        training_model = InitScoreClassifier(make_lightgbm(n_jobs=2, n_estimators=1))
        training_model.fit(data.X, data.y, callbacks=[predict_in_thread])
    assert_array_equal(predictions[0], fitted_model.predict_proba(data.X))
