"""Checkpoints of a known model type whose auto_map names classes of their own."""

import pytest
from peft import get_peft_model
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from tests.adapters.helpers import lora
from tests.helpers import edit_json
from tests.sentence_models import save_decoder, save_embedder
from twostroke import UnsupportedModelError
from twostroke.exporter.source import load_model, recognise
from twostroke.exporter.text_files import load_text_model
from twostroke.progress import Progress

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def with_own(folder, auto_name):
    edit_json(folder / "config.json", auto_map={auto_name: "own.Model"})
    return folder


def save_adapter(base, auto, task):
    get_peft_model(auto.from_pretrained(base), lora(task_type=task)).save_pretrained(base.parent / "adapter")
    return base.parent / "adapter"


def test_a_model_that_generates_is_the_stock_class_with_one_warning(tmp_path, capsys):
    folder = with_own(save_decoder(tmp_path / "base", AutoModelForCausalLM), "AutoModelForCausalLM")
    for source in folder, save_adapter(folder, AutoModelForCausalLM, "CAUSAL_LM"):
        assert load_model(source, "fp32", Progress(False)).can_generate()
        assert capsys.readouterr().err.count("replaces AutoModelForCausalLM with own.Model") == 1


def test_an_embedder_is_refused_unless_the_caller_loaded_it(tmp_path):
    folder = save_embedder(tmp_path / "saved")
    load_model(with_own(folder, "AutoModelForMaskedLM"), "fp32", headless=True)
    with pytest.raises(UnsupportedModelError, match=r"replaces AutoModel with own\.Model.*pass the object"):
        load_model(with_own(folder, "AutoModel"), "fp32", headless=True)
    load_model(SentenceTransformer(str(folder), device="cpu"), "fp32", headless=True)


def test_a_classifier_and_its_adapter_are_refused(tmp_path):
    auto = AutoModelForSequenceClassification
    folder = with_own(save_decoder(tmp_path / "base", auto), auto.__name__)
    for source in folder, save_adapter(folder, auto, "SEQ_CLS"):
        with pytest.raises(UnsupportedModelError, match=f"replaces {auto.__name__}"):
            load_model(source, "fp32")


def test_a_language_model_that_reranks_is_refused(tmp_path):
    CrossEncoder(str(save_decoder(tmp_path / "plain"))).save(str(tmp_path / "saved"), create_model_card=False)
    with pytest.raises(UnsupportedModelError, match="replaces AutoModelForCausalLM"):
        load_model(with_own(tmp_path / "saved", "AutoModelForCausalLM"), "fp32")


@pytest.mark.parametrize("auto_map", [{"AutoTokenizer": ["own.Slow", "own.Fast"]}, ["own.Fast", None]])
def test_an_embedders_tokenizer_is_refused_unless_the_caller_loaded_it(tmp_path, auto_map):
    folder = save_embedder(tmp_path / "saved")
    edit_json(folder / "tokenizer_config.json", auto_map=auto_map)
    source = recognise(folder)
    model = load_model(source, "fp32", headless=True)
    for given in None, folder:
        with pytest.raises(UnsupportedModelError, match=r"replaces AutoTokenizer with own\.Fast"):
            load_text_model(source, model, given)
    assert load_text_model(source, model, AutoTokenizer.from_pretrained(folder, trust_remote_code=False))
