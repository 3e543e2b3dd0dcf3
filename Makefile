PYTHON ?= python3
DEVICE ?= cuda
MODEL := distilbert/distilbert-base-uncased-finetuned-sst-2-english
BIN := .venv/bin
GPU_BIN := .venv-gpu/bin
VISION_BIN := .venv-vision/bin
# Compiling every module would double the install's time. Those in use are cached on first import.
PINNED := --quiet --no-compile --constraint constraints.txt
unexport PYTHONDONTWRITEBYTECODE
EXTRAS := audio,export,images,parquet,report,xlsx,dev
ifeq ($(shell uname -sm),Linux x86_64)
GPU_WHEEL := build/gpu-wheel/installed
endif

.PHONY: test test-quick lint demo test-slow test-web test-gpu clean

# mypy takes one core for over a minute, so the tests start beside it.
test: .venv/installed
	$(MAKE) --no-print-directory -j2 lint test-quick

# Each worker has a core, so more threads would only fight over them.
test-quick: .venv/installed $(GPU_WHEEL)
	OMP_NUM_THREADS=1 EDGEUQ_GPU_WHEEL=$(CURDIR)/build/gpu-wheel \
		$(BIN)/pytest -q -n auto --dist loadfile -m "not slow"

test-slow: .venv/installed .venv-vision/installed
	$(BIN)/pytest -q -m slow
	$(VISION_BIN)/pytest -q tests/export/in_vision_environment.py

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: demo/sst2.edgeuq
	$(BIN)/edgeuq score examples/reviews.csv -b $< --method mc --k 20
	$(BIN)/edgeuq bench examples/reviews.csv -b $< -o demo/results.json
	$(BIN)/edgeuq report demo/results.json -o demo/report.html

demo/sst2.edgeuq: | .venv/installed
	mkdir -p demo
	$(BIN)/edgeuq export $(MODEL) -o $@

# The example page in headless Chromium, against Python. Needs Node.js, and chromium or $CHROMIUM.
test-web: .venv/installed export/web/node_modules/.package-lock.json
	$(BIN)/pytest -q tests/pack/in_browser.py

export/web/node_modules/.package-lock.json: export/web/package-lock.json
	cd export/web && npm ci --ignore-scripts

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
	$(BIN)/pip install $(PINNED) --editable ".[cpu,$(EXTRAS)]"
	$(BIN)/pip install --quiet --no-compile --no-deps --requirement tests/references.txt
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
	$(BIN)/pip install $(PINNED) --upgrade --no-deps --target $(@D) onnxruntime-gpu
	touch $@

clean:
	rm -rf .venv .venv-gpu .venv-vision build demo export/web/node_modules
