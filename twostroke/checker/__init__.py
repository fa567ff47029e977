"""Runs a bundle beside torch, measures the difference and finds where it starts."""
