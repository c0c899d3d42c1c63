"""Training from every init score on one fold, and scoring its test rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from time import perf_counter
from typing import NamedTuple, Self

import numpy as np

from basescore._boosters.callables import TrainingLossMetric
from basescore._boosters.run import Plan
from basescore._classifier import InitScoreClassifier
from basescore._compare.metrics import FoldScorer, Metrics, call_user_loss
from basescore._data.dataset import LocalDataset
from basescore._fit.calibrate import calibrate_model
from basescore._fit.config import FitConfig, FitResult
from basescore._fit.pipeline import prepare_training
from basescore._fit.train import train_booster
from basescore._init_scores.constant import DefaultInit
from basescore._input.rows import LabeledData, Rows
from basescore._math.loss import RawMetric
from basescore._typing import Array, Floats, Intercept, Kwargs

# XGBoost holds its default intercept in float32.
_INTERCEPT_TOLERANCE = 1e-6


class Fold(NamedTuple):
    """Training and test rows, and the timestamps of the training rows."""

    train: Rows
    test: Rows
    timestamps: Floats | None


class FoldResult(NamedTuple):
    """One init score on one fold. The arrays run from round 0, before any tree, to the last."""

    losses: Floats
    seconds: Floats
    final: Metrics
    constant_loss: float
    intercept: Intercept
    added_params: dict[str, float]


@dataclass
class _LearningCurve:
    """For each round: the test loss, and the seconds so far."""

    start_time: float = field(default_factory=perf_counter)
    rounds: list[tuple[float, float]] = field(default_factory=list)

    def record_round(self, loss: float) -> None:
        self.rounds.append((loss, perf_counter() - self.start_time))

    def to_arrays(self, initial_loss: float, n_rounds: int) -> Floats:
        """Return the losses and the seconds, of shape (2, n_rounds + 1)."""
        rounds = [(initial_loss, 0.0), *self.rounds]
        # A fit that stopped keeps its last values.
        rounds += rounds[-1:] * (n_rounds + 1 - len(rounds))
        return np.transpose(rounds)


class _ConfiguredClassifier(InitScoreClassifier):
    """Runs the public `fit` with a given `FitConfig`, and keeps the `FitResult`."""

    def __init__(self, config: FitConfig) -> None:
        super().__init__(estimator=None)
        self.config = config

    def fit_fold(self, fold: Fold, **options: object) -> Self:
        """Fit on the training rows of `fold`. `options` are further arguments of `fit`."""
        train = fold.train
        arguments: Kwargs = {"groups": train.groups, **options}
        if fold.timestamps is not None:
            arguments["timestamps"] = fold.timestamps
        return self.fit(train.X.native, train.classes[train.y], train.weights, **arguments)

    def predict_raw(self, test: Rows) -> Floats:
        """Return `decision_function` in the booster's units, with one column per intercept."""
        raw = self.decision_function(test.X.native) / self.result_.scale
        is_two_class_softmax = raw.ndim == np.ndim(self.result_.intercept) == 1
        return np.column_stack([-raw, raw]) / 2 if is_two_class_softmax else raw

    def _build_config(self, fit_params: Mapping[str, object]) -> FitConfig:
        return self.config

    def _store_result(self, result: FitResult) -> Self:
        self.result_ = result
        return super()._store_result(result)


class _Run(NamedTuple):
    """A fit on all training rows of a fold."""

    result: FoldResult
    scorer: FoldScorer
    is_reusable: bool  # Whether `result.intercept` and `result.added_params` determine the model.


def run_fold(
    configs: Mapping[str, FitConfig], fold: Fold, loss: RawMetric | None
) -> dict[str, FoldResult]:
    """Return the result of each of `configs` on `fold`. With no `loss`, curves are log loss."""
    metric = None if loss is None else TrainingLossMetric(partial(call_user_loss, loss))
    fold = fold._replace(train=fold.train.with_hash_cache())
    # A booster's default intercept is known only after training, so those configs run first.
    names = sorted(configs, key=lambda name: configs[name].init_score.fits_intercept)
    runs: list[_Run] = []
    results = {}
    for name in names:
        config = configs[name]
        run = _record_run(config, fold, metric, runs)
        runs.append(run)
        if needs_validation_rows(config):
            results[name] = _refit_with_validation(config, fold, run)
        else:
            results[name] = run.result
    return results


def needs_validation_rows(config: FitConfig) -> bool:
    """Return True if `config` holds out training rows, for early stopping or calibration."""
    return bool(config.validation_fraction or config.n_iter_no_change or config.target_rate)


