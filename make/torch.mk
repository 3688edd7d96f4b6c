.PHONY: test-torch

test-torch: ## The main job and the plugin's tests on another torch: make test-torch TORCH=2.9.1
	@test -n "$(TORCH)" || { echo "Name a release, as in: make test-torch TORCH=2.9.1"; exit 2; }
	$(MAKE) build/torch-$(TORCH)/.package VENV=build/torch-$(TORCH) TORCH_REQUIREMENT=torch==$(TORCH)
	@# First beside the Triton that this torch brings, which the next step replaces with ours.
	OMP_NUM_THREADS=1 build/torch-$(TORCH)/bin/python -m pytest -p natten -q fixtures/downstream --natten-ops=mylib
	$(MAKE) check test VENV=build/torch-$(TORCH) TORCH_REQUIREMENT=torch==$(TORCH) \
	  TESTS="tests/plugin tests/session tests/meters tests/zoo"
