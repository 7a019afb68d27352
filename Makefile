# Every target makes the virtual environment it needs. JAX=jax==0.10.2 pins the version in it.
PYTHON ?= python3
VENV ?= .venv
JAX ?= jax

.PHONY: demo test lint docs bench bench-wide peers

demo: $(VENV)/.has-examples
	$(VENV)/bin/python examples/forecast.py $(ARGS)

test: $(VENV)/.has-test
	$(VENV)/bin/python -m pytest -q -n auto --maxprocesses 8 $(ARGS)

lint: $(VENV)/.has-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

docs: $(VENV)/.has-docs
	$(VENV)/bin/mkdocs build

bench: $(VENV)/.has-test
	$(VENV)/bin/python -m benchmarks

bench-wide: $(VENV)/.has-bench
	$(VENV)/bin/python -m benchmarks.wide $(ARGS)

# Apart, because TensorFlow and datarax need different protobuf versions. datarax needs
# Python 3.12 or later; a peer that does not install is skipped by the benchmark.
peers:
	-$(PYTHON) -m venv .venv-tensorflow && .venv-tensorflow/bin/pip install -q -e '.[bench,graphdef]' pytest hypothesis tensorflow-cpu grain array-record datasets 'numpy<2.6'
	-$(PYTHON) -m venv .venv-datarax && .venv-datarax/bin/pip install -q -e . 'datarax>=0.1.17'

$(VENV)/.has-%: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "jaxflow needs Python 3.11 or later: run make with PYTHON=python3.11")'
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q --no-compile -e '.[$*]' '$(JAX)'
	touch $@