def disable_validation(config: FitConfig) -> FitConfig:
    """Return `config` without the steps that would use the test rows as a validation set."""
    return replace(
        config,
        validation_fraction=None,
        n_iter_no_change=None,
        target_rate=None,
        samples_validation=False,
    )


def _record_run(
    config: FitConfig, fold: Fold, metric: TrainingLossMetric | None, finished: list[_Run]
) -> _Run:
    """Train `config` on all training rows, and record the test loss after each round."""
    curve = _LearningCurve()
    settings = config.settings.with_recorder(curve.record_round, metric)
    config = replace(disable_validation(config), settings=settings)
    # An init model may split its rows by time, and only `fit` takes the timestamps.
    uses_timestamps = config.init_score.is_per_sample and fold.timestamps is not None
    is_regularized = config.regularize and not isinstance(config.init_score, DefaultInit)
    if is_regularized or uses_timestamps:
        return _run_classifier(config, fold, metric, curve)
    return _run_stages(config, fold, metric, curve, finished)


def _run_classifier(
    config: FitConfig, fold: Fold, metric: TrainingLossMetric | None, curve: _LearningCurve
) -> _Run:
    """Train through `InitScoreClassifier.fit`, with the test rows as its validation set."""
    test = fold.test
    model = _ConfiguredClassifier(config).fit_fold(
        fold, X_val=test.X.native, y_val=test.classes[test.y], sample_weight_val=test.weights
    )
    fit = model.result_
    assert fit.plan.loss is not None
    scorer = FoldScorer(test, fit.plan.loss, metric)
    offset = model.predict_offset(test.X.native) / fit.scale
    initial_raw = replace(test, offset=offset).compute_init_scores(fit.intercept)
    result = _build_result(config, fit, curve, scorer, initial_raw, model.predict_raw(test))
    return _Run(result, scorer, is_reusable=False)


def _run_stages(
    config: FitConfig,
    fold: Fold,
    metric: TrainingLossMetric | None,
    curve: _LearningCurve,
    finished: list[_Run],
) -> _Run:
    """Train an unregularized model, or return a `finished` run that trained the same one.

    Unlike `InitScoreClassifier.fit`, this reports a model that diverges, and does not raise.
    """
    test = fold.test
    validation = LabeledData(test.X.native, test.classes[test.y], test.weights)
    data, plan = prepare_training(config, LocalDataset(fold.train), validation)
    has_offset = data.booster_train.summarize().offset is not None
    # Dart shrinks the booster's default intercept, and never one that it is given.
    is_reusable = not (has_offset or config.settings.tree_settings.alters_earlier_rounds)
    for other in finished:
        if is_reusable and other.is_reusable and _has_same_plan(other.result, plan):
            return other

    fit = calibrate_model(config, train_booster(config, data, plan), data)
    encoded = data.validation_sets[0].summarize()
    scorer = FoldScorer(test, data.loss, metric)
    initial_raw = encoded.compute_init_scores(fit.intercept)
    final_raw = fit.model.predict_with_offset(encoded)
    result = _build_result(config, fit, curve, scorer, initial_raw, final_raw)
    return _Run(result, scorer, is_reusable)


def _build_result(
    config: FitConfig,
    fit: FitResult,
    curve: _LearningCurve,
    scorer: FoldScorer,
    initial_raw: Array,
    final_raw: Array,
) -> FoldResult:
    n_rounds = config.settings.tree_settings.n_rounds
    losses, seconds = curve.to_arrays(scorer.compute_loss(initial_raw), n_rounds)
    final = scorer.compute_metrics(final_raw)
    constant_loss = scorer.compute_constant_loss()
    return FoldResult(losses, seconds, final, constant_loss, fit.intercept, dict(fit.plan.params))


def _refit_with_validation(config: FitConfig, fold: Fold, run: _Run) -> FoldResult:
    """Return the curve of `run`, with the metrics of a fit that holds out validation rows."""
    model = _ConfiguredClassifier(config).fit_fold(fold)
    raw = model.predict_raw(fold.test)
    final = run.scorer.compute_metrics(raw, is_calibrated=config.target_rate is not None)
    return run.result._replace(final=final, added_params=model.added_params_)


def _has_same_plan(other: FoldResult, plan: Plan) -> bool:
    """Return True if `other` trained from the intercept of `plan`, with its parameters."""
    if plan.intercept is None:
        return False
    gap = np.abs(np.subtract(plan.intercept, other.intercept)).max()
    return bool(gap < _INTERCEPT_TOLERANCE and plan.params == other.added_params)
