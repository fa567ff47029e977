"""Tiny sentence-transformers models, saved by the library itself and then edited as older or other ones are."""

import json
import string

import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

import twostroke
from tests.tiny import randomised
from twostroke.export import export_model

WIDTH, POSITIONS = 32, 64
LONG = "The Quick brown fox jumps over the lazy dog, and then the other animals watch them running in the evening"
TEXTS = ["Fox", "", "  Title [SEP] Body  ", "Éa ΟΔΟΣ 北京", LONG, "a\tB\n"]
PAIRS = [("Who?", "A Fox"), ("Who?", LONG), (LONG, "Dog"), (LONG, LONG[::-1]), ("a", ""), ("", "")]


def tokenizer():
    """Cased, with a token for each letter."""
    letters = string.ascii_letters + "ÉéΟΔΣοδσς"
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{each}" for each in letters), *":?,"]
    return transformers.BertTokenizer({word: index for index, word in enumerate(words)}, do_lower_case=False)


def config(kind=transformers.BertConfig, **settings):
    sizes = {"hidden_size": WIDTH, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    return kind(vocab_size=140, max_position_embeddings=POSITIONS, pad_token_id=0, **sizes, **settings)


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
