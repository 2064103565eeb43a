PYTHON ?= $(shell for p in python3 python3.12 python3.11; do \
	$$p -c 'import sys; sys.exit(sys.version_info[:2] not in ((3, 11), (3, 12)))' 2>/dev/null \
	&& echo $$p && break; done)
BIN := .venv/bin
REPORT ?= gpu-report.json
READY := .venv/.installed

.PHONY: demo test lint test-simulated-gpu test-gpu gpu-wheels

demo: $(READY)
	$(BIN)/python examples/demo.py triton_repo

# The kernels' own tests run with threads; the rest go faster as two processes of one.
test: lint test-simulated-gpu
	$(BIN)/pytest tests/runtimes/pytorch
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --ignore tests/runtimes/pytorch

test-simulated-gpu: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest -p tests.simulated_gpu.plugin -n 2 --dist loadfile tests/gpu tests/simulated_gpu

# For a GPU host: uses its own Python and installs nothing in it. Needs no network.
test-gpu:
	if [ -d .whl ]; then $(PYTHON) -m pip install -q --no-index --no-deps --upgrade --target .whl/site .whl/*.whl; fi
	PYTHONPATH=.:.whl/site$${PYTHONPATH:+:$$PYTHONPATH} timeout -s KILL 470 \
		$(PYTHON) -m sv_backend bench --gpu --checks tests/gpu --output $(REPORT)

# Run where there is a network, for a GPU host with Python 3.12 that lacks these.
gpu-wheels:
	$(PYTHON) -m pip download -q -c constraints.txt --dest .whl --only-binary=:all: \
		--python-version 3.12 --platform manylinux2014_x86_64 --platform manylinux_2_31_x86_64 pydantic llguidance

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(READY): pyproject.toml constraints.txt
	@test -n "$(PYTHON)" || { echo "Python 3.11 or 3.12 is needed: make PYTHON=/path/to/python"; exit 1; }
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt -e '.[triton,rtx,dev]'
	touch $@
