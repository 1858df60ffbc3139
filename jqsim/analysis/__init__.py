"""Describe a model layer by layer, and find where two runtimes give different results."""
