"""Small tokenizers with the stages that decoders' tokenizer.json files have, and texts that are hard for them."""

import json
import random
import string

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

FRAGMENTS = [
    *("the", " the", " fox", "Hello", "HTTPServer", "aaaaaaa", "_id", "x=1;", "...", "?!", "$+", "/\n", "▁", "Ġ"),
    *("'s", "'S", "'\u017f", "'LL", " n't", " 've", " ' ", " .", " ,", " 'm", " 'r"),
    *("1", "2024", "1234567", "٣٤", "½²", "Ⅷ"),
    *(" ", " ", "  ", "     ", "\n", "\r\n", "\n\n", "\t", "\v", "\x1c", "\x85", "\xa0", "\u180e", "\u2009", "\u3000"),
    *("\0", "\x7f", "\xad", "\u200b", "\ufeff", "\ufffd", "\U0010ffff"),
    *("你好", "世界。", "こんにちは", "か\u3099", "안녕", "\u1112\u1161\u11ab", "\u11a7"),
    *("Привет", "ΟΔΟΣ", "مرحبا", "नमस्ते"),
    *("🙂", "👩\u200d🔬", "🇫🇷", "\U0001d538"),
    *("é", "e\u0301", "\u0323", "\u0301\u0323\u0334", "\u0301\u1dfa"),
    *("İ", "ß", "ǅ", "\ufb01", "\ufdfa", "\u212b", "\u32ff"),
    *("<s>", "</s>", "<s", "<|endoftext|>", "<|im_end|>", "<|im"),
    *("<|end|>", "<mask>", "<think>", "<think>x", "ok", "<0x41>"),
]  # fmt: skip

WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CASED_WORDS = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|\p{N}|\s+(?!\S)|\s+"
UNMERGED = "unmerged"  # a token that no merge makes
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
ADDED = [
    AddedToken("<|end|>", rstrip=True, special=True),
    AddedToken("<mask>", lstrip=True, special=True, normalized=True),
    AddedToken("<think>", normalized=False),
    AddedToken("<think>x", normalized=False),
    AddedToken("ok", single_word=True),
    AddedToken("   ", normalized=False),
    AddedToken("世界"),
]


def hard_texts(count, seed=0):
    rng = random.Random(seed)

    def fragment():
        if rng.random() < 0.95:
            return rng.choice(FRAGMENTS)
        return chr(rng.choice([rng.randrange(0xD800), rng.randrange(0xE000, 0x20000)]))

    return ["".join(fragment() for _ in range(rng.randrange(20))) for _ in range(count)]


def trained(spelling, alphabet, **settings):
    """The merges are learned from whole texts, so a word that is cut in the wrong place gives other ids."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = spelling
    trainer = trainers.BpeTrainer(
        vocab_size=900, initial_alphabet=list(alphabet), limit_alphabet=len(alphabet), show_progress=False
    )
    learner.train_from_iterator(hard_texts(600, seed=1), trainer)
    model = json.loads(learner.to_str())["model"]
    unmerged = [*(BYTE_TOKENS if settings.get("byte_fallback") else []), UNMERGED]
    tokens = dict.fromkeys(["<unk>", "<s>", "</s>", *model["vocab"], *unmerged])
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return Tokenizer(models.BPE(vocabulary, [tuple(pair) for pair in model["merges"]], **settings))


def assembled(tokenizer, **stages):
    for name, stage in stages.items():
        setattr(tokenizer, name, stage)
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    tokenizer.add_tokens(ADDED)
    return tokenizer


def as_bytes():
    return pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)


def byte_level(*splits, ignore_merges=False, **stages):
    tokenizer = trained(as_bytes(), pre_tokenizers.ByteLevel.alphabet(), ignore_merges=ignore_merges)
    return assembled(
        tokenizer, pre_tokenizer=pre_tokenizers.Sequence(list(splits)), decoder=decoders.ByteLevel(), **stages
    )


def by_characters(settings, **stages):
    spelling = pre_tokenizers.Metaspace(prepend_scheme="never", split=False)
    alphabet = string.ascii_letters + string.digits + string.punctuation + "▁\né你好世界"
    return assembled(trained(spelling, alphabet, **settings), **stages)


def byte_fallback(*last_steps, **stages):
    decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *last_steps])
    settings = {"byte_fallback": True, "unk_token": "<unk>", "fuse_unk": True}
    return by_characters(settings, decoder=decoder, post_processor=template("<s> $A"), **stages)


def template(single):
    return processors.TemplateProcessing(single=single, special_tokens=[("<s>", 1), ("</s>", 2)])


def showing_words(normalizer=None, split=None):
    """Its ids spell the normalized text, with a mark before each word."""
    vocabulary = {token: index for index, token in enumerate(BYTE_TOKENS)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.normalizer = normalizer
    mark = pre_tokenizers.Metaspace("\x01", split=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, mark] if split else [mark])
    return tokenizer


KINDS = {
    "whole words first": lambda: byte_level(  # Llama 3, Phi-4
        pre_tokenizers.Split(Regex(WORDS), "isolated"),
        as_bytes(),
        ignore_merges=True,
        post_processor=processors.Sequence([processors.ByteLevel(), template("<s> $A")]),
    ),
    "composed": lambda: byte_level(  # Qwen, GPT-NeoX
        pre_tokenizers.Split(Regex(CASED_WORDS), "isolated"), as_bytes(), normalizer=normalizers.NFC()
    ),
    "punctuation and digits": lambda: byte_level(  # Falcon, granite
        pre_tokenizers.Punctuation("contiguous"),
        pre_tokenizers.ByteLevel(add_prefix_space=True),
        pre_tokenizers.Digits(),
        post_processor=processors.RobertaProcessing(("</s>", 2), ("<s>", 1)),
    ),
    "spaces marked by the normalizer": lambda: byte_fallback(  # Llama 2, Phi-3
        decoders.Strip(" ", 1, 0),
        normalizer=normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]),
    ),
    "first word marked": lambda: byte_fallback(  # Mistral
        decoders.Strip(" ", 1, 0), pre_tokenizer=pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    ),
    "no word marked": lambda: byte_fallback(  # Gemma
        normalizer=normalizers.Replace(" ", "▁"), pre_tokenizer=pre_tokenizers.Split(" ", "merged_with_previous")
    ),
    "unknown characters fused": lambda: by_characters(
        {"unk_token": "<unk>", "fuse_unk": True},
        normalizer=normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase(), normalizers.Strip()]),
        pre_tokenizer=pre_tokenizers.Metaspace(),
        post_processor=template("<s> <s> $A </s>"),
        decoder=decoders.Metaspace(),
    ),
    "unknown characters apart": lambda: by_characters(
        {"unk_token": "<unk>"},
        pre_tokenizer=pre_tokenizers.Sequence(
            [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.Metaspace(prepend_scheme="first")]
        ),
        decoder=decoders.Metaspace(prepend_scheme="never"),
    ),
    "unknown characters dropped": lambda: by_characters(
        {}, normalizer=normalizers.Replace(Regex(r"\d*"), "a"), pre_tokenizer=pre_tokenizers.WhitespaceSplit()
    ),
}
