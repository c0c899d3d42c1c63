"""Feature contributions and importances of a booster together with its init score."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from basescore._boosters.model import Model, UnexplainableError
from basescore._init_scores.base import InitScore
from basescore._input.features import Features, to_dense
from basescore._messages import warn
from basescore._typing import Array, Numeric


def add_init_contributions(
    init_score: InitScore, X: Features, shap_by_score: list[Numeric], scale: float
) -> Numeric:
    """Return a binary model's contributions, given the booster's SHAP values for each raw score."""
    if len(shap_by_score) == 1:
        shap_values = shap_by_score[0] * scale
    else:
        # A softmax over two classes has two scores, whose difference is the log-odds.
        shap_values = shap_by_score[1] - shap_by_score[0]
    by_feature = init_score.insert_offset_column(shap_values[:, :-1])
    baseline = np.ravel(shap_values[:, -1:].sum(axis=1)) + init_score.predict_log_odds(X)
    try:
        init_contributions = init_score.compute_contributions(X)
    except UnexplainableError as error:
        init_contributions = None
        warn(
            "These contributions leave out the init model, whose scores are all in the last "
            f"column, so they may miss the main reasons. {error} Use a scorecard, a booster or a "
            "linear model as init to have it included."
        )
    if init_contributions is not None:
        by_feature = by_feature + init_contributions
        baseline = baseline - np.ravel(init_contributions.sum(axis=1))
    return X.stack_contributions(by_feature, baseline)


def stack_blocks(blocks: Sequence[Numeric], like: Features) -> Numeric:
    """Return the rows of `blocks` as one matrix, which is sparse if `like` is."""
    if len(blocks) == 1 and sparse.issparse(blocks[0]) == like.is_sparse:
        return blocks[0]
    if not like.is_sparse:
        return np.vstack([to_dense(block) for block in blocks])
    csr_type = type(like.native.tocsr())
    return sparse.vstack([csr_type(block) for block in blocks], format="csr")


def combine_importances(init_score: InitScore, importances: Array, model: Model) -> Array:
    """Return the `importances` of `model`, mixed with those of `init_score` by their total gain."""
    importances = np.asarray(init_score.insert_offset_column(importances))
    init_gains = init_score.compute_gains()
    if init_gains is None or not init_gains.any():
        return importances
    init_fractions = init_gains / (init_gains.sum() + model.gains.sum())
    # The sum stays the booster's own, in whichever unit it reports.
    total = importances.sum() or 1
    return np.asarray(init_fractions * total + importances * (1 - init_fractions.sum()))
