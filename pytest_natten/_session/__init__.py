"""The pytest side of the conformance checks."""
