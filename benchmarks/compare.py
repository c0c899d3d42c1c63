"""Compare init scores on your own CSV or Parquet file, with both boosters."""

import argparse
import ast
import difflib
import sys
from pathlib import Path

import lightgbm as lgb
from boosters import BOOSTERS
from matplotlib import pyplot as plt
from own_file import add_arguments, load_table

from basescore import compare_starts

INIT_CHOICES = ("zero", "default", "log_odds", "scorecard")
N_FOLDS = 5
# XGBClassifier accepts these as keyword arguments, but get_params() omits them.
DART_PARAMS = {"sample_type", "normalize_type", "rate_drop", "one_drop", "skip_drop"}


def parse_param(text):
    """Parse [BOOSTER.]NAME=VALUE into (booster, name, value). `booster` is "" if omitted."""
    key, _, value = text.partition("=")
    booster, _, name = key.rpartition(".")
    if not (name and value) or booster.lower() not in ("", *map(str.lower, BOOSTERS)):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not NAME=VALUE, lightgbm.NAME=VALUE or xgboost.NAME=VALUE"
        )
    try:
        parsed = ast.literal_eval(value)
    except ValueError, SyntaxError:
        parsed = {"true": True, "false": False}.get(value.lower(), value)
    return booster.lower(), name, parsed


def parse_arguments(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    add_argument = parser.add_argument
    add_argument(
        "--starts", nargs="+", choices=INIT_CHOICES, default=["zero", "default", "log_odds"]
    )
    add_argument(
        "--set",
        type=parse_param,
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME=VALUE",
        help="parameters for both boosters, such as scale_pos_weight=10, "
        "or for one, such as lightgbm.num_leaves=8 or xgboost.gamma=1",
    )
    add_argument(
        "--plot", type=Path, default=Path("build/compare.png"), help="where to save the plot"
    )
    return parser.parse_args(argv)


def get_valid_param_names(library):
    names = set(BOOSTERS[library]().get_params())
    if library == "XGBoost":
        return names | DART_PARAMS
    # LightGBM has no public API that lists its parameters and their aliases.
    return names.union(*lgb.basic._ConfigAliases._get_all_param_aliases().values())


def resolve_params(library, assignments):
    """Return the parameters that apply to `library`.

    Raise ValueError for an unknown name, which both boosters would ignore.
    """
    common_params = {name: value for booster, name, value in assignments if not booster}
    library_params = {
        name: value for booster, name, value in assignments if booster == library.lower()
    }
    params = common_params | library_params
    valid_names = get_valid_param_names(library)
    for name in sorted(set(params) - valid_names):
        message = f"{library}'s classifier has no parameter {name!r}."
        for other_library in BOOSTERS:
            if name in get_valid_param_names(other_library):
                raise ValueError(
                    f"{message} For {other_library} alone, write {other_library.lower()}.{name}."
                )
        closest = difflib.get_close_matches(name, valid_names, n=1)
        raise ValueError(f"{message} Did you mean {closest[0]!r}?" if closest else message)
    return params


def choose_fold_count(data):
    """Return `cv` for `compare_starts`, and print how times or groups divide the rows."""
    if data.times is not None:
        if data.times.nunique() < 2:
            raise ValueError(
                f"{data.times.name!r} has one distinct value, but --time needs at least two."
            )
        print(f"Forward folds from {data.times.min()} to {data.times.max()}.")
        return N_FOLDS
    if data.groups is None:
        return N_FOLDS
    n_groups = data.groups.max() + 1
    if n_groups < 2:
        raise ValueError("--groups names a column with one group only. It needs two or more.")
    n_folds = min(N_FOLDS, n_groups)
    print(f"{n_groups:,} groups, each kept whole, in {n_folds} folds.")
    return n_folds


def main(options):
    params = {library: resolve_params(library, options.set) for library in BOOSTERS}
    data = load_table(options)
    cv = choose_fold_count(data)
    inits = list(dict.fromkeys(options.starts))
    n_plot_rows = 1 if data.times is None else 2
    figure = plt.figure(figsize=(10.4, 4.8 * n_plot_rows), layout="constrained")
    grid = figure.subplots(n_plot_rows, len(BOOSTERS), squeeze=False)
    for axes, (library, make_estimator) in zip(grid.T, BOOSTERS.items(), strict=True):
        overrides = [f"{name}={value}" for name, value in params[library].items()]
        title = ", ".join([library, *overrides])
        try:
            result = compare_starts(
                make_estimator(**params[library]),
                data.X,
                data.y,
                starts=inits,
                cv=cv,
                sample_weight=data.weights,
                groups=data.groups,
                timestamps=data.times,
            )
        except (ValueError, TypeError, lgb.basic.LightGBMError) as error:
            raise ValueError(f"{title}: {error}") from error
        print(f"\n{title}\n{result}")
        result.plot(axes[0]).set_title(title, wrap=True, parse_math=False)
        if data.times is not None:
            result.plot_rates(axes[1])
    options.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.plot, dpi=100)
    print(f"\nSaved {options.plot}")


if __name__ == "__main__":
    try:
        main(parse_arguments())
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
