"""Passes that take a float model to operators and types that a target runs."""
