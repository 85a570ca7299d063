PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
# The oldest dependencies have wheels only for the oldest Pythons.
LOWEST_PYTHON ?= python3.11
LOWEST := build/lowest
SDK_TESTS := $(addprefix tests/,_lib cli kubelet/apiserver plugin test_model.py testing)
PARALLEL := -q -n auto --maxprocesses 4 --dist worksteal
PROTOC = $(LOWEST)/bin/python -m grpc_tools.protoc -Isrc src/nodeplug/_lib/wire/messages/*.proto

.PHONY: demo test test-lowest coverage lint e2e machine bench soak generate generated-is-current docs manifests

demo: $(INSTALLED)
	$(BIN)/nodeplug try

test: $(INSTALLED)
	$(BIN)/pytest $(PARALLEL) $(ARGS)

test-lowest: $(LOWEST)/.installed
	$(LOWEST)/bin/pytest $(PARALLEL) $(SDK_TESTS) $(ARGS)

coverage: $(INSTALLED)
	$(BIN)/coverage erase
	$(BIN)/coverage run -m pytest $(PARALLEL) $(ARGS)
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage html --quiet
	$(BIN)/coverage report

lint: $(INSTALLED) generated-is-current
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

e2e: $(INSTALLED)
	$(BIN)/python -m tools.go_peers
	NODEPLUG_E2E_KUBERNETES="$(KUBERNETES)" $(BIN)/python -m tests.e2e $(ARGS)

machine: $(INSTALLED)
	$(BIN)/python -m tests.machine $(ARGS)

bench: $(INSTALLED)
	$(BIN)/python -m tools.go_peers
	$(BIN)/python -m benchmarks $(ARGS)

soak: $(INSTALLED)
	$(BIN)/python -m tools.soak $(ARGS)

generate: $(LOWEST)/.installed
	$(PROTOC) --python_out=src --pyi_out=src

generated-is-current: $(LOWEST)/.installed
	rm -rf build/generated && mkdir -p build/generated
	$(PROTOC) --python_out=build/generated --pyi_out=build/generated
	diff -r -x __pycache__ -x __init__.py -x '*.proto' \
		build/generated/nodeplug/_lib/wire/messages src/nodeplug/_lib/wire/messages

docs: $(INSTALLED)
	$(BIN)/python -m tools.generate.commands_page
	$(BIN)/python -m tools.generate.checks_page
	$(BIN)/python -m nodeplug.agent.schema > docs/configuration.schema.json

manifests: $(INSTALLED)
	$(BIN)/python -m tools.generate.chart_schema
	$(BIN)/python -m tools.generate.manifests

$(INSTALLED): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check -r requirements-dev.txt -e .
	touch $@

$(LOWEST)/.installed: pyproject.toml requirements-dev.txt tools/lowest.py
	$(LOWEST_PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/python -m tools.lowest > $(LOWEST)/requirements.txt
	$(LOWEST)/bin/pip install --quiet --disable-pip-version-check -r $(LOWEST)/requirements.txt -e .
	touch $@
