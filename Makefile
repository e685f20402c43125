BIN := .venv/bin
READY := .venv/.installed

.PHONY: setup quickstart test test-long test-unit test-gpu lint docs

setup: $(READY)

$(READY): pyproject.toml launch/setup.sh $(wildcard launch/requirements/*.txt)
	@sh launch/setup.sh
	@touch $@

quickstart: $(READY)
	@$(BIN)/rl train quickstart

.venv/.foreign: $(READY)
	@$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps -r launch/requirements/foreign.txt \
	  && touch $@ || echo "reasoning-gym and verifiers did not install, so their tests will skip. They need a C compiler."

test: .venv/.foreign
	@$(BIN)/python -m compileall -q rl envs graders tests
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not long" $(ARGS)

test-unit: $(READY)
	$(BIN)/python -m pytest -n 2 --dist worksteal tests/unit $(ARGS)

test-long: $(READY)
	$(BIN)/python -m pytest -n 2 --dist worksteal -m long $(ARGS)

# One at a time, because each takes much of a GPU's memory. The other targets hide the GPUs.
test-gpu: $(READY)
	RL_TEST_DEVICE=cuda $(BIN)/python -m pytest -m gpu $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/mkdocs build --strict
