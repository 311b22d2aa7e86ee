PYTHON ?= python3
VENV ?= .venv
CLASSIC ?= .venv-classic
HOSTS ?= .venv-hosts
TORCH ?= .venv-torch
ONEDL ?= .venv-onedl
DOCS ?= .venv-docs
BENCH ?= .venv-bench
BIN = $(VENV)/bin
SITE = $(shell $(PYTHON) -c 'import sys; print("lib/python%d.%d/site-packages" % sys.version_info[:2])')
OLDEST = PYTHONPATH=$(abspath $(HOSTS))/oldest PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(HOSTS)/bin/python
# What the tests of the other trainers use them with.
GUESTS = peft trl sentence-transformers optuna schedulefree datasets rich timm diffusers omegaconf deepspeed
# The tests start many processes, and each would compile the same modules again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint docs test-hosts test-oldest-hosts test-onedl test-classic test-gpu benchmark

demo: $(VENV)/.installed
	$(BIN)/mmavg demo

test: $(VENV)/.installed
	$(BIN)/pytest -n 2

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The site, at build/site/index.html. Its pages link to files outside docs/, so those are copied too.
docs: $(DOCS)/.installed
	rm -rf build/pages
	mkdir -p build/pages
	cp -r README.md CHANGELOG.md LICENSE docs configs examples build/pages
	$(DOCS)/bin/mkdocs build --strict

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

# The README's path and a resume on OneDL's fork, and the tests of what that does differently.
test-onedl: $(ONEDL)/.installed
	$(ONEDL)/bin/python -m pytest -n 2 tests/demo tests/compat/test_torchvision_ops.py \
		tests/checkpoint tests/cli tests/hooks/test_resuming.py

test-classic: $(CLASSIC)/.installed
	$(CLASSIC)/bin/python -m pytest -n 2 $(SELECT)

# torch takes several GB, so the other environments of this Python borrow it from here.
$(TORCH)/.installed:
	$(PYTHON) -m venv $(TORCH)
	$(TORCH)/bin/pip install --no-compile torch torchvision
	touch $@

define environment_with_torch
	$(PYTHON) -m venv $(1)
	echo $(abspath $(TORCH))/$(SITE) > $(1)/$(SITE)/torch.pth
endef

$(VENV)/.installed: setup.py | $(TORCH)/.installed
	$(call environment_with_torch,$(VENV))
	$(BIN)/pip install --no-compile --editable '.[det,dev,toolboxes]'
	touch $@

$(HOSTS)/.installed: setup.py | $(TORCH)/.installed
	$(call environment_with_torch,$(HOSTS))
	$(HOSTS)/bin/pip install --no-compile --editable '.[lightning,huggingface,test]' $(GUESTS) 'jsonargparse[signatures]'
	! $(HOSTS)/bin/pip show --quiet mmengine
	touch $@

$(ONEDL)/.installed: setup.py | $(TORCH)/.installed
	$(call environment_with_torch,$(ONEDL))
	MMCV_WITH_OPS=0 $(ONEDL)/bin/pip install --quiet --no-compile --editable '.[test]' \
		onedl-mmengine onedl-mmcv onedl-mmdetection
	! $(ONEDL)/bin/pip show --quiet mmengine mmcv mmcv-lite mmdet
	touch $@

$(DOCS)/.installed: docs/requirements.txt
	$(PYTHON) -m venv $(DOCS)
	$(DOCS)/bin/pip install --quiet --requirement docs/requirements.txt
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
