"""Custom objectives with the classifiers' (y, raw) signature, and the losses they minimize."""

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
    p_true, p_false = expit(sign * raw), expit(-sign * raw)
    gradient_factor = GAMMA * p_true * log_expit(sign * raw) - p_false
    factor_derivative = p_true * p_false * (GAMMA * log_expit(sign * raw) + GAMMA + 1)
    # The exact Hessian is negative for badly misclassified rows, and boosters need it positive.
    hessian = p_false**GAMMA * (factor_derivative - GAMMA * p_true * gradient_factor)
    return sign * p_false**GAMMA * gradient_factor, np.maximum(hessian, 1e-6)


def focal_loss(y, raw, sample_weight=None):
    margin = (2 * y - 1) * raw
    return np.average(-(expit(-margin) ** GAMMA) * log_expit(margin), weights=sample_weight)


def softmax_objective(hessian_factor):
    def objective(y, raw):
        p = softmax(raw, axis=1)
        return p - np.eye(raw.shape[1])[y.astype(int)], hessian_factor * p * (1 - p)

    return objective
