PYTHON ?= $(shell command -v python3 || command -v python)
BIN := .conda/bin

# The environment must not see packages from the caller's own Python set-up.
RUN := env -u PYTHONPATH -u PYTHONHOME PYTHONNOUSERSITE=1

.PHONY: demo test lint env

demo: env  ## Train, score and draw on generated pictures.
	$(RUN) $(BIN)/sgg-d2 demo

test: lint  ## Lint, check types and run every test.
	$(RUN) OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal

lint: env
	$(RUN) $(BIN)/ruff check .
	$(RUN) $(BIN)/ruff format --check .
	$(RUN) $(BIN)/python -m mypy

env:  ## Build .conda/ from environment.yml, unless it is up to date.
	@"$(PYTHON)" tools/build_env.py
