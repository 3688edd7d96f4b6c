.PHONY: bench-zoo bench-torch-ops bench-check-speed

bench-zoo: setup ## What opcheck and check_op each catch in the zoo
	$(PYTHON) benchmarks/zoo.py

bench-torch-ops: setup ## torch's own ops through check_op
	$(PYTHON) benchmarks/torch_ops.py

bench-check-speed: setup ## The cost of check_op in opcheck calls
	$(PYTHON) benchmarks/check_speed.py
