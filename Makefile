PYTHON ?= python3
VENV ?= .venv
CLASSIC ?= .venv-classic
CORE ?= .venv-core
BIN = $(VENV)/bin

.PHONY: demo test lint test-core test-onedl test-classic test-gpu benchmark

demo: $(VENV)/.installed
	$(BIN)/mmavg demo

test: $(VENV)/.installed
	$(BIN)/pytest -n 2

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-gpu: $(VENV)/.installed
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("No GPU found.")'
	$(BIN)/pytest -m cuda
	$(MAKE) benchmark

benchmark: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable '.[bench]'
	$(BIN)/python tools/benchmark.py

# The tests that need no MMDetection, with only torch and one distribution of mmengine.
ENGINE ?= mmengine
test-core:
	$(PYTHON) -m venv $(CORE)
	$(CORE)/bin/pip uninstall --quiet --yes mmengine onedl-mmengine
	$(CORE)/bin/pip install --quiet $(ENGINE) pytest pytest-xdist --editable .
	$(CORE)/bin/pytest -n 2 -m 'not det'

# OneDL's fork in front of the current stack's mmengine, on the tests of what the two do differently.
test-onedl: $(VENV)/.installed
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(VENV)/onedl onedl-mmengine
	PYTHONPATH=$(abspath $(VENV))/onedl $(BIN)/pytest -n 2 -m 'not det and not slow' \
		tests/checkpoint tests/cli tests/record tests/hooks/test_resuming.py tests/hooks/test_auto.py

test-classic: $(CLASSIC)/.installed
	$(CLASSIC)/bin/python -m pytest -n 2 $(SELECT)

$(VENV)/.installed: setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --editable '.[det,dev,toolboxes]'
	touch $@

# The diff shows that installing mmavg changes nothing else in a working environment.
$(CLASSIC)/.installed: setup.py
	rm -rf $(CLASSIC)
	micromamba create --yes --quiet --prefix $(abspath $(CLASSIC)) --channel conda-forge \
		python=3.8 'mmcv=2.1.0=cpu*' 'pytorch=2.1.*=cpu*' torchvision mmdet mmengine pytest pip
	$(CLASSIC)/bin/python -m pip install --quiet pytest-xdist seaborn
	$(CLASSIC)/bin/python -m pip list --format=freeze --exclude mmavg > $(CLASSIC)/packages.txt
	$(CLASSIC)/bin/python -m pip install --quiet --editable .
	$(CLASSIC)/bin/python -m pip list --format=freeze --exclude mmavg | diff $(CLASSIC)/packages.txt -
	touch $@
