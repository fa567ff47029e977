import copy
import json
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch

import twostroke
from tests.families import family, tiny_tokenizer
from tests.helpers import assert_close, edit_json, python, tokens, torch_logits
from tests.tiny import tiny_model
from tests.untouched import untouched
from twostroke import TwostrokeError
from twostroke.export import export_model


@pytest.fixture
def folder(tmp_path):
    family("llama").save_pretrained(tmp_path / "my 模型")
    return tmp_path / "my 模型"


def test_a_folder_with_its_tokenizer_and_defaults(folder, tmp_path, cli, monkeypatch):
    tokenizer = copy.deepcopy(tiny_tokenizer())
    tokenizer("the quick brown fox", truncation=True, max_length=3)  # stays switched on in the saved file
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text('\ufeff{"max_new_tokens": 3}\r\n', encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    status, out, err = cli("export", folder)
    assert (status, out) == (0, "")
    assert "chose the target cpu" in err
    assert "Warning" not in err
    model, text = twostroke.load("bundles/my 模型"), "the quick brown fox jumps"
    assert_close(model.forward(text), torch_logits(family("llama"), tiny_tokenizer().encode(text)))
    assert len(model.generate(text).token_ids) == 3


@pytest.mark.full
def test_the_checkpoint_is_not_kept_in_memory(folder, tmp_path):
    export_model(folder, tmp_path / "bundle", "cpu", progress=False)
    assert str(folder) not in Path("/proc/self/maps").read_text()


@pytest.mark.full
def test_a_pytorch_model_bin_without_a_tokenizer(folder, tmp_path):
    (folder / "model.safetensors").unlink()
    torch.save(family("llama").state_dict(), folder / "pytorch_model.bin")
    model = twostroke.load(export_model(folder, tmp_path / "bundle"))
    assert_close(model.forward(tokens(9)), torch_logits(family("llama"), tokens(9)))
    assert model.generate(tokens(9)).text is None
    with pytest.raises(twostroke.RequestError, match="no tokenizer"):
        model.generate("text")


def test_a_model_in_memory_is_left_as_it_was(tmp_path):
    model = tiny_model("mixtral").train()
    with untouched(model):
        export_model(model, tmp_path / "bundle", "tensorrt", dtype="bf16")


@pytest.mark.parametrize("replacement", [None, torch.zeros(3, 3)], ids=["missing", "misshapen"])
def test_an_absent_tensor_is_never_filled_at_random(folder, tmp_path, replacement):
    name = "model.layers.1.mlp.up_proj.weight"
    state = safetensors.torch.load((folder / "model.safetensors").read_bytes()) | {name: replacement}
    safetensors.torch.save_file({k: v for k, v in state.items() if v is not None}, folder / "model.safetensors")
    with pytest.raises(twostroke.UnsupportedModelError, match=name):
        export_model(folder, tmp_path / "bundle")


@pytest.mark.full
def test_unused_tensors_are_pointed_out(folder, tmp_path, cli):
    edit_json(folder / "config.json", num_hidden_layers=1)
    assert "such as model.layers.1." in cli("export", folder, "-o", tmp_path / "bundle")[2]


def test_no_code_from_a_checkpoint_is_run(folder, tmp_path):
    ran = tmp_path / "ran"

    class Payload:
        def __reduce__(self):
            return Path.touch, (ran,)

    (folder / "model.safetensors").unlink()
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(TwostrokeError, match="more than tensors"):
        export_model(folder, tmp_path / "bundle")

    (folder / "own.py").write_text(f"open({str(ran)!r}, 'w')")
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    with pytest.raises(twostroke.UnsupportedModelError, match="code of its own"):
        export_model(folder, tmp_path / "bundle")
    assert not ran.exists()


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "cannot load"),
        (lambda folder: (folder / "generation_config.json").write_text("{,}"), "generation_config.json is not"),
        (lambda folder: (folder / "tokenizer.json").write_text("{}"), "cannot load the tokenizer"),
        (lambda folder: edit_json(folder / "config.json", quantization_config={"quant_method": "gptq"}), "quantized"),
        (lambda folder: folder.rename(folder.with_name("elsewhere")), "does not exist"),
    ],
)
def test_a_bad_folder_gets_an_error_that_names_the_cause(folder, tmp_path, damage, words):
    damage(folder)
    with pytest.raises(TwostrokeError, match=words):
        export_model(folder, tmp_path / "bundle")


def test_export_without_its_extra_says_what_to_install(tmp_path):
    run = python(
        "from twostroke.cli import main; sys.exit(main())", "export", "x", cwd=tmp_path, without=["transformers"]
    )
    assert run.returncode == 1
    assert "`export` extra" in run.stderr
