"""Compare `max_class_ratio` with other row sampling methods on large rare-event data."""

import subprocess
import sys
from functools import partial

import numpy as np
from boosters import BOOSTERS, predict_raw, split_two_folds
from datasets import LARGE_RARE_EVENT_SETS, load_undersampled
from matplotlib import pyplot as plt
from publish import ROOT, format_table, parse_write_flag, publish
from scipy.special import expit
from scipy.stats import gmean
from timing import time_interleaved

from basescore import InitScoreClassifier, log_loss

CLASS_RATIO = 30
CLASS_RATIOS = (3, 10, 30, 100, None)
ALL_ROWS_LABEL, SAMPLED_LABEL = "basescore, all rows", f"**`max_class_ratio={CLASS_RATIO}`**"
# The peak comes from /proc, because getrusage would count the parent's memory too.
SCRIPT = """
import pathlib, re, time, pandas, basescore, boosters, datasets
def read_status_mb(field):
    status = pathlib.Path("/proc/self/status").read_text()
    return int(re.search(field + r":\\s*(\\d+)", status)[1]) / 1000
X, y = datasets.make_synthetic({n_rows})
X, model = pandas.DataFrame(X).add_prefix("x"), boosters.BOOSTERS[{library!r}]()
if {ratio}:
    model = basescore.InitScoreClassifier(model, max_class_ratio={ratio})
pathlib.Path("/proc/self/clear_refs").write_text("5")
baseline_mb, start_time = read_status_mb("VmRSS"), time.perf_counter()
model.fit(X, y)
seconds = time.perf_counter() - start_time
print(f"{{seconds:.2g}} s, {{read_status_mb('VmHWM') - baseline_mb:,.0f}} MB")
"""


def make_candidates(library, rate):
    """Return {name: (fit function, log-odds correction to add to the raw scores)}."""
    make_estimator, sampling_fraction = BOOSTERS[library], CLASS_RATIO * rate / (1 - rate)

    def fit_undersampled(X, y):
        row_mask = (y == 1) | (np.random.default_rng(0).random(len(y)) < sampling_fraction)
        return make_estimator().fit(X[row_mask], y[row_mask])

    candidates = {
        "bare": (make_estimator().fit, 0),
        ALL_ROWS_LABEL: (InitScoreClassifier(make_estimator()).fit, 0),
        SAMPLED_LABEL: (InitScoreClassifier(make_estimator(), max_class_ratio=CLASS_RATIO).fit, 0),
        "sampled by hand, then corrected": (fit_undersampled, np.log(sampling_fraction)),
    }
    if library == "LightGBM":
        bagged = make_estimator(neg_bagging_fraction=sampling_fraction, bagging_freq=1)
        candidates["`neg_bagging_fraction`, then corrected"] = bagged.fit, np.log(sampling_fraction)
        candidates["GOSS"] = make_estimator(data_sample_strategy="goss").fit, 0
    return candidates


def measure_fits(fits, folds):
    """Return each fit's seconds, held-out loss, and mean probability / positive rate."""
    seconds, metrics = time_interleaved(*(partial(fit, *folds[0][0]) for fit, _ in fits)), []
    for fit, shift in fits:
        predictions = [(predict_raw(fit(*train), X) + shift, y) for train, (X, y) in folds]
        fold_metrics = [
            (log_loss(y, raw=raw), expit(raw).mean() / y.mean()) for raw, y in predictions
        ]
        metrics.append(np.mean(fold_metrics, axis=0))
    return np.column_stack([seconds, metrics])


def benchmark_sampling():
    rows = []
    for library in BOOSTERS:
        results = []
        for name, rate in LARGE_RARE_EVENT_SETS:
            X, y = load_undersampled(name, rate)
            fits = make_candidates(library, y.mean())
            results.append(measure_fits(fits.values(), split_two_folds(X, y)))
        seconds, losses, means = np.transpose(results)
        for index, name in enumerate(fits):
            speedup, loss = seconds[0] / seconds[index], losses[index] / losses[1]
            changes = (f"{ratio - 1:+.1%}" for ratio in (gmean(loss), loss.max()))
            mean_range = f"{means[index].min():.2f} to {means[index].max():.2f}"
            rows.append([library, name, f"{np.median(speedup):.1f}x", *changes, mean_range])
    return format_table(
        ["Booster", "Model", "Fit", "Loss", "Worst", "Mean probability / rate"], rows
    )


def plot_class_ratios():
    labels = [str(ratio or "all rows") for ratio in CLASS_RATIOS]
    figure, axes = plt.subplots(1, 2, figsize=(10.4, 4), layout="constrained", sharey=True)
    for ax, (library, make_estimator) in zip(axes, BOOSTERS.items(), strict=True):
        for name, rate in LARGE_RARE_EVENT_SETS:
            fits = [
                (InitScoreClassifier(make_estimator(), max_class_ratio=ratio).fit, 0)
                for ratio in CLASS_RATIOS
            ]
            _, losses, _ = measure_fits(fits, split_two_folds(*load_undersampled(name, rate))).T
            ax.plot(labels, 100 * (losses / losses[-1] - 1), "o-", ms=3, label=name)
        ax.set(title=library, xlabel="max_class_ratio")
    axes[0].set_ylabel("held-out loss above all rows', %")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right upper")
    figure.savefig(ROOT / "docs" / "images" / "sampling.png", dpi=90)


def benchmark_large_inputs():
    def run_script(**values):
        command = [sys.executable, "-c", SCRIPT.format(**values)]
        return subprocess.check_output(command, cwd=ROOT / "benchmarks", text=True).strip()

    rows = [
        [
            library,
            f"{n_rows:,}",
            *(
                run_script(library=library, n_rows=n_rows, ratio=ratio)
                for ratio in (None, CLASS_RATIO)
            ),
        ]
        for library in BOOSTERS
        for n_rows in (1_000_000, 10_000_000)
    ]
    return format_table(["Booster", "Rows", "Bare", SAMPLED_LABEL], rows)


if __name__ == "__main__":
    write = parse_write_flag(__doc__)
    publish("sampling", benchmark_sampling(), write=write)
    publish("sampling at scale", benchmark_large_inputs(), write=write)
    if write:
        plot_class_ratios()
