"""Graphs, and the float model that every source produces."""
