PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo test test-slow test-all test-openstack test-vm lint simulate soak bench bench-clouds bench-dashboard bench-deleting bench-dispy bench-failover bench-remote bench-scale bench-slurm bench-snakemake bench-terminal

# On a cluster of its own, so that it leaves nothing running and no jobs in yours.
demo: $(VENV)/.rota
	@export ROTA_HOME="$$(mktemp -d)" PATH="$(BIN):$$PATH"; \
	trap 'rota down --cancel; rm -rf "$$ROTA_HOME"' EXIT; set -ex; \
	rota submit --name orbits --grid rate=2.8,3.5,3.7,3.99,4.2 --grid start=0.2,0.4,1.5 \
		-- python examples/orbit.py {rate} {start}; \
	! rota wait orbits; \
	rota results orbits --sort -exponent; \
	python examples/chaos.py; \
	python examples/chaos.py; \
	rota ls

# `test` needs only Python. `test-slow` has what needs outside programs, and the long searches.
# A file stays on one worker in `test`, so that its fixtures are made once.
# More workers than two cores need, since many tests wait for a deadline.
# A worker that is ended for hanging is not replaced, since the next would run the same test.
WORKERS = 4
test: WORKERS = 5
test: TIER = -m 'not slow' --dist loadfile
test-slow: TIER = -m slow --dist loadgroup
test-all: TIER = --dist loadgroup
test test-slow test-all: $(VENV)/.test
	$(BIN)/python -m compileall -q src tests/support
	$(BIN)/python -m pytest --numprocesses $(WORKERS) --max-worker-restart 0 $(TIER)

# As root, with debootstrap, e2fsprogs and qemu-system-x86. The machine is emulated, so this needs no KVM.
test-vm: $(VENV)/.test $(VENV)/vm/disk
	VM_DIRECTORY=$(abspath $(VENV))/vm $(BIN)/python -m pytest --timeout 1800 --verbose tests/vm

$(VENV)/vm/disk: tests/vm/disk.py constraints.txt | $(VENV)/.test
	$(BIN)/python tests/vm/disk.py $(@D)

# As root, with debootstrap, and STANDALONE_PYTHON as in .ci/run. Without OPENSTACK these tests use a stand-in.
test-openstack: $(VENV)/.test $(VENV)/.openstack | $(VENV)/openstack
	OPENSTACK=$(abspath $(VENV)/openstack) REQUIRE_ENGINES=1 $(BIN)/python -m pytest --timeout 1800 --verbose \
		-k openstack tests/pools/test_openstack.py tests/pools/test_contract.py

$(VENV)/openstack:
	.ci/install-openstack $@

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python .ci/layout.py

SEEDS ?= 10000
simulate: $(VENV)/.test
	cd tests && $(BIN)/python -m simulation.run 0 $(SEEDS)

soak: $(VENV)/.test
	cd tests && $(BIN)/python -m support.soak 200000

bench-dashboard: $(VENV)/.test $(VENV)/.test-web
	$(BIN)/python bench/dashboard.py

bench-deleting: $(VENV)/.test
	$(BIN)/python bench/deleting.py

bench-failover: $(VENV)/.test $(VENV)/.postgresql
	$(BIN)/python bench/failover.py

bench-scale: $(VENV)/.test
	$(BIN)/python bench/scale.py

bench: $(VENV)/.bench
	PATH="$(BIN):$$PATH" bench/run

bench-clouds: $(VENV)/.test
	$(BIN)/python bench/clouds.py

bench-dispy: $(VENV)/.bench-dispy
	PATH="$(BIN):$$PATH" $(BIN)/python bench/dispy_api.py

bench-remote: $(VENV)/.rota
	PATH="$(BIN):$$PATH" $(BIN)/python bench/remote.py

bench-slurm: $(VENV)/.test
	$(BIN)/python bench/slurm.py

bench-snakemake: $(VENV)/.test $(VENV)/.snakemake
	$(BIN)/python bench/snakemake_workflow.py $(VENV)/snakemake/bin/snakemake

bench-terminal: $(VENV)/.test
	$(BIN)/python bench/echo.py

$(VENV)/.rota: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "rota needs Python 3.11 or newer: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	$(BIN)/python -c 'import compileall; compileall.compile_dir("src", quiet=1)'
	@touch $@

# In an environment of its own, as its libraries conflict with those of the tests.
$(VENV)/.snakemake: .ci/snakemake.txt $(VENV)/.rota
	$(PYTHON) -m venv $(VENV)/snakemake
	$(VENV)/snakemake/bin/python -m pip install --quiet --disable-pip-version-check --requirement $<
	@touch $@

$(addprefix $(VENV)/.,test test-web openstack postgresql lint bench bench-dispy): $(VENV)/.%: $(VENV)/.rota
	$(INSTALL) --editable '.[$*]'
	@touch $@
