PYTHON ?= python3
BIN := .venv/bin
# The oldest generator that pyproject.toml admits: its stubs load under every later protobuf.
GRPC_TOOLS := grpcio-tools==1.71.2
PROTOC := .venv-protoc/bin/python -m grpc_tools.protoc -I protos protos/rewardhub/v1/reward.proto

.PHONY: install test pytest test-gpu lint demo stubs

install: .venv/installed

test: lint pytest

# The tests' processes share two cores, so no thread may spin. In the files' own order, the slow ones do not come last.
pytest: .venv/installed
	CUDA_VISIBLE_DEVICES= OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder

test-gpu: .venv/installed
	HF_HUB_OFFLINE=1 $(BIN)/pytest tests/test_gpu.py

lint: .venv/installed .venv-protoc/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint protos
	$(BIN)/buf breaking protos --against tests/released/v1/descriptor.binpb
	@rm -rf build/stubs && mkdir -p build/stubs
	$(PROTOC) --python_out=build/stubs --pyi_out=build/stubs --grpc_python_out=build/stubs
	@diff -r -x '__*' build/stubs/rewardhub/v1 rewardhub/v1 || { echo "The stubs are stale: run make stubs."; exit 1; }

demo: .venv/installed
	$(BIN)/rewardhub demo --out runs/demo-$$(date +%Y%m%d-%H%M%S)

stubs: .venv-protoc/installed
	$(PROTOC) --python_out=. --pyi_out=. --grpc_python_out=.

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

# Apart from .venv, because the generator holds protobuf back.
.venv-protoc/installed: Makefile
	$(PYTHON) -m venv .venv-protoc
	.venv-protoc/bin/pip install --quiet $(GRPC_TOOLS)
	touch $@
