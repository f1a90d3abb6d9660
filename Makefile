# Every target sets up what it needs in .venv, and they work in any order.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: quickstart test test-full test-gpu lint bench docs site pins

quickstart: .venv/.installed
	$(BIN)/olmo-rl train quickstart

test: lint site
	$(BIN)/pytest -n 2 --dist worksteal --durations 10

test-full: lint site .venv/.installed-cookbook
	$(BIN)/pytest -n 2 --dist worksteal -m "not gpu"

test-gpu:
	PYTHON=$(PYTHON) bash scripts/test_gpu.sh

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.installed-dev
	$(BIN)/python scripts/bench/run.py

docs: .venv/.installed
	$(BIN)/python scripts/config_reference.py > docs/config.md

site: .venv/.installed-dev
	$(BIN)/mkdocs build

pins: .venv/.installed-dev
	$(BIN)/python scripts/pin_stacks.py

.venv/.installed: pyproject.toml constraints.txt
	PYTHON=$(PYTHON) bash scripts/install.sh .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt
	PYTHON=$(PYTHON) bash scripts/install.sh ".[vllm,ray,beaker,wandb,reasoning-gym,serve,dev]"
	touch $@ .venv/.installed

# tml-renderers serves only the models of Tinker's own makers, and not every package index has it.
.venv/.installed-cookbook: .venv/.installed-dev
	echo tml-renderers > .venv/not-for-cookbook.txt
	$(BIN)/uv pip install --quiet --python .venv -c constraints.txt --excludes .venv/not-for-cookbook.txt \
		"tinker-cookbook[math-rl]"
	touch $@
