PYTHON ?= python3
VENV ?= .venv
DEVICE ?= cuda
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)

.PHONY: setup demo test test-slow test-gpu lint format docs

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	@$(PYTHON) -c "import sys; sys.exit(sys.version_info < (3, 11, 4) and 'mnorm needs Python 3.11.4 or later. Name one: make PYTHON=python3.12')"
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --editable ".[dev]"
	touch $@

demo: setup
	PATH="$(abspath $(BIN)):$$PATH" mnorm fit --config generated_fewshot.yaml
	@echo "To see the curves: $(BIN)/tensorboard --logdir lightning_logs"

test: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

test-slow: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest -m slow --numprocesses 2 --dist worksteal

# DEVICE=cpu rehearses it. With MNORM_TEST_DATA set, the benchmark's rows on real images are included.
test-gpu: setup
	@$(BIN)/python -c "import sys, torch; sys.exit(0 if '$(DEVICE)' == 'cpu' or torch.cuda.is_available() else 'There is no CUDA GPU. To rehearse: make test-gpu DEVICE=cpu')"
	MNORM_TEST_DEVICE=$(DEVICE) OMP_NUM_THREADS=1 $(BIN)/pytest -m gpu --numprocesses 2 --dist worksteal
	$(BIN)/python -m benchmarks --device $(DEVICE) --rounds 1 --only resnet $(if $(MNORM_TEST_DATA),replay maml versa --data $(MNORM_TEST_DATA))

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: setup
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

docs: setup
	$(BIN)/python docs/write_settings.py
	$(BIN)/python docs/write_api.py
	$(BIN)/python results/write_tables.py
