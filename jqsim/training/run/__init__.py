"""One run: its stages, the training loop, checkpoints, the run folder and the export."""
