"""The graph, its checks, the one interpreter, and the frozen model."""
