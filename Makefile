PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

.PHONY: demo test test-gpu jupyter docs export lint sync notebooks pytest lock

demo: .venv/installed
	irds run demo

test: lint sync notebooks pytest

jupyter: .venv/installed
	jupyter lab --allow-root nbs

# Builds the site into _docs/. Without the check, nbdev would try to install Quarto with sudo.
docs: .venv/installed
	@command -v quarto > /dev/null || { echo "make docs needs Quarto on the PATH: see https://quarto.org"; exit 1; }
	nbdev-docs

# After editing a notebook: format it, strip its volatile metadata, and write irds/ again.
export: .venv/installed
	ruff format .
	nbdev-clean
	rm -rf irds
	nbdev-export
	python -c "from irds.runs.reference import settings_page; print(settings_page())" > docs/settings.md

lint: .venv/installed
	ruff check .
	ruff format --check .
	mypy

# Exports into an empty folder, since exporting in place would leave a deleted notebook's module behind.
sync: .venv/installed
	@copy=$$(mktemp -d) && trap 'rm -rf "$$copy"' EXIT && cp -R pyproject.toml nbs "$$copy" \
	&& (cd "$$copy" && nbdev-export) && diff -r -x __pycache__ irds "$$copy/irds" \
	|| { echo "irds/ does not match nbs/: run make export"; exit 1; }

notebooks: .venv/installed
	OMP_NUM_THREADS=1 nbdev-test --n-workers 2

pytest: .venv/installed
	OMP_NUM_THREADS=1 pytest -n 2 --dist loadfile

# Builds nothing, so that it runs in whichever environment has CUDA. Most of it needs only torch, transformers and pytest.
test-gpu:
	$(PYTHON) -m pytest tests/test_devices.py -k cuda

.venv/installed: requirements.lock pyproject.toml
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet -r requirements.lock
	.venv/bin/pip install --quiet --no-deps --no-build-isolation -e .
	touch $@

# The lock leaves out torch's CUDA packages and build tag, so that each machine gets the build of torch that suits it.
lock:
	@fresh=$$(mktemp -d) && trap 'rm -rf "$$fresh"' EXIT && $(PYTHON) -m venv "$$fresh" \
	&& "$$fresh/bin/pip" install --quiet torch==2.13.0 ".[dev]" \
	&& "$$fresh/bin/pip" freeze | grep -vE '^(irds-rlvr|nvidia-|cuda-|triton)' | sed 's/+[a-z0-9]*$$//' > requirements.lock
