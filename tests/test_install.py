"""Installation tests in fresh virtual environments outside the checkout."""

import subprocess
import sys
import venv

import pytest
from test_docs import ROOT, extract_examples

pytestmark = pytest.mark.install

COMMON_SCRIPT = """
import numpy as np, pandas as pd
from basescore import InitScoreClassifier, compare_starts

rng = np.random.default_rng(0)
X = pd.DataFrame({"town": rng.choice(["Köln", "Oslo", "京都"], 3000), "x": rng.normal(size=3000)})
y = rng.random(3000) < np.where(X.town == "Köln", 0.2, 0.02)
model = InitScoreClassifier(booster).fit(X, y)
assert compare_starts(booster, X, y, cv=2).speedup("log_odds").rounds > 1
model.to_native().save_model("model.json")
exported = predict("model.json", X.astype({"town": "category"}))
np.testing.assert_allclose(exported, model.predict_proba(X)[:, 1], atol=1e-6)
"""
LIGHTGBM_SCRIPT = f"""
import lightgbm as lgb
booster = lgb.LGBMClassifier(verbose=-1)
predict = lambda path, X: lgb.Booster(model_file=path).predict(X)
{COMMON_SCRIPT}
{extract_examples(ROOT / "README.md")[0]}
"""
XGBOOST_SCRIPT = f"""
import xgboost as xgb
booster = xgb.XGBClassifier()
predict = lambda path, X: xgb.Booster(model_file=path).inplace_predict(X)
{COMMON_SCRIPT}
"""
NO_EXTRAS_SCRIPT = """
import importlib.resources, basescore
assert basescore.LogOddsInitEstimator().fit(None, [0, 1]).init_score_ == 0
assert importlib.resources.files("basescore").joinpath("py.typed").is_file()
"""
SCRIPTS_BY_EXTRA = {
    "lightgbm": "import basescore.lightgbm",
    "xgboost": "import basescore.xgboost",
    "plot": "import basescore; basescore.plot_constant_loss([0, 1])",
}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    dist = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--outdir", dist, ROOT], check=True)
    (wheel,), (sdist,) = dist.glob("*.whl"), dist.glob("*.tar.gz")
    return {"wheel": wheel.as_uri(), "sdist": sdist.as_uri(), "git": f"git+file://localhost{ROOT}"}


@pytest.mark.parametrize(
    ("source", "extra", "script"),
    [
        ("wheel", "", NO_EXTRAS_SCRIPT),
        ("wheel", "lightgbm", LIGHTGBM_SCRIPT),
        ("wheel", "xgboost", XGBOOST_SCRIPT),
        ("sdist", "", NO_EXTRAS_SCRIPT),
        ("git", "lightgbm", LIGHTGBM_SCRIPT),
        ("git", "xgboost", XGBOOST_SCRIPT),
    ],
    ids=["wheel", "wheel-lightgbm", "wheel-xgboost", "sdist", "git-lightgbm", "git-xgboost"],
)
def test_fresh_install_works_and_reports_missing_extras(sources, source, extra, script, tmp_path):
    def run_python(*arguments):
        command = [tmp_path / "env" / "bin" / "python", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    venv.create(tmp_path / "env", with_pip=True)
    for arguments in (
        ("-m", "pip", "install", f"basescore[{extra}] @ {sources[source]}"),
        ("-c", script),
    ):
        result = run_python(*arguments)
        assert result.returncode == 0, result.stderr
    for name, extra_script in SCRIPTS_BY_EXTRA.items():
        has_install_hint = f'pip install ".[{name}]"' in run_python("-c", extra_script).stderr
        assert has_install_hint != (extra == name)
