"""Runs bundles. Imports neither torch nor transformers."""
