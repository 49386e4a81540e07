# `make test PYTHON=python3` uses an environment that you prepared, and installs nothing.
ifeq ($(origin PYTHON),command line)
READY :=
else
PYTHON := .venv/bin/python
READY := .venv/ready
endif

.PHONY: setup demo test test-fast test-gpu lint docs

setup: $(READY)

# DALI's build has to match torch's CUDA version, which is known only once torch is installed.
.venv/ready: pyproject.toml setup.py
	python3 -m venv .venv
	$(PYTHON) -m pip install --quiet --editable ".[dev]"
	$(PYTHON) -m pip install --quiet --editable \
		".[cuda$$($(PYTHON) -c 'import torch; print((torch.version.cuda or "13").split(".")[0])')]"
	touch $@

demo: $(READY)
	$(PYTHON) -m fastdg train demo

# Most tests work on one core. The many processes that they start find bytecode, even where Python may not write any.
test: $(READY)
	$(PYTHON) -m compileall -q fastdg kernels bench
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -m "not gpu" --numprocesses auto --maxprocesses 4 --dist worksteal

test-fast: $(READY)
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -m "not gpu and not slow" --numprocesses auto --maxprocesses 4 --dist worksteal

test-gpu: $(READY)
	$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("make test-gpu needs a CUDA device")'
	$(PYTHON) -m pytest -m gpu

lint: $(READY)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

docs: $(READY)
	$(PYTHON) -m mkdocs build --strict
