"""Config-driven training: data, built-in networks, the loop, and the run folder."""
