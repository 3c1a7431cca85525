PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin

.PHONY: demo test test-default-install lint docs

demo: .venv/.user
	$(BIN)/evofit fit --demo

# The tests start hundreds of processes, which must not each compile the source again.
test: .venv/.dev
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -n 2 --dist worksteal

docs: .venv/.dev
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning docs build/site

lint: docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The install without extras also supports the latest Python, for which two extras have no build.
test-default-install:
	$(call create_venv,python3.15,3.15,build/default-install)
	build/default-install/bin/python -m pip install --quiet .
	cd build/default-install && bin/evofit fit --demo --out run

# Arguments: the interpreter, its version and the environment's directory.
create_venv = $(if $(shell $(1) -c 'print(1)' 2>/dev/null),$(1) -m venv --clear $(3),$(error \
	$(1) was not found: install Python $(2) from python.org or with `uv python install $(2)`))

.venv/.created: .python-version
	$(call create_venv,$(PYTHON),$(PYTHON_VERSION),.venv)
	touch $@

.venv/.user: pyproject.toml .venv/.created
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.dev: pyproject.toml .venv/.created
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@ .venv/.user
