PYTHON ?= python3
WORKERS ?= 4
BIN := .venv/bin
HARDWARE_PACKAGES = $(CURDIR)/build/hardware
INSTALLED := .venv/installed
PYTEST = env -u PYTHONDONTWRITEBYTECODE $(BIN)/pytest \
	--numprocesses $(WORKERS) --dist loadgroup --no-loadscope-reorder
NEED_A_BINARY := --ignore tests/kueue --ignore tests/karpenter --ignore tests/nvml \
	--ignore tests/controllers

.PHONY: demo test test-system lint test-node test-install test-limiter test-vendors test-hardware
.PHONY: test-unit test-slow test-cgroup-v2 test-selinux test-kueue test-karpenter test-nvml
.PHONY: test-controllers test-simulation format docs protos constraints compiled clean

demo: $(INSTALLED)
	@$(BIN)/gpuslice demo $(ARGS)

test: compiled
	$(PYTEST) -m 'not slow and not system' --ignore tests/vendors $(NEED_A_BINARY) $(ARGS)

test-system: compiled
	$(PYTEST) -m 'system and not slow' tests/install tests/benchmarks tests/commands $(ARGS)

test-unit test-slow: WORKERS = 3

test-unit: compiled
	$(PYTEST) -m 'not slow' --hypothesis-profile quick tests/unit $(ARGS)

test-slow: compiled
	$(PYTEST) -m slow $(NEED_A_BINARY) $(ARGS)

test-simulation: compiled
	$(BIN)/python -m tests.simulation --seeds 1000 --placements 1000 $(ARGS)

test-node: $(INSTALLED)
	$(BIN)/pytest tests/node $(ARGS)

# These two start a virtual machine if this one's kernel does not suit.
test-cgroup-v2: $(INSTALLED)
	$(BIN)/python -m tests.vm $(ARGS)

test-selinux: $(INSTALLED)
	$(BIN)/python -m tests.vm --selinux $(ARGS)

test-install: $(INSTALLED)
	$(BIN)/pytest tests/install $(ARGS)

test-limiter: $(INSTALLED)
	$(BIN)/pytest tests/limiter $(ARGS)

# KUEUE is the path of Kueue's binary, and KUEUE_SOURCE its checkout, if not the folder above bin/.
test-kueue: $(INSTALLED)
	KUEUE='$(KUEUE)' KUEUE_SOURCE='$(KUEUE_SOURCE)' $(BIN)/pytest tests/kueue $(ARGS)

# The same for Karpenter's kwok provider. It listens on every address, so it gets a network of its
# own, and the control plane is downloaded before that.
test-karpenter: $(INSTALLED)
	$(BIN)/python -c 'import asyncio, gpuslice_cli.localcluster.programs as p; asyncio.run(p.find_programs(None, print))'
	KARPENTER='$(KARPENTER)' KARPENTER_SOURCE='$(KARPENTER_SOURCE)' unshare --map-root-user --net \
		sh -c 'ip link set lo up && $(BIN)/pytest tests/karpenter $(ARGS)'

# The same for JobSet and LeaderWorkerSet.
test-controllers: $(INSTALLED)
	JOBSET='$(JOBSET)' JOBSET_SOURCE='$(JOBSET_SOURCE)' LWS='$(LWS)' LWS_SOURCE='$(LWS_SOURCE)' \
		$(BIN)/pytest tests/controllers $(ARGS)

# MOCK_NVML is pkg/gpu/mocknvml in a checkout of NVIDIA/k8s-test-infra, after make has run there.
test-nvml: $(INSTALLED)
	MOCK_NVML='$(MOCK_NVML)' $(BIN)/pytest tests/nvml $(ARGS)

test-vendors: $(INSTALLED)
	GPUSLICE_LARGE_DOWNLOADS=1 $(BIN)/pytest tests/vendors $(ARGS)

# With the machine's own Python, which has the GPU frameworks. What that lacks goes into build/.
test-hardware: export PYTHONPATH := $(if $(PYTHONPATH),$(PYTHONPATH):)$(HARDWARE_PACKAGES)
test-hardware: export GPUSLICE_HARDWARE = 1
test-hardware:
	-@$(PYTHON) -c 'import msgspec, pynvml, pytest' 2>/dev/null || $(PYTHON) -m pip install --quiet \
		--retries 0 --timeout 5 --target $(HARDWARE_PACKAGES) -c constraints.txt msgspec nvidia-ml-py pytest
	$(PYTHON) -m pytest tests/hardware --confcutdir tests/hardware -rPs $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: $(INSTALLED)
	$(BIN)/python -m tests.docs.generate

protos: $(INSTALLED)
	$(BIN)/python -m grpc_tools.protoc -I. --python_out=. --pyi_out=. nodeagent/kubelet/proto/*.proto

# Pins every dependency at its newest version.
constraints:
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip freeze --exclude-editable > constraints.txt

# The tests start hundreds of Pythons, and those on the test node cannot write bytecode.
compiled: $(INSTALLED)
	@$(BIN)/python -m compileall -q gpuslice gpuslice_cli extender nodeagent benchmarks tests

clean:
	rm -rf .venv build dist *.egg-info nodeagent/*/*.so

$(INSTALLED): pyproject.toml constraints.txt $(wildcard nodeagent/*/*.[ch])
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("gpuslice needs Python 3.11 or later: make PYTHON=python3.11")'
	@echo "Installing gpuslice and its Python packages into .venv (about a minute, once)"
	@$(PYTHON) -m venv .venv
	@$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@
