"""Operators. Each stands once, with its options, checks, integer kernel and float surrogate."""
