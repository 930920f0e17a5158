# The first interpreter that has the version in .python-version and can create an environment. Or: make PYTHON=...
PYTHON_VERSION := $(shell cat .python-version)
CHECK_PYTHON := import ensurepip, sys; sys.exit("%d.%d" % sys.version_info[:2] != "$(PYTHON_VERSION)")
PYTHON ?= $(or \
	$(shell for name in python$(PYTHON_VERSION) python3 python; do \
		$$name -c '$(CHECK_PYTHON)' 2>/dev/null && echo $$name && break; done), \
	$(error Python $(PYTHON_VERSION) with venv was not found. Install it with `uv python install $(PYTHON_VERSION)` \
		or from python.org, or give PYTHON=PATH))
BIN := .venv/bin
export PATH ?= /usr/local/bin:/usr/bin:/bin

.PHONY: demo test lint pytest test-monai wheel bench

demo: .venv/.installed-demo
	$(BIN)/transmorph demo

test: lint pytest

lint: .venv/.installed-dev node_modules/.package-lock.json
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	npx --no tsc

pytest: .venv/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

# MONAI needs an older PyTorch than the other tests use.
test-monai: .venv-monai/.installed
	OMP_NUM_THREADS=1 .venv-monai/bin/pytest tests/monai

wheel:
	.ci/wheel $(PYTHON) $(WHEEL_VENV)

bench: .venv/.installed-dev
	$(BIN)/python -m benchmarks.run $(if $(PEERS),--peers $(PEERS))

.venv/pyvenv.cfg .venv-monai/pyvenv.cfg: .python-version
	$(PYTHON) -m venv --clear $(@D)

node_modules/.package-lock.json: package-lock.json
	npm ci --no-audit --no-fund

# One stamp for each extra, so that pip runs again only when pyproject.toml changes.
.venv/.installed-%: pyproject.toml .venv/pyvenv.cfg
	$(BIN)/pip install --no-compile --editable '.[$*]'
	touch $@

.venv-monai/.installed: pyproject.toml .venv-monai/pyvenv.cfg
	.venv-monai/bin/pip install --quiet --no-compile --editable '.[monai]' pytest
	touch $@
