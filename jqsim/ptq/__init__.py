"""Post-training methods, one in each file."""
