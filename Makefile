PYTHON ?= python3
BIN := .venv/bin
# Python compiles only the modules that are used, which is much quicker than pip compiling all.
INSTALL := $(BIN)/pip install -q --no-compile
# As root, this gives a suite a PID namespace and a capped cgroup, which end when make does.
CONFINE := exec setpriv --pdeathsig=TERM $(BIN)/python -m tests.testbed.confinement
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo check test test-v2 lint bench simulation chaos fuzz parts pins protos reference
.PHONY: release publish images bundle portability check-arm64 test-pythons

demo: .venv/installed
	@scripts/demo $(BIN)/mps-agent

# Lint and the quick tests. They need neither root nor anything that `make parts` fetches.
check: lint
	$(BIN)/pytest -q -n 2 -m 'not slow' $(ARGS)

# Most tests wait on real deadlines, so there are more workers than cores. Many more would starve pods.
test: parts .venv/installed-dev .venv/installed-uv
	$(CONFINE) $(BIN)/pytest -n 5 --dist loadgroup --no-loadscope-reorder -m 'not v2' $(ARGS)

# These boot an emulated node, which is too slow for every run.
test-v2: parts .venv/installed-dev
	$(CONFINE) $(BIN)/pytest tests/v2 $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

simulation: .venv/installed-dev
	$(BIN)/python -m tests.simulation $(ARGS)

bench: .venv/installed-dev parts
	$(BIN)/python -m tests.benchmarks $(ARGS)

chaos: .venv/installed-dev parts
	$(BIN)/python -m tests.chaos $(ARGS)

# Only this target needs atheris, which has no wheel for every platform.
fuzz: .venv/installed-dev
	$(INSTALL) 'atheris>=3,<4'
	$(BIN)/python -m tests.fuzz $(ARGS)

# For a GPU node without a network: make bundle PYTHON_VERSION=3.12 ARCH=arm64
bundle: .venv/installed-uv
	$(BIN)/python scripts/bundle.py $(if $(PYTHON_VERSION),--python $(PYTHON_VERSION)) $(if $(ARCH),--arch $(ARCH))

# make release REGISTRY=registry.example.com/team, and then the same with publish
release: .venv/installed-uv
	scripts/release build

publish:
	scripts/release publish

portability: test-pythons check-arm64

# The image's Python, and the newest release.
test-pythons: test-python-3.12 test-python-newest

test-python-%: .venv/installed-uv
	scripts/test-python $* $(ARGS)

# Every package that the image installs must have an arm64 wheel at its pinned version.
check-arm64: .venv/installed-uv
	$(BIN)/python scripts/bundle.py --python 3.12 --arch arm64 --resolve-only

parts:
	@PYTHON=$(PYTHON) scripts/install-packages
	@scripts/fetch-parts

images: parts .venv/installed-dev
	$(BIN)/python -m tests.testbed.images

reference: .venv/installed
	$(BIN)/python scripts/reference.py

protos: .venv/installed-dev
	$(BIN)/python -m grpc_tools.protoc -I . --python_out=. --pyi_out=. mps_agent/k8s/protos/*.proto

# Moves every pin to the newest release that pyproject.toml allows.
pins:
	rm -rf build/pins && $(PYTHON) -m venv build/pins
	build/pins/bin/pip install -q '.[dev]'
	build/pins/bin/pip freeze --exclude mps-agent >constraints.txt

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) -c constraints.txt -e .
	@touch $@

.venv/installed-uv: .venv/installed
	$(INSTALL) 'uv>=0.9,<1'
	@touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) -c constraints.txt -e '.[dev]'
	@touch $@
