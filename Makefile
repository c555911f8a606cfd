# Each target makes its own environment with pip, at the versions in constraints.txt.
PYTHON ?= python3
VENV ?= .venv
TEST_VENV ?= .venv-test
WORKDIR ?= runs/quickstart

# The tests use little of their large environment, so it is installed uncompiled, and what they import is cached.
PYTEST = PYTHONDONTWRITEBYTECODE= $(TEST_VENV)/bin/python -m pytest
TWO_WORKERS = --numprocesses 2 --dist loadfile
INSTALL = $(@D)/bin/python -m pip install --quiet --constraint constraints.txt
REQUIREMENTS = pyproject.toml setup.py constraints.txt

.PHONY: quickstart install lint test test-full test-slurm docs constraints

quickstart: install
	$(VENV)/bin/capo sweep --config quickstart --workdir "$(WORKDIR)"

install: $(VENV)/installed

lint: $(TEST_VENV)/installed
	$(TEST_VENV)/bin/ruff check .
	$(TEST_VENV)/bin/ruff format --check .
	$(TEST_VENV)/bin/mypy
	$(TEST_VENV)/bin/lint-imports --no-cache

# One case of each kind. Tiny models take longer to compile than to run, so their machine code is not optimised.
test: lint
	XLA_FLAGS=--xla_backend_optimization_level=0 $(PYTEST) $(TWO_WORKERS)

# Adds the matrices, real weights, fresh installs, Slurm and the browser. docs/development.md says what they need.
test-full: lint
	$(PYTEST) $(TWO_WORKERS) -m ""

test-slurm: $(TEST_VENV)/installed
	$(PYTEST) -m "" tests/study/test_slurm.py

# The reference pages of keys and commands.
docs: $(TEST_VENV)/installed
	$(TEST_VENV)/bin/python docs/generate.py

# Pins what the test environment holds now.
constraints: $(TEST_VENV)/installed
	{ echo "# The tested versions, on Python 3.11. Written by \`make constraints\`."; \
	  $(TEST_VENV)/bin/python -m pip list --format=freeze --exclude-editable --exclude pip --exclude setuptools \
	  | sed 's/+.*//'; } > constraints.txt

# Without the .pth file, Python in the folder above a clone named capo_jax would import that clone as an empty package.
$(VENV)/installed: $(REQUIREMENTS)
	$(PYTHON) -m venv $(@D)
	$(INSTALL) --editable .
	pwd > "$$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')/capo_jax_checkout.pth"
	touch $@

$(TEST_VENV)/installed: $(REQUIREMENTS)
	$(PYTHON) -m venv $(@D)
	$(INSTALL) --no-compile --editable ".[test]"
	touch $@
