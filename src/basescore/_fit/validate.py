"""Stage 1: read and validate the user's data."""

from typing import NamedTuple

from basescore._boosters.settings import ClusterSettings
from basescore._data.dask_dataset import DaskDataset
from basescore._data.dataset import Dataset, LocalDataset
from basescore._fit.config import FitConfig
from basescore._init_scores.classifier import CrossFittedInit
from basescore._input.devices import to_booster_array
from basescore._input.features import Features
from basescore._input.rows import LabeledData, read_rows


class ValidationSet(NamedTuple):
    """Rows for the booster to evaluate."""

    data: Dataset | None  # None stands for the training set.
    class_weight: object = None  # LightGBM's `eval_class_weight`.
    is_x_val: bool = False
    is_split_off: bool = False  # Whether the rows were held out of the training data.


def read_training_data(config: FitConfig, data: LabeledData, groups: object) -> Dataset:
    """Return the validated training data, in memory or on the booster's cluster."""
    settings = config.settings
    if not isinstance(settings, ClusterSettings):
        X = Features(to_booster_array(data.X, config.cuda_ordinal))
        if settings.model_type.absent_is_missing:
            X = X.to_layout(X.is_sparse)
        # The categories are fixed before any split, so that all subsets have the same codes.
        X = X.with_categories(X.inferred_categories)
        return LocalDataset(read_rows(X, data.y, data.sample_weight, groups, data.timestamps))

    if groups is not None:
        raise ValueError("groups does not work on a cluster. Split by group, and pass X_val.")
    settings.check_cluster()
    if isinstance(config.init_score, CrossFittedInit):
        raise ValueError(
            "An init model cannot be cross-fitted on a cluster. Fit it on other rows and wrap it "
            "in FrozenEstimator, or use ScorecardInitEstimator."
        )
    return DaskDataset.read(settings.get_client(), data)


def read_validation_sets(
    config: FitConfig, data: Dataset, validation: LabeledData | None
) -> list[ValidationSet]:
    """Return the booster's own validation sets, followed by `validation`, which is `X_val`."""
    given = config.settings.eval_sets
    if validation is not None:
        given = [*given, validation]
    if isinstance(data, LocalDataset):
        cuda_ordinal = config.cuda_ordinal if data.rows.X.is_cuda else None
        given = [source._replace(X=to_booster_array(source.X, cuda_ordinal)) for source in given]
    if isinstance(data, LocalDataset) and config.settings.model_type.absent_is_missing:
        # A zero must be missing in every set, or in none.
        is_sparse = data.rows.X.is_sparse
        given = [
            source._replace(X=Features(source.X).to_layout(is_sparse).native) for source in given
        ]
    x_val = None if validation is None else given[-1]
    sets = [
        ValidationSet(data.read_validation(source), source.class_weight, source is x_val)
        for source in given
    ]
    # On a cluster, the training set is not evaluated.
    return [item for item in sets if data.is_local or item.data is not None]
