# Each target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet torch==2.13.0
PYTEST := $(BIN)/pytest -q
PEERS := $(patsubst tests/peers/%/,%,$(sort $(dir $(wildcard tests/peers/*/test_*.py))))
# These ask for NumPy 1, and for other builds of Open3D and OpenCV than the tests use.
OPENMMLAB := mmcv-lite==2.1.0 mmengine==0.10.7 mmdet==3.3.0 mmdet3d==1.4.0 nuscenes-devkit==1.2.0 lyft-dataset-sdk==0.0.8
UV := $(BIN)/uv --quiet
FLOORS := $(VENV)-floors
FLOOR_TESTS := frameworks/test_suite.py nn/test_layers.py compat/test_spconv.py compat/test_mmcv_points.py \
	cli/test_files.py cli/test_register.py cli/test_train.py voxel/test_pooling.py registration/test_graph.py \
	io/test_arrays.py io/test_las.py io/test_pcd.py io/test_stations.py segmentation/test_model_file.py test_cloud.py \
	runtime/test_torch_internals.py primitives/test_tiles.py

.PHONY: demo test lint test-slow test-gpu-targets test-peers test-bounds test-wheel test-floors bench docs

demo: $(VENV)/.demo
	$(BIN)/voxloom demo

test: lint
	$(PYTEST) -n 2 --dist loadfile -m "not slow"

test-slow: $(VENV)/.dev
	$(PYTEST) -n 2 --dist loadfile -m slow

# Compiles, for every kind of GPU, the Triton kernels that the tests launch in the interpreter.
test-gpu-targets: $(VENV)/.dev
	rm -f $(VENV)/launches.jsonl
	VOXLOOM_LAUNCH_LOG=$(abspath $(VENV))/launches.jsonl $(PYTEST) -n 2 --dist loadfile -k triton
	$(BIN)/python tools/compile_kernels.py $(VENV)/launches.jsonl --most 1 --target all

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/codespell
	$(BIN)/mypy
	$(BIN)/lint-imports

# Frameworks clash in one process, so each peer gets its own.
test-peers: $(VENV)/.peers
	for peer in $(PEERS); do $(PYTEST) tests/peers/$$peer || exit; done

test-bounds: $(VENV)/.dev
	NUMBA_BOUNDSCHECK=1 $(PYTEST) -n 2 --dist loadfile -k "not triton" \
		tests/primitives tests/sparse tests/voxel tests/neighbors tests/registration tests/nn tests/compat \
		tests/keys tests/boxes tests/segments tests/frameworks/test_every_operator.py

test-wheel: $(VENV)/.dev
	$(PYTEST) tests/installation

# PyTorch 2.5 brings an older Triton than the GPU kernels need. Where pyenv keeps Python 3.10, the variable selects it.
test-floors: $(BIN)/uv
	PYENV_VERSION=3.10 $(UV) venv --clear --python 3.10 $(FLOORS)
	$(UV) pip compile --python $(FLOORS) --resolution lowest-direct --upgrade pyproject.toml \
		--extra torch --extra e57 --extra dask --output-file $(FLOORS)/lowest.txt
	$(UV) pip install --python $(FLOORS) -r $(FLOORS)/lowest.txt -e . hypothesis pytest-timeout pytest-xdist scipy shapely
	$(UV) pip install --python $(FLOORS) --no-deps triton==3.6.0
	VOXLOOM_DATA= $(FLOORS)/bin/pytest -q -n 2 --dist loadfile -k "not triton and not doctor_compiles" \
		$(addprefix tests/,$(FLOOR_TESTS))

bench: $(VENV)/.peers
	$(BIN)/python -m benchmarks --save
	$(BIN)/python -m benchmarks.report

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(BIN)/uv: | $(BIN)/pip
	$(BIN)/pip install --quiet uv

$(VENV)/.demo: pyproject.toml | $(BIN)/pip
	$(INSTALL) -e ".[torch]"
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(INSTALL) -e ".[torch,dask,e57,onnx,dev]"
	touch $@

$(VENV)/.peers: $(VENV)/.dev
	$(INSTALL) -e ".[torch,dask,e57,onnx,dev,peers]"
	$(BIN)/pip install --quiet --no-deps $(OPENMMLAB)
	touch $@
