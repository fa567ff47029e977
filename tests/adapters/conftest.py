import pytest

from tests.adapters.helpers import (
    fine_tune,
    lora,
)


@pytest.fixture
def adapter(tmp_path):
    fine_tune(tmp_path, lora(modules_to_save=["norm"]))
    return tmp_path / "adapter"
