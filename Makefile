PYTHON ?= python3
MODEL ?=
ARGS ?=
BIN := .venv/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check
TRIM := -DLLAVA_BUILD=OFF '-DCMAKE_PROJECT_llama.cpp_INCLUDE=$(CURDIR)/scripts/trim-llama.cmake'
export CMAKE_ARGS

.PHONY: run install test lint test-model test-clients test-image fuzz

run: install
	$(BIN)/toolcall-proxy serve $(if $(MODEL),"$(MODEL)") $(ARGS)

install: .venv/installed
	@# pip reuses a wheel that it built before, whatever the flags were.
	@if [ -n "$$CMAKE_ARGS" ] && [ "$$CMAKE_ARGS" != "$$(cat .venv/cmake-args)" ]; then \
		$(MAKE) --no-print-directory .venv/cmake-args -B -o $(BIN)/python; fi

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed; pass PYTHON=")'
	$(PYTHON) -m venv .venv

.venv/cmake-args: | $(BIN)/python
	@echo "Building llama.cpp: about 5 minutes on two cores, less on more, longer with CUDA. It is done once."
	CMAKE_ARGS="$(TRIM) $$CMAKE_ARGS" $(PIP) install --no-deps -c constraints.txt \
		$${CMAKE_ARGS:+--no-cache-dir --force-reinstall} llama-cpp-python
	@printf %s "$$CMAKE_ARGS" > $@

.venv/installed: pyproject.toml constraints.txt | .venv/cmake-args
	CMAKE_ARGS="$(TRIM) $$(cat .venv/cmake-args)" $(PIP) install -q -c constraints.txt -e '.[dev]'
	@touch $@

test: install
	$(BIN)/pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-model: install
	$(BIN)/pytest -m 'real_model and not clients'

test-clients: install
	scripts/test-clients.sh $(ARGS)

test-image: install
	scripts/test-image.sh

fuzz: install
	$(PIP) install -q atheris schemathesis
	$(BIN)/python -m tests.fuzz_parser -max_total_time=120
	$(BIN)/python -m tests.fuzz_api
