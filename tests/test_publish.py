import ctypes

import pytest

from tests.helpers import python
from twostroke import BundleError, TwostrokeError, load
from twostroke.bundle.publish import check_bundle_replaceable, publishing
from twostroke.export import export_model


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def forced(out):
    return publishing(out, lambda existing: check_bundle_replaceable(existing, force=True))


@pytest.mark.full
def test_a_bundle_is_replaced_only_with_force_and_does_not_grow(bundle):
    from tests.families import family, tiny_tokenizer

    before = contents(bundle)
    with pytest.raises(TwostrokeError, match="--force"):
        export_model("never/loaded", bundle)
    assert contents(bundle) == before
    export_model(family("llama"), bundle, tokenizer=tiny_tokenizer(), force=True)
    assert contents(bundle)["weights.bin"] == before["weights.bin"]
    assert list(bundle.parent.iterdir()) == [bundle]


@pytest.mark.parametrize("name", ["thesis.tex", "manifest.json"])
def test_a_folder_that_is_no_bundle_is_never_replaced(tmp_path, name):
    (tmp_path / name).write_text("{}")
    for out in tmp_path, tmp_path / name:
        with pytest.raises(TwostrokeError, match="not a bundle"):
            export_model("never/loaded", out, force=True)
    assert contents(tmp_path) == {name: b"{}"}


def test_files_added_to_a_bundle_are_not_lost_even_if_they_arrive_during_the_export(bundle):
    with pytest.raises(TwostrokeError, match=r"notes\.txt"), forced(bundle):
        (bundle / "notes.txt").write_text("mine")
    assert (bundle / "notes.txt").read_text() == "mine"


def test_a_killed_export_harms_nothing_never_loads_and_is_cleared_by_the_next(bundle):
    before = contents(bundle)
    code = """
import os, pathlib
from twostroke.bundle.publish import publishing
with publishing(pathlib.Path(sys.argv[1]), print) as folder:
    (folder / "weights.bin").write_text("half")
    os._exit(9)"""
    assert python(code, bundle).returncode == 9
    assert contents(bundle) == before
    (left,) = bundle.parent.glob(".*/new")
    with pytest.raises(BundleError, match="not a twostroke bundle"):
        load(left)
    with forced(bundle) as folder:
        assert not contents(folder)
    assert list(bundle.parent.iterdir()) == [bundle]


def test_two_exports_to_one_place_do_not_mix(bundle):
    with forced(bundle) as folder:
        (folder / "first").touch()
        with pytest.raises(TwostrokeError, match="another process"), forced(bundle):
            pass
    assert list(contents(bundle)) == ["first"]


@pytest.mark.parametrize("can_exchange", [True, False])
def test_publishing_through_a_symlink_keeps_the_link(bundle, tmp_path, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(ctypes, "CDLL", lambda _: None)
    (tmp_path / "link").symlink_to(bundle)
    with forced(tmp_path / "link") as folder:
        (folder / "new").touch()
    assert (tmp_path / "link").is_symlink()
    assert list(contents(bundle)) == ["new"]
