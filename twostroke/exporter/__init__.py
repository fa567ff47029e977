"""Loads a model, traces it and lowers it for a target. Needs the `export` extra."""
