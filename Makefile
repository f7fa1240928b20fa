PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: demo test sweep lint install

demo: $(INSTALLED)
	"$(BIN)/python" -m mmidax demo

test: $(INSTALLED)
	"$(BIN)/python" -m pytest -n 2 --dist loadgroup --no-loadscope-reorder

# The same assertions for further seeds.
sweep: $(INSTALLED)
	"$(BIN)/python" -m pytest -n 2 -m sweep

lint: $(INSTALLED)
	"$(BIN)/python" -m ruff check .
	"$(BIN)/python" -m ruff format --check .
	"$(BIN)/python" -m mypy mmidax

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv "$(VENV)"
	"$(BIN)/python" -m pip install --quiet -e ".[dev]"
	touch "$@"
