"""The `natten` entry point."""

pytest_plugins = ["pytest_natten.gates.plugin"]
