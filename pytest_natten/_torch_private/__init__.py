"""Every use of a private torch API in `pytest_natten` sits in this package."""
