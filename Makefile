PYTHON ?= python3
OLDEST_PYTHON ?= python3.10
DEVICE ?= cuda
MODEL := distilbert/distilbert-base-uncased-finetuned-sst-2-english
BIN := .venv/bin
GPU_BIN := .venv-gpu/bin
VISION_BIN := .venv-vision/bin
FLOORS_BIN := .venv-floors/bin
# Compiling every module would double the install's time. Those in use are cached on first import.
PINNED := --quiet --no-compile --constraint constraints.txt
# uv installs several times as fast as pip, but does not read pip's settings. So pip fetches torch,
# of which a machine may keep a build without CUDA, and takes over where uv reaches no index.
install = $(BIN)/uv pip install --quiet --python $(1)/bin/python $(2) \
	|| $(1)/bin/pip install --quiet --no-compile $(2)
COMMA := ,
unexport PYTHONDONTWRITEBYTECODE
DEVICE_EXTRAS := audio,images,parquet,report,serve,xlsx
EXTRAS := $(DEVICE_EXTRAS),export,dev
DEVICE_TESTS := audio bench bundle calibration cli decisions fit/test_novelty.py monitor pack \
	released runtime serve tables uncertainty
WEB_MODULES := export/web/node_modules/.package-lock.json
ifeq ($(shell uname -sm),Linux x86_64)
GPU_WHEEL := build/gpu-wheel/installed
endif

.PHONY: test test-quick lint demo test-rest test-slow test-vision test-web test-floors test-gpu clean

# mypy takes one core for most of a minute, so the tests start beside it.
test: .venv/installed
	$(MAKE) --no-print-directory -j2 lint test-quick

# Each worker has a core, so more threads would only fight over them.
test-quick: .venv/installed $(GPU_WHEEL) $(if $(shell command -v npm),$(WEB_MODULES))
	OMP_NUM_THREADS=1 EDGEUQ_GPU_WHEEL=$(CURDIR)/build/gpu-wheel \
		$(BIN)/pytest -q -n auto --dist loadfile -m "not slow"

# All that `make test` leaves out, but for a GPU.
test-rest: test-slow test-vision test-web test-floors

test-slow: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --dist loadfile -m slow

test-vision: .venv-vision/installed
	$(VISION_BIN)/pytest -q tests/export/in_vision_environment.py

# What a device runs, on the oldest Python and the oldest release of each dependency.
test-floors: export EDGEUQ_EXPORTS := $(CURDIR)/build/exports
test-floors: .venv/installed .venv-floors/installed
	rm -rf build/exports && mkdir -p build/exports
	$(BIN)/pytest -q tests/floors/exporting.py
	EDGEUQ_GPU_WHEEL= $(FLOORS_BIN)/python -m pytest -q -p tests.floors.device -m "not slow" \
		$(addprefix tests/,$(DEVICE_TESTS))

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: .venv/installed
	@$(BIN)/python examples/demo.py

# The example page in headless Chromium, against Python. Needs Node.js, and chromium or $CHROMIUM.
test-web: .venv/installed $(WEB_MODULES)
	$(BIN)/pytest -q tests/pack/in_browser.py

$(WEB_MODULES): export/web/package-lock.json
	cd export/web && npm ci --ignore-scripts --no-audit --no-fund

# Parity with the CPU, then latency. For a GPU without CUDA: make test-gpu DEVICE=webgpu
test-gpu: .venv-gpu/$(DEVICE)-installed
	EDGEUQ_GPU=$(DEVICE) EDGEUQ_MAY_SKIP= $(GPU_BIN)/pytest -q -m gpu
	mkdir -p demo
	$(GPU_BIN)/edgeuq export $(MODEL) -o demo/gpu-fp32.edgeuq --force
	$(GPU_BIN)/edgeuq export $(MODEL) -o demo/gpu-fp16.edgeuq --force \
		--precision fp16 --example examples/reviews.csv
	$(GPU_BIN)/edgeuq bench examples/reviews.csv -b demo/gpu-fp32.edgeuq -b demo/gpu-fp16.edgeuq \
		--device cpu --device $(DEVICE) -o demo/gpu.json

.venv/installed: pyproject.toml constraints.txt tests/references.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install $(PINNED) --no-deps uv torch
	$(call install,.venv,--constraint constraints.txt --editable ".[cpu$(COMMA)$(EXTRAS)]")
	$(call install,.venv,--no-deps --requirement tests/references.txt)
	touch $@

# Each lower bound in pyproject.toml becomes a pin. The packages named last are the tests' own.
.venv-floors/installed: pyproject.toml | .venv/installed
	$(OLDEST_PYTHON) -m venv --clear .venv-floors
	grep -oE '"[a-z0-9-]+>=[0-9.]+' pyproject.toml | grep -v setuptools | sed 's/"//; s/>=/==/' \
		> .venv-floors/floors.txt
	$(call install,.venv-floors,--constraint .venv-floors/floors.txt \
		--editable ".[cpu$(COMMA)$(DEVICE_EXTRAS)]" hypothesis mapie onnx onnx-ir pandas pytest)
	touch $@

# The CPU and GPU wheels of ONNX Runtime cannot share an environment.
.venv-gpu/$(DEVICE)-installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv --clear .venv-gpu
	$(GPU_BIN)/pip install $(PINNED) --editable \
		".[$(if $(filter cuda% tensorrt%,$(DEVICE)),cuda,cpu),$(EXTRAS)]"
	touch $@

# torchvision, and so timm, needs a newer torch than constraints.txt names.
.venv-vision/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv --clear .venv-vision
	grep -v '^torch==' constraints.txt > .venv-vision/constraints.txt
	$(VISION_BIN)/pip install --quiet --no-compile --constraint .venv-vision/constraints.txt \
		torch==2.14.1 torchvision==0.29.1 timm==1.0.32 pytest --editable ".[cpu,export,images]"
	touch $@

# Without a GPU, this wheel falls back to the CPU in silence, which the tests must see refused.
build/gpu-wheel/installed: constraints.txt | .venv/installed
	rm -rf $(@D)
	$(call install,.venv,--constraint constraints.txt --no-deps --target $(@D) onnxruntime-gpu)
	touch $@

clean:
	rm -rf .venv .venv-floors .venv-gpu .venv-vision build demo export/web/node_modules
