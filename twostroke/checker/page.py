"""A report as one HTML page that needs no other file and runs no script."""

import math
from importlib import resources

import jinja2

from twostroke.checker.report import Report

# The bars' range, in powers of ten.
_FLOOR = -8
_CEILING = 1


def render(report: Report) -> str:
    def height(error: float) -> float:
        """In percent."""
        power = math.log10(min(max(error, 10.0**_FLOOR), 10.0**_CEILING))
        return round(100 * (power - _FLOOR) / (_CEILING - _FLOOR), 1)

    source = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    charts = {
        "Error by layer": report.error_by_layer,
        "Error by step": {f"step {step}": error for step, error in enumerate(report.error_by_step)},
    }
    ticks = [10.0**power for power in range(_FLOOR, _CEILING, 2)]
    template = jinja2.Environment(autoescape=True).from_string(source)
    return template.render(report=report, charts=charts, height=height, ticks=ticks)
