PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
PARSERS := snn uai alist frames rig recording axion hdf5 lava_dl table
SECONDS ?= 180
CIFAR100 ?= cifar100
MINUTES ?= 9

.PHONY: install demo test lint docs reference fuzz fuzz-parsers fuzz-board bench gpu

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	# Sinabs asks for an older NIR than we do, and works with ours. NeuroBench asks for data readers that we do not need.
	# Only the tests use the two.
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --no-deps sinabs neurobench
	touch $@

demo: install
	$(BIN)/spikerig demo --out runs/demo --overwrite

test: install
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/mkdocs build --strict

reference: install
	$(BIN)/python docs/tools/reference.py

fuzz: install
	SPIKERIG_FUZZ=1000 $(BIN)/python -m pytest tests/sim/test_random_networks.py tests/targets/test_c.py tests/targets/test_qemu.py -k 'agree' --capture=no

fuzz-parsers: install
	$(BIN)/python -m pip install --quiet atheris
	for name in $(PARSERS); do $(BIN)/python tests/parsers.py $$name -max_total_time=$(SECONDS) || exit; done

fuzz-board: install
	$(BIN)/python tests/board_fuzzing.py -max_total_time=$(SECONDS)

bench: install
	# Without its dependencies, OpenVINO comes without its telemetry.
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --no-deps openvino
	for name in inference beside_openvino imported recurrent training sequences boards cuba pool xor fast_paths commands scaling closed_loop local_step; do $(BIN)/python benchmarks/$$name.py || exit; done

gpu: install
	$(BIN)/python -c 'import torch; assert torch.cuda.is_available(), "torch finds no GPU"'
	$(BIN)/python benchmarks/gpu.py --data $(CIFAR100) --minutes $(MINUTES)
