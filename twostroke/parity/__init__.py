"""Proves that a bundle's answers are torch's. docs/parity.md gives the method."""

from typing import Any

from twostroke.deploy import check_parity as check
from twostroke.parity.figures import Figures, compare
from twostroke.parity.report import Report

__all__ = ["Figures", "Report", "assert_parity", "check", "compare"]


def assert_parity(*arguments: Any, **options: Any) -> Report:
    """As `check`, for a test: it raises AssertionError with the report."""
    __tracebackhide__ = True
    if not (report := check(*arguments, **options)).passed:
        raise AssertionError(str(report))
    return report
