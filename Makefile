# `make demo` and `make test` set up all they need in .venv. Pick a Python with PYTHON=python3.12.
PYTHON ?= $(shell command -v python3.11 >/dev/null && python3.11 -V >/dev/null 2>&1 && echo python3.11 || echo python3)
BIN := .venv/bin
# Which of these pins the build backend depends on pip's version. They take URLs, as a path with
# a space in it would be read as two.
PINS_URL = $(shell $(BIN)/python -c "import pathlib; print(pathlib.Path('constraints.txt').resolve().as_uri())")
INSTALL = PIP_CONSTRAINT=$(PINS_URL) PIP_BUILD_CONSTRAINT=$(PINS_URL) $(BIN)/python -m pip install --quiet
# Most tests wait more than they compute, so this many fit on two cores.
WORKERS ?= 3
PARALLEL = --numprocesses $(WORKERS) --dist loadgroup
# A run starts a dozen Python processes. Without cached bytecode, each compiles Stagestorm again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-long bench lint pins clean

demo: .venv/installed
	$(BIN)/stagestorm run demo

test: .venv/installed-dev
	$(BIN)/pytest $(PARALLEL) -m "not long"

test-long: .venv/installed-dev
	$(BIN)/pytest $(PARALLEL) -m "long and not alone"
	$(BIN)/pytest -m "long and alone"

bench: .venv/installed
	@$(INSTALL) --editable ".[bench]"
	$(BIN)/python -m benchmarks

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Rewrites constraints.txt from pyproject.toml. It needs uv.
pins:
	uv pip compile pyproject.toml --extra dev --universal --python-version 3.11 \
		--no-header --no-annotate --quiet --output-file constraints.txt

clean:
	rm -rf .venv

.venv/created:
	@$(PYTHON) -c "import sys; sys.exit(0 if sys.version_info >= (3, 11) else 'Stagestorm needs Python 3.11 or later: make PYTHON=/path/to/python')"
	$(PYTHON) -m venv .venv
	@touch $@

.venv/installed: pyproject.toml constraints.txt | .venv/created
	@echo "Installing Stagestorm into .venv. This takes a few minutes, once."
	@$(INSTALL) --editable .
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt | .venv/created
	@echo "Installing Stagestorm and its test tools into .venv. This takes a few minutes, once."
	@$(INSTALL) --editable ".[dev]"
	@touch $@ .venv/installed
