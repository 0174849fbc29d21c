# The development Python is the one in .python-version. The demo runs on any supported one: make demo PYTHON=python3.15
PYTHON ?= $(shell command -v python$(shell cat .python-version) || echo python3)
BIN := .venv/bin
SYNC := $(BIN)/uv sync --quiet --frozen --inexact --python $(BIN)/python
PYTEST := $(BIN)/pytest -n 2 --dist loadfile
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: setup demo test test-processes test-clusters test-clusters-short test-wheel lint benchmark docs

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

setup: .venv/.synced

.venv/.synced: pyproject.toml uv.lock | $(BIN)/uv
	$(SYNC) --compile-bytecode
	$(BIN)/popbias prepare
	touch $@

demo: | $(BIN)/uv
	$(SYNC) --no-dev
	$(BIN)/popbias demo

test: setup
	$(PYTEST) -m "not process"

# Each of these starts its own JVM: spark-submit, kills, races and the notebooks.
test-processes: setup
	$(PYTEST) -m process

# Other Sparks, Connect, HDFS, YARN, S3, a standalone master and Airflow. Their dependencies are downloaded into .clusters/.
test-clusters: setup
	$(PYTEST) tests/clusters

test-clusters-short: setup
	$(PYTEST) tests/clusters -m short

test-wheel: setup
	.ci/test-wheel

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: setup
	$(BIN)/python -m benchmarks peers small

docs: setup
	$(BIN)/python docs/generate.py
