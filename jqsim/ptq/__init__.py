"""Post-training methods, one in each file, and `jq.refine`, which runs them. Each takes a plan, a state and rows."""
