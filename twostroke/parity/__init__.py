"""Proves that a bundle's answers are torch's. docs/parity.md gives the method."""

from twostroke.deploy import check_parity as check
from twostroke.parity.report import Report

__all__ = ["Report", "check"]
