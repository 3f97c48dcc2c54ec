PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --quiet
EXTRAS = -e '.[agents,offline,postgres,redis]'

.PHONY: demo test lint dist test-lowest test-live bench bench-data

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

test: $(VENV)/.test
	$(BIN)/pytest --numprocesses=auto

lint: $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Builds the sdist and the wheel, then runs the demo from the wheel alone.
dist: $(VENV)/.lint
	rm -rf dist $(VENV)-wheel
	$(BIN)/python -m build
	$(BIN)/twine check --strict dist/*
	$(PYTHON) -m venv $(VENV)-wheel
	$(VENV)-wheel/bin/pip install --quiet "$$(echo dist/*.whl)[offline]"
	$(VENV)-wheel/bin/python -I examples/demo.py > /dev/null

# The tests, on the oldest versions that pyproject.toml allows.
test-lowest: $(VENV)/.lint
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(VENV)-lowest
	$(BIN)/uv pip install --quiet --python $(VENV)-lowest --resolution lowest-direct $(EXTRAS) --group test
	$(VENV)-lowest/bin/pytest --numprocesses=auto

# Downloads PyTorch and a small model, and serves it on loopback.
test-live: $(VENV)/.test $(VENV)/.live
	$(BIN)/pytest -m live

bench: $(VENV)/.test $(VENV)/.bench
	$(BIN)/python -m benchmarks.speed --chart docs/speed.svg
	$(BIN)/python -m benchmarks.stores

# These read recorded calls and chats from TOKENWINDOW_DATA.
bench-data: $(VENV)/.test $(VENV)/.bench
	$(BIN)/python -m benchmarks.accuracy
	$(BIN)/python -m benchmarks.recall
	$(BIN)/python -m benchmarks.cost
	$(BIN)/python -m benchmarks.metering

$(VENV)/.pip:
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) 'pip>=25.1'
	touch $@

$(VENV)/.demo: pyproject.toml $(VENV)/.pip
	$(INSTALL) -e '.[offline]'
	touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.live $(VENV)/.bench: $(VENV)/.%: pyproject.toml $(VENV)/.pip
	$(INSTALL) $(EXTRAS) --group $*
	touch $@
