"""Rewrites of the traced graph that make it faster and leave its answers alone."""
