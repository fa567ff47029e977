"""Complex arithmetic is rewritten into real parts, and gives the same numbers."""

import pytest
import torch

from twostroke.exporter.complex_numbers import as_real_parts


class Computing(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, pairs, angles):
        return torch.view_as_real(self.function(torch.view_as_complex(pairs), angles))


def rotated(numbers, angles):
    return numbers * (torch.polar(angles.abs(), angles) * 0.5)[:, None]


def combined(numbers, angles):
    turned = (numbers.conj() * (2 - 3j)).transpose(0, 1).exp().transpose(0, 1)
    return torch.cat([turned - numbers, -numbers + angles[:, None] * turned], dim=1).sum(1)


def rewritten_operators(function):
    """Those that still give complex numbers, once the answers are seen to be the same at another size."""
    generator = torch.Generator().manual_seed(0)

    def inputs(tokens):
        return torch.randn(tokens, 3, 4, 2, generator=generator), torch.randn(tokens, 4, generator=generator)

    module = Computing(function)
    program = torch.export.export(module, inputs(5), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}] * 2)
    program = as_real_parts(program)
    given = inputs(9)
    torch.testing.assert_close(program.module()(*given), module(*given))
    values = {node.target: node.meta.get("val") for node in program.graph.nodes}
    return {target for target, value in values.items() if isinstance(value, torch.Tensor) and value.is_complex()}


@pytest.mark.parametrize("function", [rotated, combined])
def test_no_complex_number_is_left(function):
    assert not rewritten_operators(function)


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda numbers, _: (numbers * 2).sqrt() * numbers, id="an operator with no rule"),
        pytest.param(lambda numbers, _: numbers + 1, id="a real term, which only one part gains"),
    ],
)
def test_what_has_no_rule_keeps_its_complex_operands(function):
    assert rewritten_operators(function)
