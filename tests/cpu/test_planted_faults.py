"""The tests before first use find a fault on any path of the kernels, and name it."""

import pytest

from tests.cpu.faults import FAULTS, plant_faults
from twostroke.cpu_kernels import self_test


def test_every_fault_has_its_place_in_the_source(tmp_path):
    plant_faults(tmp_path)


@pytest.mark.full
def test_the_build_passes_while_no_fault_acts(library_with):
    assert self_test.find_fault(library_with(None).read_bytes()) is None


@pytest.mark.full
@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: f"{fault[0]}-{fault[-1]}")
def test_a_fault_is_found_and_named(library_with, fault):
    assert fault[-1] in self_test.find_fault(library_with(fault).read_bytes())
