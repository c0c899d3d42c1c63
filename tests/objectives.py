"""Custom objectives in the classifiers' (y, raw) form, each beside the loss that it trains."""

import numpy as np
from scipy.special import expit, log_expit, softmax

GAMMA = 2.0


def log_objective(y, raw):
    p = expit(raw)
    return p - y, p * (1 - p)


def log_loss(y, raw, sample_weight=None):
    return np.average(np.logaddexp(0, raw) - y * raw, weights=sample_weight)


def focal_objective(y, raw):
    sign = 2 * y - 1
    right, wrong = expit(sign * raw), expit(-sign * raw)
    pull = GAMMA * right * log_expit(sign * raw) - wrong
    turn = right * wrong * (GAMMA * log_expit(sign * raw) + GAMMA + 1)
    # The true Hessian turns negative on badly scored rows, which no booster can use.
    hessian = wrong**GAMMA * (turn - GAMMA * right * pull)
    return sign * wrong**GAMMA * pull, np.maximum(hessian, 1e-6)


def focal_loss(y, raw, sample_weight=None):
    margin = (2 * y - 1) * raw
    return np.average(-(expit(-margin) ** GAMMA) * log_expit(margin), weights=sample_weight)


def softmax_objective(hessian_factor):
    def objective(y, raw):
        p = softmax(raw, axis=1)
        return p - np.eye(raw.shape[1])[y.astype(int)], hessian_factor * p * (1 - p)

    return objective
