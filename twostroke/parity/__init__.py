"""Proves that a bundle's answers are torch's. docs/parity.md gives the method."""

from twostroke.parity.check import check
from twostroke.parity.report import Report

__all__ = ["Report", "check"]
