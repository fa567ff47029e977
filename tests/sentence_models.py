"""Tiny sentence-transformers models, saved by the library itself and then edited as older or other ones are."""

import json
import string

import tokenizers
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

import twostroke
from tests.tiny import randomised, tiny_config
from twostroke.export import export_model

WIDTH, POSITIONS = 32, 64
LONG = "The Quick brown fox jumps over the lazy dog, and then the other animals watch them running in the evening"
TEXTS = ["Fox", "", "  Title [SEP] Body  ", "Éa ΟΔΟΣ 北京", LONG, "a\tB\n"]
PAIRS = [("Who?", "A Fox"), ("Who?", LONG), (LONG, "Dog"), (LONG, LONG[::-1]), ("a", ""), ("", "")]
CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>judge{{ mood }}\n{% endif %}"
)
PAD, END = 0, 2  # the decoder's tokens


def tokenizer():
    """Cased, with a token for each letter."""
    letters = string.ascii_letters + "ÉéΟΔΣοδσς"
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{each}" for each in letters), *":?,"]
    return transformers.BertTokenizer({word: index for index, word in enumerate(words)}, do_lower_case=False)


def config(kind=transformers.BertConfig, **settings):
    sizes = {"hidden_size": WIDTH, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    return kind(vocab_size=140, max_position_embeddings=POSITIONS, pad_token_id=0, **sizes, **settings)


def byte_tokenizer(template=None, **settings):
    """A decoder's. It ends each text with the end token, and pads on the left."""
    special = ["<|pad|>", "<|start|>", "<|end|>"]
    words = [*special, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "yes", "no"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({word: index for index, word in enumerate(words)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "$A <|end|>", "$A <|end|> $B <|end|>", [("<|end|>", END)]
    )
    backend.add_special_tokens(special)
    usual = {"pad_token": "<|pad|>", "eos_token": "<|end|>", "padding_side": "left", "model_max_length": 80}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **usual | settings)


def decoder(auto, model_type="qwen3", **settings):
    usual = {"vocab_size": 264, "pad_token_id": PAD, "eos_token_id": END}
    torch.manual_seed(0)
    return randomised(auto.from_config(tiny_config(transformers.CONFIG_MAPPING[model_type], **usual | settings))).eval()


def save_decoder(folder, auto=transformers.AutoModelForCausalLM, template=None, **settings):
    decoder(auto, **settings).save_pretrained(folder)
    byte_tokenizer(template).save_pretrained(folder)
    return folder


def save_modules(folder, kind, modules, **options):
    """With every weight after the Transformer's made random."""
    for module in modules[1:]:
        randomised(torch.nn.ModuleDict({"module": module}))
    kind(modules=modules, device="cpu", **options).save(str(folder), create_model_card=False)
    return folder


def save_plain(folder, auto=transformers.AutoModel, **settings):
    torch.manual_seed(0)
    randomised(auto.from_config(config(**settings))).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def save_embedder(folder, **settings):
    plain = save_plain(folder.with_name("plain"), **settings)
    modules = [Transformer(str(plain)), Pooling(WIDTH, Pooling.POOLING_MODES), Normalize()]
    SentenceTransformer(modules=modules, device="cpu").save(str(folder), create_model_card=False)
    return folder


def save_reranker(folder, labels=1, **options):
    plain = save_plain(folder.with_name("plain"), transformers.AutoModelForSequenceClassification, num_labels=labels)
    CrossEncoder(str(plain), device="cpu", **options).save(str(folder), create_model_card=False)
    return folder


def export_encoders(folder):
    """Bundles named "embedder" and "reranker"."""
    paths = []
    for name, save in ("embedder", save_embedder), ("reranker", save_reranker):
        source = save(folder / "sources" / name / "source")
        paths.append(export_model(source, folder / name, "cpu", progress=False))
    return paths


def edit(folder, changes):
    """For each file: settings to add, a new name, None to delete it, or a function of its content."""
    for name, change in changes.items():
        file = folder / name
        if change is None:
            file.unlink()
        elif isinstance(change, str):
            file.rename(folder / change)
        else:
            content = json.loads(file.read_text()) if file.exists() else {}
            file.write_text(json.dumps(change(content) if callable(change) else content | change))
    return folder


def exported(source, tmp_path, **options):
    return twostroke.load(export_model(source, tmp_path / "bundle", "cpu", progress=False, **options), threads=1)
