.PHONY: test-callers docs-picture

test-callers: setup ## Published projects' calls, and transformers' own DiNAT, on this package
	$(PYTHON) -m pip install --quiet -r requirements/api-extra.txt
	$(PYTHON) -m pytest tests/callers

docs-picture: setup ## Draw docs/windows.svg again
	$(PYTHON) docs/draw_windows.py
