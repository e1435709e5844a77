PYTHON ?= python3
WHEEL_PYTHON ?= 3.12
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint requirements/constraints.txt
# Without cached bytecode, each process that a test starts compiles the whole package again.
unexport PYTHONDONTWRITEBYTECODE
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist worksteal
XLA_PYTEST := OMP_NUM_THREADS=1 PJRT_DEVICE=CPU TPU_SKIP_MDS_QUERY=1 \
	.venv-xla/bin/python -m pytest --numprocesses 2 --dist loadfile tests/backends/xla

.PHONY: demo test test-xla test-full .venv-xla lint docs reference bench gpu wheels

demo: .venv/.installed
	$(BIN)/python tools/demo.py

test: .venv/.installed-dev
	$(PYTEST)

test-xla: .venv-xla
	$(XLA_PYTEST)

test-full: .venv/.installed-dev .venv-xla
	$(PYTEST) -m ""
	$(XLA_PYTEST) -m ""

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Writes site/index.html. Any warning, such as a broken link, fails the build.
docs: .venv/.installed-dev
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --doctree-dir build/doctrees docs site

reference: .venv/.installed
	$(BIN)/python -m megatron.config.reference
	$(BIN)/python -m megatron.commands.reference

bench: .venv/.installed .venv-peers/.installed
	$(BIN)/python benchmarks/peers.py --peer-python .venv-peers/bin/python $(ARGS)

# Installs nothing, so that it works on a GPU host with no network.
gpu:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) benchmarks/gpu.py \
		$(addprefix --peer-python ,$(wildcard .venv-peers/bin/python)) $(ARGS)

# For that host: what PyTorch images tend to lack, the two peers that need no build, and fla-core.
DOWNLOAD := $(PYTHON) -m pip download --quiet --constraint requirements/constraints.txt --dest .whl \
	--only-binary :all: --python-version $(WHEEL_PYTHON) \
	$(foreach tag,_2_28 _2_24 _2_17 2014,--platform manylinux$(tag)_x86_64)
wheels:
	rm -rf .whl
	$(DOWNLOAD) pydantic backports.zstd orjson
	$(DOWNLOAD) --no-deps 'liger-kernel>=0.8.7' 'megatron-core>=0.16,<0.17' 'fla-core>=0.6.2' einops

.venv-peers/.installed: requirements/peers.txt requirements/constraints.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet --constraint requirements/constraints.txt --requirement $<
	touch $@

# conda-forge's PyTorch for CPUs is a fifth of the size of pip's, which brings CUDA along.
.venv-xla: .venv-xla/.installed
.venv-xla/.installed: setup.py $(addprefix requirements/,requirements.txt requirements-xla.txt constraints.txt)
	test -x .venv-xla/bin/python || { command -v micromamba >/dev/null && \
		micromamba create --yes --quiet --prefix "$(CURDIR)/.venv-xla" --channel conda-forge \
			python=3.11 pip 'pytorch=2.9.1=cpu_generic*'; } || $(PYTHON) -m venv --clear .venv-xla
	grep -v '^torch==' requirements/constraints.txt > .venv-xla/constraints.txt
	.venv-xla/bin/python -m pip install --quiet --constraint .venv-xla/constraints.txt \
		--editable '.[xla]' hypothesis psutil pytest pytest-xdist
	touch $@

.venv/.installed: setup.py requirements/requirements.txt requirements/constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

.venv/.installed-dev: .venv/.installed $(wildcard requirements/*.txt)
	$(PIP) --requirement requirements/development.txt
	touch $@
