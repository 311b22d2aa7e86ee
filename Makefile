PYTHON ?= python3
VENV ?= .venv
CLASSIC ?= .venv-classic
HOSTS ?= .venv-hosts
BENCH ?= .venv-bench
BIN = $(VENV)/bin
OLDEST = PYTHONPATH=$(abspath $(HOSTS))/oldest PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(HOSTS)/bin/python
# What the tests of the other trainers use them with.
GUESTS = peft trl sentence-transformers optuna schedulefree datasets rich timm diffusers omegaconf deepspeed
# The tests start many processes, and each would compile the same modules again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint test-hosts test-oldest-hosts test-onedl test-classic test-gpu benchmark

demo: $(VENV)/.installed
	$(BIN)/mmavg demo

test: $(VENV)/.installed
	$(BIN)/pytest -n 2

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Without a GPU, `make test` and `make test-hosts` rehearse the same cases.
test-gpu: $(VENV)/.installed $(HOSTS)/.installed
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("No GPU found.")'
	$(BIN)/pytest -p support.gpu_table tests/gpu tests/demo tests/compat/test_torchvision_ops.py \
		--ignore tests/gpu/test_trainers.py
	$(HOSTS)/bin/pytest -p support.gpu_table tests/gpu/test_trainers.py

# An environment of its own, so that the peers stay out of the tests' one.
benchmark:
	$(PYTHON) -m venv $(BENCH)
	$(BENCH)/bin/pip install --quiet --editable '.[det,bench]'
	$(BENCH)/bin/python tools/benchmark.py

# The core, the commands, Lightning and the Trainer, where MMEngine is not installed.
test-hosts: $(HOSTS)/.installed
	$(HOSTS)/bin/python -c 'import importlib.metadata as m; list(map(m.version, "$(GUESTS)".split()))'  # Or tests would skip.
	$(HOSTS)/bin/pytest -n 2

# The oldest releases that setup.py allows, in front of the newest, on the contract suite.
test-oldest-hosts: $(HOSTS)/.installed
	rm -rf $(HOSTS)/oldest
	$(HOSTS)/bin/pip install --quiet --no-compile --target $(HOSTS)/oldest transformers==4.57.0 'setuptools<81'
	$(HOSTS)/bin/pip install --quiet --no-compile --target $(HOSTS)/oldest --no-deps \
		lightning==2.2.0 datasets==4.1.0 peft==0.17.1  # The newest two would not import.
	$(OLDEST) -m pytest -p xdist -n 2 -m 'not slow' -k 'lightning or transformers' \
		tests/hosts/test_contract.py tests/hosts/test_side_effects.py

# OneDL's fork in front of the current stack's mmengine, on the tests of what the two do differently.
test-onedl: $(VENV)/.installed
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(VENV)/onedl onedl-mmengine
	PYTHONPATH=$(abspath $(VENV))/onedl $(BIN)/pytest -n 2 -m 'not det and not slow' \
		tests/checkpoint tests/cli tests/hooks/test_resuming.py

test-classic: $(CLASSIC)/.installed
	$(CLASSIC)/bin/python -m pytest -n 2 $(SELECT)

$(VENV)/.installed: setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --editable '.[det,dev,toolboxes]'
	touch $@

$(HOSTS)/.installed: setup.py
	$(PYTHON) -m venv $(HOSTS)
	$(HOSTS)/bin/pip install --no-compile --editable '.[lightning,huggingface,test]' $(GUESTS) 'jsonargparse[signatures]'
	! $(HOSTS)/bin/pip show --quiet mmengine
	touch $@

# The last line shows that installing mmavg replaces nothing in a working environment.
$(CLASSIC)/.installed: setup.py
	rm -rf $(CLASSIC)
	micromamba create --yes --quiet --prefix $(abspath $(CLASSIC)) --channel conda-forge \
		python=3.8 'mmcv=2.1.0=cpu*' 'pytorch=2.1.*=cpu*' torchvision mmdet mmengine pytest pip
	$(CLASSIC)/bin/python -m pip install --quiet pytest-xdist hypothesis seaborn
	$(CLASSIC)/bin/python -m pip list --format=freeze --exclude mmavg > $(CLASSIC)/packages.txt
	$(CLASSIC)/bin/python -m pip install --quiet --editable .
	! $(CLASSIC)/bin/python -m pip list --format=freeze | diff $(CLASSIC)/packages.txt - | grep '^<'
	touch $@
