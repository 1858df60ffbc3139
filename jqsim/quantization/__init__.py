"""Calibration, the trainable model, and freezing it."""
