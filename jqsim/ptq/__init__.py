"""Post-training methods, one in each file. Each takes `(plan, state, batches)` and returns a new plan and state."""
