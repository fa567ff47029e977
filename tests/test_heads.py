"""A trained head that a bundle would not run is refused. What no task needs is left out."""

import pytest
import safetensors.torch
import torch
import transformers as hf

from tests.sentence_models import WIDTH, config, exported, save_embedder
from tests.tiny import tiny_config, tiny_model
from twostroke import UnsupportedModelError
from twostroke.exporter.source import load_model


class Scorer(hf.BertPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.bert = hf.BertModel(config)
        self.cls = torch.nn.Linear(WIDTH, 3)  # the name of BERT's pretraining heads
        self.post_init()


class Projected(hf.BertModel):
    def __init__(self, config):
        super().__init__(config)
        self.linear = torch.nn.Linear(WIDTH, 3)

    def forward(self, input_ids, **rest):
        result = super().forward(input_ids, **rest)
        result["logits"] = self.linear(result.last_hidden_state)
        return result


def beside(model, name):
    owner, _, child = name.rpartition(".")
    setattr(model.get_submodule(owner), child, torch.nn.Linear(4, 1))
    return model


def llama():
    return hf.LlamaForCausalLM(config(hf.LlamaConfig))


@pytest.fixture(params=["in memory", "in a folder"])
def as_source(request, tmp_path):
    def convert(model):
        if request.param == "in memory":
            return model
        model.save_pretrained(tmp_path / "source")
        return tmp_path / "source"

    return convert


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: Scorer(config()), "cls"),
        (lambda: Projected(config()), "linear"),
        (lambda: hf.BertForMultipleChoice(config()), "classifier"),
        (lambda: hf.GPT2DoubleHeadsModel(config(hf.GPT2Config)), "multiple_choice_head"),
        (lambda: beside(hf.BertForTokenClassification(config()), "crf"), "crf"),
        (lambda: beside(hf.BertForMaskedLM(config()), "speech_act_classifier"), "speech_act_classifier"),
        (lambda: beside(hf.BertForMaskedLM(config()), "image_proj"), "image_proj"),
        (lambda: beside(llama(), "supervision"), "supervision"),
        (lambda: beside(llama(), "v_head"), "v_head"),
        (lambda: beside(llama(), "model.score"), "score"),
    ],
)
def test_a_task_head_is_refused_by_name(as_source, make, name):
    with pytest.raises(UnsupportedModelError, match=f"head that a bundle would not run: {name}\\."):
        load_model(as_source(make()), "fp32")


@pytest.mark.parametrize(
    ("make", "kept"),
    [
        (lambda: hf.BertForPreTraining(config()), hf.BertModel),
        (lambda: hf.BertForNextSentencePrediction(config()), hf.BertModel),
        (lambda: hf.RobertaForMaskedLM(config(hf.RobertaConfig)), hf.RobertaModel),
        (lambda: hf.AlbertForPreTraining(config(hf.AlbertConfig)), hf.AlbertModel),
        (lambda: hf.DistilBertForMaskedLM(config(hf.DistilBertConfig)), hf.DistilBertModel),
        (lambda: hf.ElectraForPreTraining(config(hf.ElectraConfig)), hf.ElectraModel),
        (lambda: hf.ElectraForMaskedLM(config(hf.ElectraConfig)), hf.ElectraModel),
        (lambda: beside(hf.BertForTokenClassification(config()), "bert.pooler"), hf.BertForTokenClassification),
        (lambda: beside(beside(llama(), "vision_tower"), "model.mm_projector"), hf.LlamaForCausalLM),
        (lambda: beside(llama(), "audio_tower"), hf.LlamaForCausalLM),
        (lambda: tiny_model("gemma3"), hf.Gemma3ForConditionalGeneration),
    ],
)
def test_pretraining_heads_poolers_and_towers_are_no_obstacle(as_source, make, kept):
    assert type(load_model(as_source(make()), "fp32")) is kept


def test_a_classifier_may_keep_its_pretraining_head_under_its_oldest_names(tmp_path):
    hf.BertForSequenceClassification(config()).save_pretrained(tmp_path)
    state = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes())
    for name in "cls.predictions.transform.LayerNorm.gamma", "cls.seq_relationship.bias":
        state[name] = torch.ones(2)
    safetensors.torch.save_file(state, tmp_path / "model.safetensors")
    assert type(load_model(tmp_path, "fp32")) is hf.BertForSequenceClassification


def test_a_classifier_saved_over_an_embedding_model_is_not_dropped(tmp_path):
    source = save_embedder(tmp_path / "source")
    hf.BertForSequenceClassification(config()).save_pretrained(source)
    with pytest.raises(UnsupportedModelError, match=r"classifier.*modules\.json"):
        exported(source, tmp_path)


def test_a_part_of_the_users_own_that_the_logits_depend_on_is_kept():
    class Adapted(hf.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.gain = torch.nn.Parameter(torch.tensor(3.0))

        def forward(self, *arguments, **options):
            result = super().forward(*arguments, **options)
            result.logits = result.logits * self.gain
            return result

    assert load_model(Adapted(config(hf.LlamaConfig)), "fp32").gain == 3


@pytest.mark.parametrize(
    "kind",
    [
        hf.ViTForImageClassification,
        hf.ResNetModel,
        hf.CLIPModel,
        hf.Wav2Vec2ForCTC,
        hf.WhisperForConditionalGeneration,
    ],
)
def test_an_image_or_audio_model_is_sent_to_export_module(kind, tmp_path, cli):
    kind.config_class(architectures=[kind.__name__]).save_pretrained(tmp_path / "source")
    status, _, err = cli("export", tmp_path / "source", "-o", tmp_path / "bundle", "--target", "cpu")
    assert status == 1
    assert "export_module" in err


def test_a_timm_checkpoint_is_too(tmp_path):
    (tmp_path / "config.json").write_text('{"architecture": "resnet18", "num_classes": 10, "pretrained_cfg": {}}')
    with pytest.raises(UnsupportedModelError, match="export_module"):
        load_model(tmp_path, "fp32")


@pytest.mark.parametrize("kind", [hf.ViTModel, hf.VitsModel])
def test_a_model_in_memory_is_too(kind, tmp_path):
    with pytest.raises(UnsupportedModelError, match="export_module"):
        exported(kind(tiny_config(kind.config_class)), tmp_path)
