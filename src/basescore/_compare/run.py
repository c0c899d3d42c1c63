"""`compare_starts`: builds the fit configurations and the folds, and runs them."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from numbers import Integral
from operator import attrgetter
from typing import Any

import numpy as np
from joblib import cpu_count, effective_n_jobs
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, clone
from sklearn.model_selection import StratifiedGroupKFold, check_cv
from sklearn.pipeline import Pipeline
from sklearn.utils.parallel import Parallel, delayed
from tqdm import tqdm

from basescore._boosters.settings import BoosterSettings
from basescore._classifier import InitScoreClassifier
from basescore._compare.fold import (
    Fold,
    disable_validation,
    needs_validation_rows,
    run_fold,
)
from basescore._compare.periods import build_rate_table, make_forward_splits
from basescore._compare.result import StartComparison
from basescore._fit.config import FitConfig
from basescore._init_scores import parse_init
from basescore._init_scores.constant import DefaultInit
from basescore._input.devices import to_host
from basescore._input.features import Features
from basescore._input.rows import Rows, read_rows
from basescore._input.sampling import resolve_seed
from basescore._input.splits import Splitter
from basescore._input.timestamps import holds_dates, read_timestamps
from basescore._math.loss import RawMetric
from basescore._typing import Array, Estimator, Floats, Matrix, Seed

_PROGRESS_DELAY_SECONDS = 2

# The indices of a fold's training and test rows, or the held-out fraction of each row.
type _Split = tuple[Array, Array] | Array


def compare_starts(
    estimator: Estimator,
    X: Matrix,
    y: ArrayLike,
    *,
    starts: Any = ("zero", "default", "log_odds"),
    cv: Any = 5,
    sample_weight: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    timestamps: ArrayLike | None = None,
    loss: RawMetric | None = None,
    params: Mapping[str, Any] | None = None,
    n_jobs: int | None = None,
    random_state: Seed = 0,
    progress: bool | None = None,
) -> StartComparison:
    """Train a booster from each init score on the same folds, and record its held-out loss.

    The fits in `starts` differ only in `init`, as under `regularize=False`. One more row, such as
    "log_odds + regularization", is the model that `InitScoreClassifier` trains. Skill, Gini and
    Brier score are those of each finished model.

    Parameters
    ----------
    estimator : LGBMClassifier or XGBClassifier, or a Pipeline that ends in one
        Curves ignore the booster's metric and early stopping. An `InitScoreClassifier` supplies its
        booster and `max_class_ratio`, and adds its `init` to `starts`. The last row has all its
        parameters. If they hold out validation rows, that row's finished model is a second fit,
        and its curve is that of a fit on all training rows.
    X, y : array-like
        The data, as for `InitScoreClassifier.fit`.
    starts : sequence or mapping, default=("zero", "default", "log_odds")
        Anything that `InitScoreClassifier` takes as `init`, or a mapping from names to those.
    cv : int, splitter or iterable of splits, default=5
        An integer means shuffled, seeded, stratified folds, which never split any `groups`, or
        else any duplicate rows. With `timestamps` it means up to that many forward folds, each
        tested on one period and trained on all earlier rows. A fold whose training rows lack a
        class is skipped, and a group may span periods.
    sample_weight, groups : array-like of shape (n_samples,), optional
        Each row's weight and group. Groups are used by the splitter and by each fit.
    timestamps : array-like of shape (n_samples,), optional
        Each row's time, as numbers or dates, in any order. They are passed to each fit, and give
        forward folds and `rates_by_period`. They are ignored if all are equal.
    loss : callable, optional
        `loss(y, raw, sample_weight)`, the mean loss of raw scores, with `y` as indices into the
        sorted labels. A custom objective requires it. The default is the log loss being trained,
        class weights included.
    params : dict, optional
        Arguments for the booster's `fit`, such as `categorical_feature`.
    n_jobs : int, optional
        How many folds run at once. Timings vary less with one.
    random_state : int, default=0
        Seeds the folds, and each fit unless an `InitScoreClassifier` has its own `random_state`.
    progress : bool, optional
        Whether to show a progress bar. By default it shows only in a terminal or a notebook.

    Returns
    -------
    StartComparison
        It prints as a table, and has `skill`, `curves`, `speedup` and `plot`.
    """
    transformer, classifier = _split_pipeline(estimator)
    inits = _name_inits(starts)
    is_wrapper = isinstance(classifier, InitScoreClassifier)
    wrapper = classifier if is_wrapper else InitScoreClassifier(classifier)
    if is_wrapper and repr(wrapper.init) not in map(repr, inits.values()):
        inits[_make_unique_name(_get_init_name(wrapper.init), inits)] = wrapper.init

    seed = resolve_seed(random_state)
    wrapper_config = wrapper._build_config(params or {})
    _check_comparable(wrapper_config.settings, loss)
    wrapper_config = replace(
        wrapper_config,
        settings=_divide_cores(wrapper_config.settings, n_jobs),
        seed=seed if wrapper.random_state is None else wrapper_config.seed,
    )
    configs = _build_configs(inits, wrapper_config, _get_init_name(wrapper.init))

    # Transformers, splitters, per-row init scores and worker processes need host arrays.
    groups = to_host(groups)
    rows = read_rows(Features(to_host(X)), y, sample_weight, groups)
    times = None if timestamps is None else read_timestamps(timestamps, len(rows))
    if times is not None and not np.ptp(times):
        times = None
    splits = _make_splits(rows, cv, groups, times, seed)
    folds = _iter_folds(rows, times, splits, transformer)
    tasks = (delayed(run_fold)(configs, fold, loss) for fold in folds)
    finished = Parallel(n_jobs, return_as="generator")(tasks)
    fold_results = list(_add_progress_bar(finished, len(splits), progress))
    results = {name: [fold[name] for fold in fold_results] for name in configs}

    def stack_folds(attribute: str) -> dict[str, Floats]:
        get_value = attrgetter(attribute)
        return {name: np.array(list(map(get_value, folds))) for name, folds in results.items()}

    rates_by_period = None
    if times is not None:
        indices = np.concatenate([test for _, test in splits])
        proba_by_name = {
            name: np.concatenate([fold.final.proba for fold in results[name]]) for name in configs
        }
        rates_by_period = build_rate_table(
            rows.take(indices), times[indices], proba_by_name, are_dates=holds_dates(timestamps)
        )
    return StartComparison(
        curves=stack_folds("losses"),
        seconds=stack_folds("seconds"),
        init_scores=stack_folds("intercept"),
        gini=stack_folds("final.gini"),
        brier=stack_folds("final.brier"),
        constant_loss=next(iter(stack_folds("constant_loss").values())),
        per_row=[name for name, config in configs.items() if config.init_score.is_per_sample],
        loss_name="log loss" if loss is None else "loss",
        added_params={
            name: [dict(fold.added_params) for fold in results[name]] for name in configs
        },
        final_loss=stack_folds("final.loss"),
        rates_by_period=rates_by_period,
    )


def _build_configs(
    inits: Mapping[str, object], wrapper_config: FitConfig, wrapper_init_name: str
) -> dict[str, FitConfig]:
    """Return an unregularized config for each of `inits`, and `wrapper_config` if it differs."""
    template = replace(disable_validation(wrapper_config), regularize=False)
    configs = {name: replace(template, init_score=parse_init(init)) for name, init in inits.items()}
    is_default_init = isinstance(wrapper_config.init_score, DefaultInit)
    is_regularized = wrapper_config.regularize and not is_default_init
    if is_regularized or needs_validation_rows(wrapper_config):
        suffix = "regularization" if is_regularized else "validation"
        configs[_make_unique_name(f"{wrapper_init_name} + {suffix}", configs)] = wrapper_config
    return configs


def _split_pipeline(estimator: Estimator) -> tuple[Pipeline | None, Estimator]:
    """Return the preprocessing steps of `estimator`, or None, and its final classifier."""
    if not isinstance(estimator, Pipeline):
        return None, estimator
    transformer = estimator[:-1] if len(estimator) > 1 else None
    return transformer, estimator[-1]


def _check_comparable(settings: BoosterSettings, loss: RawMetric | None) -> None:
    if not settings.is_local:
        raise TypeError("compare_starts trains in memory. Pass the booster's non-Dask classifier.")
    if settings.eval_sets or "sample_weight" in settings.fit_params:
        raise ValueError(
            "params cannot hold validation sets or sample_weight, because compare_starts splits "
            "the rows itself. Pass cv= and sample_weight= instead."
        )
    if loss is None and settings.custom_objective is not None:
        raise ValueError(
            "A custom objective needs loss=callable(y, raw, sample_weight): log loss is not the "
            "loss being trained, and would pick the wrong round."
        )


def _divide_cores(settings: BoosterSettings, n_jobs: int | None) -> BoosterSettings:
    """Return `settings` with the cores divided among `n_jobs` folds, unless it sets n_jobs."""
    n_workers = effective_n_jobs(n_jobs)
    if n_workers == 1 or settings.params.get("n_jobs"):
        return settings
    return settings.with_params(n_jobs=max(1, cpu_count() // n_workers))


def _add_progress_bar[T](folds: Iterable[T], n_folds: int, progress: bool | None) -> Iterable[T]:
    """Return `folds` with a progress bar if `progress` or, if None, in a slow interactive run."""
    is_interactive = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    is_shown = is_interactive if progress is None else progress
    if not is_shown:
        return folds
    delay = 0 if progress else _PROGRESS_DELAY_SECONDS
    with_bar: Iterable[T] = tqdm(folds, total=n_folds, unit="fold", delay=delay, leave=False)
    return with_bar


def _name_inits(starts: object) -> dict[str, object]:
    """Return a dict from name to init. `starts` is one init, a collection or a mapping."""
    if isinstance(starts, Mapping):
        inits_by_name = dict(starts)
    elif isinstance(starts, Sequence | Set | Iterator | np.ndarray) and not isinstance(starts, str):
        inits = list(starts)
        inits_by_name = {_get_init_name(init): init for init in inits}
        if len(inits_by_name) < len(inits):
            raise ValueError("Two starts have the same name. Pass a dict from names to starts.")
    else:
        inits_by_name = {_get_init_name(starts): starts}
    if not inits_by_name:
        raise ValueError("starts is empty. Name at least one, such as 'log_odds'.")
    return inits_by_name


def _get_init_name(init: object) -> str:
    if isinstance(init, str):
        return init
    is_model = parse_init(init).is_per_sample or isinstance(init, BaseEstimator)
    return type(init).__name__ if is_model else str(init)


def _make_unique_name(name: str, existing: Mapping[str, object]) -> str:
    return f"own {name}" if name in existing else name


def _make_splits(
    rows: Rows, cv: Any, groups: ArrayLike | None, timestamps: Floats | None, seed: int
) -> Sequence[_Split]:
    """Return the splits. With `timestamps`, each is a pair of index arrays."""
    if isinstance(cv, Integral):
        if timestamps is not None:
            return make_forward_splits(rows, timestamps, int(cv))
        if groups is None:
            return Splitter(seed).split_folds(rows, int(cv))
        cv = StratifiedGroupKFold(cv, shuffle=True, random_state=seed)
    splits = check_cv(cv, classifier=True).split(rows.X.native, rows.y, groups)
    # A splitter may yield indices or boolean masks.
    indices = np.arange(len(rows))
    return [(indices[train], indices[test]) for train, test in splits]


def _iter_folds(
    rows: Rows, timestamps: Floats | None, splits: Sequence[_Split], transformer: Pipeline | None
) -> Iterator[Fold]:
    """Yield each fold, with `transformer` fitted on its training rows."""
    # The hash cache refers to all of X, which a worker does not need.
    rows = replace(rows, unique_rows=None)
    for split in splits:
        if isinstance(split, tuple):
            train, test = map(rows.take, split)
        else:
            train = rows.select(1 - split)
            test = rows.select(split)
        if len(rows.classes) < 2 or not train.count_classes().all():
            raise ValueError(
                "Every training fold needs two or more classes, and all those that y has. "
                "Use fewer folds, or a longer first window."
            )
        if transformer is not None:
            fitted = clone(transformer)
            transformed = fitted.fit_transform(train.X.native, rows.classes[train.y])
            train = replace(train, X=Features(transformed))
            test = replace(test, X=Features(fitted.transform(test.X.native)))
        # Read again, so that text categories come from the training rows alone.
        X = Features(train.X.native)
        train = replace(train, X=X.with_categories(X.inferred_categories))
        yield Fold(train, test, None if timestamps is None else timestamps[split[0]])
