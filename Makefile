# Each target makes the virtual environment that it needs. Only Python 3.14+ and make are assumed.
PYTHON ?= python3
# onnxruntime and CatBoost have no build for Python 3.15, so their environments use this one.
PINNED_PYTHON ?= python$(shell cat .python-version)

PACKAGE = -e ".[lightgbm,xgboost,plot]"
# Threads that spin while they wait would starve the other test processes.
SHARED_CORES = OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive
# The boosters' workers listen on every interface, so they get a network with nothing but loopback.
LOOPBACK_ONLY = unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' -
# A test that hangs dumps the stack of every thread, and ends the run.
TIME_LIMIT = -o faulthandler_timeout=120 -o faulthandler_exit_on_timeout=true

.PHONY: demo test test-spark test-install test-tools test-cluster
.PHONY: docs benchmarks

# On your own file: make demo DATA=loans.csv TARGET=bad OPTIONS="--drop id"
demo: .venv-demo/ready
ifdef DATA
	.venv-demo/bin/python benchmarks/compare.py "$(DATA)" --target "$(TARGET)" $(OPTIONS)
else
	.venv-demo/bin/python benchmarks/demo.py
endif

test: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-logo
	$(SHARED_CORES) .venv/bin/pytest -q -n auto

# The tests alone, on a given version of Python: make test-python3.15
test-python%: .venv-python%/ready
	$(SHARED_CORES) .venv-python$*/bin/pytest -q -n auto

test-spark: .venv-spark/ready
	$(LOOPBACK_ONLY) .venv-spark/bin/pytest -q -m spark tests/input tests/on_dask/test_pages.py

test-cluster: .venv/ready
	$(LOOPBACK_ONLY) .venv/bin/pytest -q tests/on_dask $(TIME_LIMIT)

test-tools: .venv-tools/ready
	.venv-tools/bin/pytest -q tests/tools -W default

test-install: .venv/ready
	.venv/bin/pytest -q -m install

docs: .venv-docs/ready
	.venv-docs/bin/zensical build --strict

benchmarks: .venv/ready .venv-peers/ready .venv-tools/ready
	.venv/bin/python benchmarks/correctness.py --write
	.venv-peers/bin/python benchmarks/regularization.py --write
	.venv/bin/python benchmarks/demo.py --write
	.venv/bin/python benchmarks/convergence.py --write
	.venv-peers/bin/python benchmarks/scorecard.py --write
	.venv/bin/python benchmarks/per_row.py --write
	.venv/bin/python benchmarks/time_order.py --write
	.venv-tools/bin/python benchmarks/smote.py --write
	.venv/bin/python benchmarks/scale.py --write
	.venv/bin/python benchmarks/interfaces.py --write
	.venv/bin/python benchmarks/sampling.py --write
	.venv/bin/python benchmarks/speed.py --write
	$(LOOPBACK_ONLY) .venv/bin/python benchmarks/cluster.py --write
	.venv/bin/python benchmarks/parquet.py --write

# $(call environment, python, what to install).
define environment
	$(1) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet $(2)
	touch $@
endef

.venv/ready: pyproject.toml
	$(call environment,$(PYTHON),$(PACKAGE) --group test)
.venv-demo/ready: pyproject.toml
	$(call environment,$(PYTHON),$(PACKAGE) --group demo)
.PRECIOUS: .venv-python%/ready
.venv-python%/ready: pyproject.toml
	$(call environment,python$*,$(PACKAGE) --group test)
.venv-spark/ready: pyproject.toml
	$(call environment,$(PYTHON),$(PACKAGE) --group test pyspark)
.venv-peers/ready: pyproject.toml
	$(call environment,$(PINNED_PYTHON),$(PACKAGE) --group peers)
.venv-tools/ready: pyproject.toml
	$(call environment,$(PINNED_PYTHON),$(PACKAGE) --group tools)
# imbalanced-learn works with scikit-learn 1.10, but its dependency sklearn-compat excludes it.
	$(@D)/bin/python -m pip install --quiet --no-deps imbalanced-learn sklearn-compat
.venv-docs/ready: pyproject.toml
	$(call environment,$(PYTHON),--group docs)
