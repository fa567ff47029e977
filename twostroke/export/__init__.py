"""Loads a model, traces it and lowers it for a target. Needs the `export` extra."""

from twostroke.pipeline import export_model, export_module

__all__ = ["export_model", "export_module"]
