# Every target installs what it needs into .venv. ARGS goes to the command: make run ARGS="coin --seed 3"
PYTHON ?= python3
VERSION := $(shell cat .python-version)
UV := .venv-tools/bin/uv
BIN := .venv/bin
READY := .venv/.installed

.PHONY: run test lint bench error-rates mutations pins

run: $(READY)
	@$(BIN)/bayestwin compare $(ARGS)

test: $(READY)
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(UV) pip install --quiet --python $(BIN)/python --constraint constraints.txt --group bench
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks.speed $(ARGS)

error-rates: $(READY)
	$(BIN)/python -m benchmarks.error_rates $(ARGS)

mutations: $(READY)
	$(BIN)/python -m benchmarks.mutations $(ARGS)

# Record the newest versions that pyproject.toml allows.
pins: $(UV)
	$(UV) pip compile --quiet --upgrade --python-version $(VERSION) --extra dask --group dev --no-header --no-annotate \
		pyproject.toml --output-file constraints.txt

# uv gets a private environment, which also works where the system's Python refuses installs.
$(UV):
	$(PYTHON) -m venv .venv-tools
	.venv-tools/bin/pip install --quiet uv

$(READY): pyproject.toml constraints.txt .python-version | $(UV)
	$(UV) venv --quiet --clear --python $(VERSION) .venv
	$(UV) pip install --quiet --compile-bytecode --python $(BIN)/python --constraint constraints.txt \
		--editable ".[dask]" --group dev
	@touch $@
