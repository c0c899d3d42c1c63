"""A scorecard: a binned, additive logistic model that depends on no booster."""

# Old pickles import the class from this module.
from basescore._scorecard.estimator import ScorecardInitEstimator as ScorecardInitEstimator
