"""Options, hooks and fixtures of the gates and meters."""
