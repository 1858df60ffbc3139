"""The float model that a config names: a built-in network or the user's own, and its stored weights."""
