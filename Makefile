PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# What a job's pods install, so that a run here and a run on a cluster use the same libraries.
PINS := workloads/client/requirements.txt
# uv installs torch several times faster than pip, but does not read pip's settings.
INDEX = $(or $(PIP_INDEX_URL),$(shell $(BIN)/pip config get global.index-url 2>/dev/null))
# An index's URL may hold a password, so no recipe that has this is echoed.
UV_INDEX_SETTING = $(if $(INDEX),UV_DEFAULT_INDEX='$(INDEX)')

QUICK := tests/queues tests/test_surface.py tests/formats tests/infra/plan tests/infra/program tests/infra/doctor \
  $(addprefix tests/workloads/,data config client evaluation/test_scoring.py)

# The tests start hundreds of Python processes. None should compile the sources again: see also tests/startup/.
PYTEST = env -u PYTHONDONTWRITEBYTECODE $(UV_INDEX_SETTING) OMP_NUM_THREADS=1 \
  PYTHONPATH="$(CURDIR)/tests/startup$${PYTHONPATH:+:$$PYTHONPATH}" $(BIN)/python -m pytest
# tests/bed/fixtures.py forms the groups.
IN_GROUPS := -n 3 --dist loadgroup --no-loadscope-reorder

.PHONY: demo up quick test proof lint docs

demo: $(VENV)/has-train
	$(BIN)/python -m workloads.llm_training submit --target local

up: $(VENV)/has-infra
	$(BIN)/python -m infra up $(PLATFORM) $(ARGS)

quick: $(VENV)/has-train,infra,dev
	@$(PYTEST) -n 2 --dist loadfile $(QUICK) $(ARGS)

# Two processes for the files on the bed, and one that starts on the rest.
test: $(VENV)/has-train,infra,dev
	@$(PYTEST) $(IN_GROUPS) $(ARGS)

# The tests that are too long for every run, such as the default job with its real install.
proof: $(VENV)/has-train,infra,dev
	@$(PYTEST) -m proof $(IN_GROUPS) -raP --durations=25 $(ARGS)

docs: $(VENV)/has-infra
	$(BIN)/python docs/generate.py

lint: $(VENV)/has-train,infra,dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# With compiled bytecode a Ray worker starts in half the time.
$(VENV)/has-%: pyproject.toml $(PINS) | $(BIN)/uv
	@$(UV_INDEX_SETTING) $(BIN)/uv pip install --python $(BIN)/python --compile-bytecode -c $(PINS) -e '.[$*]'
	@touch $@

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Tuneyard needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv
