# Each target sets up what it needs, in a virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-long test-celery lint bench stress soak

demo: $(VENV)/has-demo
	@exec $(BIN)/python example_project/manage.py demo $(ARGS)

test: $(VENV)/has-test
	$(BIN)/python -m tests -m 'not long' $(ARGS)

test-long: $(VENV)/has-test
	$(BIN)/python -m tests -m long $(ARGS)

test-celery: $(VENV)/has-test
	$(BIN)/python -m compatibility $(ARGS)

lint: $(VENV)/has-test $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/has-bench
	$(BIN)/python -m benchmarks $(ARGS)

stress: $(VENV)/has-test
	$(BIN)/python -m stress $(ARGS)

soak: $(VENV)/has-test
	$(BIN)/python -m stress soak $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@# Its metadata still excludes Django 6.1, on which it works, so pip cannot resolve it as an extra.
	$(if $(filter test,$*),$(BIN)/python -m pip install --quiet --no-deps 'django-celery-beat>=2.9')
	@touch $@
