BIN := .venv/bin
READY := .venv/.installed

.PHONY: setup quickstart test lint

setup: $(READY)

$(READY): pyproject.toml launch/setup.sh $(wildcard launch/requirements/*.txt)
	@sh launch/setup.sh
	@touch $@

quickstart: $(READY)
	@$(BIN)/rl train quickstart

test: $(READY)
	$(BIN)/python -m pytest $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
