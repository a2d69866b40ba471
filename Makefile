PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
# Notebook kernels and Inductor's tools are looked up on PATH.
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: lab test test-quick lint notebooks screenshot sweep bench bench-quick bench-pretrained gpu-kit gpu-check
.PHONY: test-versions test-oldest test-newest test-newest-quick venv-oldest venv-newest test-rehearsal venv-rehearsal

# The root holds docs/, which the lessons link to.
lab: $(READY)
	$(BIN)/jupyter lab --allow-root --ServerApp.root_dir=. notebooks/01_quickstart.ipynb $(ARGS)

# Each process takes whole files, notebooks first since they are the longest. Idle OpenMP threads must not spin
# on the other's core.
JOBS ?= 2
SIDE_BY_SIDE := OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -n $(JOBS) --dist loadfile --no-loadscope-reorder
NBVAL := --nbval --nbval-current-env --nbval-sanitize-with notebooks/nbval.cfg
ALONE := timed or browser

test: $(READY)
	scripts/install_browser.sh $(BIN)/python
	$(SIDE_BY_SIDE) $(NBVAL) -m "not ($(ALONE))" notebooks tests $(ARGS)
	$(BIN)/pytest -m "$(ALONE)" tests $(ARGS)

test-quick: $(READY)
	$(SIDE_BY_SIDE) -m "not (slow or $(ALONE))" tests $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

notebooks: $(READY)
	$(BIN)/python scripts/refresh_notebooks.py

screenshot: $(READY)
	scripts/install_browser.sh $(BIN)/python
	$(BIN)/python scripts/screenshot.py

sweep: $(READY)
	$(BIN)/python -m benchmarks.sweep $(ARGS)

bench: $(READY)
	$(BIN)/python -m benchmarks.side_by_side $(ARGS)

bench-quick: $(READY)
	$(BIN)/python -m benchmarks.side_by_side --quick

bench-pretrained: $(READY)
	$(BIN)/python -m benchmarks.pretrained $(ARGS)

gpu-kit:
	$(PYTHON) -m benchmarks.gpu_kit $(ARGS)

# It installs nothing, so that it runs on a machine without a network, beside the torch that is there.
gpu-check:
	$(if $(wildcard $(READY)),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check $(ARGS)

VERSIONS_oldest := torch==2.11.0 'transformers==5.17.*'
VERSIONS_newest := --upgrade -r requirements-newest.txt
# On Linux, the package index has the CUDA build.
VERSIONS_rehearsal := torch==2.14.1

test-versions: test-oldest test-newest

test-oldest test-newest: test-%: venv-%
	.venv-$*/bin/pytest tests/runtime tests/monitoring tests/shipping $(ARGS)

# For CI: what leans most on torch's private API.
test-newest-quick: venv-newest
	OMP_WAIT_POLICY=PASSIVE .venv-newest/bin/pytest -n $(JOBS) --dist loadfile \
		tests/runtime/linking tests/runtime/compiling tests/runtime/test_fallback.py tests/runtime/test_status.py \
		tests/runtime/test_training.py tests/shipping/test_edited_code.py $(ARGS)

test-rehearsal: venv-rehearsal
	.venv-rehearsal/bin/python -c "import torch; assert torch.backends.cuda.is_built(), 'This torch has no CUDA.'"
	OMP_WAIT_POLICY=PASSIVE .venv-rehearsal/bin/pytest tests/rehearsal $(ARGS)

venv-oldest venv-newest venv-rehearsal: venv-%:
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install $(VERSIONS_$*) -e '.[thunder,onnxruntime]' pytest pytest-xdist hypothesis accelerate peft diffusers
	.venv-$*/bin/python -c "import torch, transformers; print(torch.__version__, transformers.__version__)"

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt -e '.[lab,thunder,onnxruntime,ray,dev]'
	touch $@
