"""Plot the effects of the init score and regularization on rare-event, typical and clean data."""

from boosters import BOOSTERS
from datasets import LOADERS_BY_KIND
from matplotlib import pyplot as plt
from publish import ROOT, parse_write_flag

from basescore import compare_starts

DATASET_BY_KIND = {"rare": "late_loans", "common": "nlswork", "clean": "hypothyroid"}

if __name__ == "__main__":
    path = ROOT / ("docs/images" if parse_write_flag(__doc__) else "build") / "convergence.png"
    figure, grid = plt.subplots(3, 2, figsize=(10.4, 10.5), layout="constrained")
    for row, (kind, name) in zip(grid, DATASET_BY_KIND.items(), strict=True):
        X, y, _ = LOADERS_BY_KIND[kind][name]()
        description = f"{name} ({kind}, {y.mean():.1%} positive)"
        print(f"\n{description}: {len(y):,} rows. Default booster settings.")
        for ax, (library, make_estimator) in zip(row, BOOSTERS.items(), strict=True):
            result = compare_starts(make_estimator(), X, y)
            print(f"\n{library}\n{result}")
            result.plot(ax).set_title(f"{library}, {description}")
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=100)
    print(f"\nSaved {path.relative_to(ROOT)}")
