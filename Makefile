PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: demo test lint install

install: $(READY)

$(READY): setup.py $(wildcard jaxdata/host/kernels/*)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[train,hdf5,tables,kmeans,dev]'
	touch $@

demo: $(READY)
	$(BIN)/python scripts/make_extra.py --data=sample --out=build/demo/extra.npz --overwrite
	$(BIN)/python scripts/train.py --data=sample --extra=build/demo/extra.npz
	$(BIN)/jaxdata bench --data=sample --seconds=1

test: $(READY)
	$(BIN)/python -m pytest --quiet --numprocesses=auto --maxprocesses=4 --dist=worksteal

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
