PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo test lint bench bench-remote bench-slurm

# On a cluster of its own, so that it leaves nothing running and no jobs in yours.
demo: $(VENV)/.rota
	@export ROTA_HOME="$$(mktemp -d)" PATH="$(BIN):$$PATH"; \
	trap 'rota down --cancel; rm -rf "$$ROTA_HOME"' EXIT; set -ex; \
	rota run --name orbits --params examples/orbits.csv -- python examples/orbit.py {rate} {start}; \
	python examples/chaos.py; \
	rota ls

test: $(VENV)/.test
	$(BIN)/python -m pytest --numprocesses 3 --dist loadgroup

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	PATH="$(BIN):$$PATH" bench/run

bench-remote: $(VENV)/.rota
	PATH="$(BIN):$$PATH" $(BIN)/python bench/remote.py

bench-slurm: $(VENV)/.test
	$(BIN)/python bench/slurm.py

$(VENV)/.rota: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "rota needs Python 3.11 or newer: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	$(BIN)/python -c 'import compileall; compileall.compile_dir("src", quiet=1)'
	@touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.bench: $(VENV)/.%: $(VENV)/.rota
	$(INSTALL) --editable '.[$*]'
	@touch $@
