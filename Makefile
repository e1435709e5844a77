PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint requirements/constraints.txt

.PHONY: demo test test-full lint bench

demo: .venv/.installed
	$(BIN)/python tools/demo.py

test: .venv/.installed-dev
	$(BIN)/python -m pytest

test-full: .venv/.installed-dev
	$(BIN)/python -m pytest -m ""

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.installed .venv-peers/.installed
	$(BIN)/python benchmarks/peers.py --peer-python .venv-peers/bin/python $(ARGS)

.venv-peers/.installed: requirements/peers.txt requirements/constraints.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet --constraint requirements/constraints.txt --requirement $<
	touch $@

.venv/.installed: setup.py requirements/requirements.txt requirements/constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

.venv/.installed-dev: .venv/.installed $(wildcard requirements/*.txt)
	$(PIP) --requirement requirements/development.txt
	touch $@
