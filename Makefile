PYTHON ?= python3
BIN := .venv/bin
ENV := .venv/installed

.NOTPARALLEL:  # there is one guest
.PHONY: bench fuzz demo test test-windows lint lock protos e2e e2e-short

demo: $(ENV)
	$(BIN)/nri-topology demo

test: $(ENV)
	$(BIN)/pytest -q

.PHONY: test-apiserver
test-apiserver: $(ENV)
	$(BIN)/pytest -q -rs tests/apiserver

test-windows: $(ENV)
	tests/windows/run.sh

# These need root on Debian, and run in a QEMU guest: see lab/README.md. Each wait has its own bound.
E2E := $(BIN)/pytest --timeout=0 -v --durations=0 --durations-min=60

e2e_files = $(patsubst %,tests/e2e/test_%.py,$(1))
ON_CGROUPFS := --containerd 1.7 --driver cgroupfs -m "both_drivers or short"

# Each part boots a guest of its own, and takes under half an hour: `make e2e-pinning`.
E2E_PARTS := pinning fence platform quiet locality devices device-model defaults helm faults \
	kubelet kubelet-bound cgroupfs-1 cgroupfs-2 cgroupfs-3
E2E_pinning := $(call e2e_files,pinning affinity pod_specs scheduler)
E2E_fence := $(call e2e_files,fence node cri)
E2E_platform := $(call e2e_files,platform reports migration)
E2E_quiet := $(call e2e_files,quiet stalls mixed)
E2E_locality := $(call e2e_files,locality profiles)
E2E_devices := $(call e2e_files,devices)
E2E_device-model := $(call e2e_files,kubelet_devices)
E2E_defaults := $(call e2e_files,defaults)
E2E_helm := $(call e2e_files,helm)
E2E_faults := $(call e2e_files,faults measurements)
E2E_kubelet := $(call e2e_files,against_kubelet) -k default
E2E_kubelet-bound := $(call e2e_files,against_kubelet) -k bound
E2E_cgroupfs-1 := $(ON_CGROUPFS) $(call e2e_files,pinning fence node cri)
E2E_cgroupfs-2 := $(ON_CGROUPFS) $(call e2e_files,platform quiet stalls locality)
E2E_cgroupfs-3 := --containerd 2.1 --driver cgroupfs -m short tests/e2e

e2e: e2e-short $(addprefix e2e-,$(E2E_PARTS))

e2e-%: $(ENV)
	lab/lab build
	$(E2E) -rP $(or $(E2E_$*),$(error there is no such part; try one of $(E2E_PARTS)))

e2e-short: $(ENV)
	lab/lab build
	$(E2E) tests/e2e --containerd 1.7 --driver systemd -m short -x

lint: $(ENV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lock: $(ENV)
	$(BIN)/uv pip compile -q --universal --python-version 3.11 --no-header --no-annotate \
		pyproject.toml --group dev -o requirements/dev.txt
	$(BIN)/uv pip compile -q --universal --python-version 3.11 --no-header --no-annotate \
		pyproject.toml -c requirements/dev.txt -o requirements/run.txt

# BENCH="--quick --only latency" narrows it.
bench: $(ENV)
	$(BIN)/python -m bench $(BENCH)

FUZZ ?= frames cpulist annotations config windows
FUZZ_SECONDS ?= 30
fuzz: $(ENV)
	$(BIN)/pip install -q atheris==3.0.0
	for target in $(FUZZ); do $(BIN)/python -m fuzz $$target -max_total_time=$(FUZZ_SECONDS) || exit; done

# protos/ mirrors the package, so each module lands beside the code that uses it.
protos: $(ENV)
	$(BIN)/python -m grpc_tools.protoc -Iprotos --python_out=. --pyi_out=. $$(find protos -name '*.proto')

.PHONY: manifests test-packaging
manifests: $(ENV)
	$(BIN)/python deploy/generate.py

test-packaging: $(ENV)
	$(BIN)/pytest -q tests/packaging/check_installs.py

$(ENV): requirements/dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements/dev.txt
	$(BIN)/pip install -q --no-deps --no-build-isolation -e .
	touch $@
