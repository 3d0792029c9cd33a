# Each target sets up what it needs. CUDA is cu12, cu13, or "gpu" for whichever fits the driver, if any.
PYTHON ?= python3
CUDA ?= gpu
ARGS ?=

with = python=$$($(PYTHON) tools/environment.py $(1)) && PYTHONPATH=. "$$python"

.PHONY: demo test kernels fuzz lint benchmark info

demo:
	@$(call with,examples $(CUDA)) examples/dcgan.py $(ARGS)

test:
	@$(call with,test $(CUDA)) -m pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)
	@# These need the card to themselves. Status 5 says that ARGS selects none of them.
	@$(call with,test $(CUDA)) -m pytest $(ARGS) -m alone -n 0 -s || [ $$? -eq 5 ]

kernels:
	@$(call with,test $(CUDA)) -m pytest -n auto --all-architectures -k test_every_kernel_compiles tests/ops $(ARGS)

fuzz:
	@$(call with,test) tests/support/fuzz.py t7 $(ARGS)
	@$(call with,test) tests/support/fuzz.py native $(ARGS)

lint:
	@$(call with,lint test) -m ruff check .
	@$(call with,lint test) -m ruff format --check .
	@$(call with,lint test) -m mypy

benchmark:
	@$(call with,examples $(CUDA)) -m benchmarks $(ARGS)

info:
	@$(call with,examples $(CUDA)) -m pycudnn info
