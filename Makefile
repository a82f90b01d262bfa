PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
DEMO ?= demo
DATA ?= ../shared/data
BENCH ?= build/bench
DEVICE ?= cuda
DEMO_STUDY := --participants 36 --sites 2 --site-prevalence 0.3 --site-age 5 --disease-atrophy 0.25
# The Dockerfile's target, `app` or `fsl`, and what is built of it.
export TARGET ?= app
export IMAGE ?= bids-cad:$(if $(filter app,$(TARGET)),latest,$(TARGET))
export SIF ?= $(CURDIR)/build/bids-cad-$(TARGET).sif
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint requirements.lock --editable
# Modules are compiled as they are first used. If that were not kept, each process would take seconds to start.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-quick test-faults test-install test-slurm test-fsl test-gpu image container lint bench bench-gpu lock clean boutiques.json

install: $(VENV)/.run

demo: $(VENV)/.run
	$(BIN)/bids-cad-simulate $(DEMO)/bids $(DEMO_STUDY)
	$(BIN)/bids-cad $(DEMO)/bids $(DEMO)/out group --overwrite --confounds age sex --individual-reports 003
	@printf '\nThe same scans with a sham diagnosis, which is only old age. Age is left out of --confounds.\n'
	awk '{print $$1 "," (NR == 1 ? "sham" : $$4 > 68 ? "patient" : "control")}' $(DEMO)/bids/participants.tsv > $(DEMO)/sham.csv
	$(BIN)/bids-cad $(DEMO)/bids $(DEMO)/out group --overwrite --analysis sham --phenotype $(DEMO)/sham.csv --target sham \
		--confounds sex --models ridge --repeats 5

test: $(VENV)/.test
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

test-quick: $(VENV)/.test
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile -m "not slow"

test-faults test-install: test-%: $(VENV)/.test
	$(BIN)/python -m pytest tests/system/test_$*.py

test-slurm: $(VENV)/.test
	tools/with_slurm.sh $(BIN)/python -m pytest tests/system/test_slurm.py

# DEVICE=cpu rehearses this target and bench-gpu. OPTIONS go to pytest, or to the benchmark.
test-gpu: $(VENV)/.test
	DEVICE=$(DEVICE) $(BIN)/python -u -m pytest --verbose --capture=no tests/system/test_cuda.py $(OPTIONS)

test-fsl:
	tools/build_container.sh fsl-tests bids-cad:fsl-tests

image:
	tools/build_container.sh $(TARGET) $(IMAGE) "$(SIF)"

container: image $(VENV)/.test
	$(BIN)/python -m pytest tests/system/test_container.py

boutiques.json: $(VENV)/.run
	$(BIN)/python tools/describe_boutiques.py > $@

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python tools/describe_boutiques.py | diff boutiques.json -
	$(BIN)/bosh validate boutiques.json
	$(BIN)/check-jsonschema --builtin-schema vendor.circle-ci .circleci/config.yml

# neuroHarmonize asks for an old NumPy, and works with ours.
bench: $(VENV)/.bench
	$(BIN)/python -m pip install --quiet --no-deps neuroCombat neuroHarmonize
	PYTHONPATH=benchmarks $(BIN)/python -m speed "$(DATA)" "$(BENCH)" $(if $(ONLY),--only $(ONLY))

bench-gpu: $(VENV)/.run
	$(BIN)/python benchmarks/gpu_speed.py "$(DATA)" --device $(DEVICE) $(OPTIONS)

# Needs uv. To move a version, change it in requirements.lock, or delete its line.
lock:
	uv pip compile setup.cfg --all-extras --universal --python-version $$(cat .python-version) --no-annotate \
		--custom-compile-command 'make lock' --quiet --output-file requirements.lock

clean:
	rm -rf $(VENV) $(DEMO) build

$(VENV)/.run: setup.cfg requirements.lock
	$(PYTHON) -m venv $(VENV)
	@echo "Installing into $(VENV), which takes a minute or more."
	$(INSTALL) .
	touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.bench: $(VENV)/.%: $(VENV)/.run
	$(INSTALL) '.[$*]'
	touch $@
