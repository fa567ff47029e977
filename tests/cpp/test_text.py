"""The C++ codec, against `tokenizers` and Python's TextStream."""

import json
import random
import sys
from functools import cache, partial

import msgspec
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers

from tests.cpp.tokenizer_kinds import CASED_WORDS, FRAGMENTS, KINDS, UNMERGED, WORDS, hard_texts, showing_words
from tests.helpers import reseal
from tests.test_released_formats import FORMAT_1
from twostroke.bundle.manifest import TextSettings
from twostroke.text.codec import Codec
from twostroke.text.stream import TextStream

REAL = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
NO_LIMIT = 2**24


@cache
def tokenizer_json(name):
    """As export saves it."""
    if name in KINDS:
        return KINDS[name]().to_str()
    return Tokenizer.from_file(hf_hub_download(name, "tokenizer.json")).to_str()


def run_driver(build, folder, saved, texts=(), streams=(), limit=NO_LIMIT, **settings):
    """Its line for each text and each stream, or else its error."""
    job = {"settings": TextSettings(**settings), "texts": texts, "streams": streams, "limit": limit}
    (folder / "tokenizer.json").write_text(saved, encoding="utf-8")
    (folder / "job.json").write_bytes(msgspec.json.encode(job))
    run = build.run(folder / "tokenizer.json", folder / "job.json", program="text-driver")
    return run.stderr if run.returncode else [json.loads(line) for line in run.stdout.splitlines()]


@pytest.fixture(params=["plain", pytest.param("sanitized", marks=pytest.mark.full)])
def drive(request, tmp_path):
    return partial(run_driver, request.getfixturevalue(request.param), tmp_path)


def assert_same_ids(drive, saved, texts, **settings):
    codec = Codec(Tokenizer.from_str(saved), TextSettings(**settings))
    found = drive(saved, texts, **settings)
    assert isinstance(found, list), found
    differing = [text for text, ids in zip(texts, found, strict=True) if ids != codec.encode(text).ids]
    assert not differing, ascii(min(differing, key=len)[:300])


@pytest.mark.parametrize("name", [*REAL, *KINDS])
@pytest.mark.parametrize("split_special_tokens", [False, True], ids=["special", "as text"])
def test_ids_equal_the_librarys(drive, name, split_special_tokens):
    texts = [UNMERGED, *FRAGMENTS, *hard_texts(400)]
    assert_same_ids(drive, tokenizer_json(name), texts, split_special_tokens=split_special_tokens)


@pytest.mark.parametrize("behavior", ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"])
@pytest.mark.parametrize("invert", [False, True], ids=["plain", "inverted"])
def test_words_are_split_as_the_library_splits_them(drive, behavior, invert):
    for pattern in ".", Regex(r"\s"), Regex(r"\d*|^"):  # a literal, matches side by side, and empty ones
        tokenizer = showing_words(split=pre_tokenizers.Split(pattern, behavior, invert))
        assert_same_ids(drive, tokenizer.to_str(), hard_texts(60))


def with_a_single_word():
    tokenizer = showing_words()
    tokenizer.add_tokens([AddedToken("\u0345", single_word=True), AddedToken("\u0334", lstrip=True)])
    return tokenizer


CHARACTER_TABLES = {
    "NFC": lambda: showing_words(normalizers.NFC()),
    "NFD": lambda: showing_words(normalizers.NFD()),
    "NFKC": lambda: showing_words(normalizers.NFKC()),
    "NFKD": lambda: showing_words(normalizers.NFKD()),
    "lowercase": lambda: showing_words(normalizers.Lowercase()),
    "digits": lambda: showing_words(split=pre_tokenizers.Digits()),
    "punctuation": lambda: showing_words(split=pre_tokenizers.Punctuation()),
    "spaces": lambda: showing_words(split=pre_tokenizers.WhitespaceSplit()),
    "words": lambda: showing_words(split=pre_tokenizers.Split(Regex(WORDS), "isolated")),
    "cased words": lambda: showing_words(split=pre_tokenizers.Split(Regex(CASED_WORDS), "isolated")),
    "added tokens": with_a_single_word,
}


@pytest.mark.full
@pytest.mark.parametrize("drive", ["plain"], indirect=True)
@pytest.mark.parametrize("table", CHARACTER_TABLES)
def test_every_character_is_read_as_the_library_reads_it(drive, table):
    """The libraries follow different versions of Unicode. The marks around a character show its combining class."""
    codes = [*range(0xD800), *range(0xF900, 0x20000), *range(0x2F800, 0x2FA20), *range(0xE0000, 0xE0200)]
    samples = [f" \u0345{chr(code)}\u0334" for code in codes]
    texts = ["".join(samples[start : start + 64]) for start in range(0, len(samples), 64)]
    # Scripts that came after Unicode 9, with pairs that a later normal form joins.
    texts.append("\U000105d2\u0307 \U00011382\U000113c9 \U00011935\U00011930 \U0001611e\U0001611e \U00016d63\U00016d67")
    assert_same_ids(drive, CHARACTER_TABLES[table]().to_str(), texts)


def random_streams(tokenizer, count):
    """Texts that are cut anywhere, stray and unused ids, and long runs of bytes that are no text."""
    rng = random.Random(0)
    size = tokenizer.get_vocab_size()
    stray = tokenizer.encode("\U0010ffff", add_special_tokens=False).ids[-1:]
    for text in hard_texts(count, seed=2):
        ids = tokenizer.encode(text + " the end").ids
        for _ in range(rng.choice([0, 0, 3])):
            ids.insert(rng.randrange(len(ids) + 1), rng.choice([rng.randrange(size), size + 5]))
        if rng.random() < 0.1:
            place = rng.randrange(len(ids) + 1)
            ids[place:place] = stray * rng.randrange(60, 140)
        cut = rng.randrange(len(ids) // 2 + 1)
        whole = tokenizer.decode(ids, skip_special_tokens=rng.random() < 0.3) or " "
        starts = [rng.randrange(len(whole)) for _ in range(rng.randrange(3))]
        stop = [whole[start : start + rng.randrange(1, 16)] + rng.choice(["", "", "never"]) for start in starts]
        new = ids[cut : rng.choice([len(ids), rng.randrange(cut, len(ids) + 1)])]
        yield {"prompt": ids[:cut], "ids": new, "stop": stop, "skip": rng.random() < 0.7}


def pythons_pieces(codec, prompt, ids, stop, skip):
    stream = TextStream(codec, prompt, stop, skip)
    return [
        [stream.push(token, index == len(ids)).encode().hex(), stream.stopped] for index, token in enumerate(ids, 1)
    ]


@pytest.mark.parametrize("name", [*REAL, *KINDS])
@pytest.mark.parametrize("clean_up_spaces", [False, True], ids=["as decoded", "cleaned up"])
def test_streamed_pieces_equal_pythons(drive, name, clean_up_spaces):
    saved = tokenizer_json(name)
    codec = Codec(Tokenizer.from_str(saved), TextSettings(clean_up_spaces=clean_up_spaces))
    streams = list(random_streams(codec.tokenizer, 200))
    expected = [pythons_pieces(codec, **stream) for stream in streams]
    assert 20 < sum(pieces[-1][1] for pieces in expected if pieces) < 180  # some stop, and some do not
    found = drive(saved, streams=streams, clean_up_spaces=clean_up_spaces)
    for stream, ours, pythons in zip(streams, found, expected, strict=True):
        assert ours == pythons, stream


@pytest.mark.parametrize("name", KINDS)
def test_the_sanitizers_find_nothing(plain, sanitized, tmp_path, name):
    saved = tokenizer_json(name)
    job = {"texts": hard_texts(40), "streams": list(random_streams(Tokenizer.from_str(saved), 20))}
    found = run_driver(sanitized, tmp_path, saved, **job, clean_up_spaces=True)
    assert len(found) == 60
    assert found == run_driver(plain, tmp_path, saved, **job, clean_up_spaces=True)


def test_a_huge_word_gives_the_librarys_ids(drive):
    texts = ["a" * 200_000, " " * 100_001 + "x", "e" + "\u0301\u0323" * 50_000]
    assert_same_ids(drive, tokenizer_json("composed"), texts)


def test_a_text_is_given_up_on_only_if_it_is_past_the_limit(drive):
    saved = tokenizer_json("first word marked")
    for text in "the fox " * 20_000, "你好" * 20_000:
        ids = Tokenizer.from_str(saved).encode(text).ids
        assert drive(saved, [text], limit=len(ids)) == [ids]
        assert drive(saved, [text], limit=len(ids) // 2) == [None]


def test_a_huge_text_is_not_read_to_its_end(drive):
    saved = json.loads(tokenizer_json("unknown characters apart"))
    saved["model"]["unk_token"] = "<absent>"
    text = "the fox " * 20_000 + "\u2603"
    assert drive(json.dumps(saved), [text]).startswith('the tokenizer has no token for "\\u2603"')
    assert drive(json.dumps(saved), [text], limit=1024) == [None]


def test_a_text_with_a_refused_token_is_refused(drive):
    settings = {"tokenizer_class": "CodeLlamaTokenizer", "refused_tokens": ("<FILL_ME>",)}
    saved = tokenizer_json("first word marked")
    assert_same_ids(drive, saved, ["a <FILL"], **settings)
    assert "CodeLlamaTokenizer has code of its own for a text with <FILL_ME>" in drive(
        saved, ["a <FILL_ME>"], **settings
    )


@pytest.mark.parametrize(
    ("path", "value", "named"),
    [
        (["version"], "2.0", 'version is "2.0"'),
        (["truncation"], {"max_length": 4}, 'truncation is {"max_length":4}'),
        (["model", "type"], "WordPiece", 'model.type is "WordPiece"'),
        (["model", "dropout"], 0.1, "model.dropout is 0.1"),
        (["model", "end_of_word_suffix"], "</w>", 'model.end_of_word_suffix is "</w>"'),
        (["model", "newer"], False, "model.newer is false"),
        (["model", "vocab", "<s>"], 0, "model.vocab has the id 0 twice"),
        (["model", "vocab", "<s>"], sys.maxsize, f"model.vocab has {sys.maxsize}"),
        (["model", "merges", 3], ["a"], "model.merges[3] is not a pair"),
        (["model", "merges", 3], ["a", "<s>"], 'model.merges needs "a<s>"'),
        (["model", "merges", 3], "a a", 'model.merges has "a a"'),
        (["normalizer"], {"type": "Precompiled"}, 'normalizer.type is "Precompiled"'),
        (["normalizer"], {"type": "NFKC"}, 'prepend_scheme is "first", which is not supported after a step'),
        (["normalizer"], {"type": "Replace", "pattern": {"Regex": "("}, "content": ""}, 'the pattern "(" is invalid'),
        (["pre_tokenizer"], {"type": "UnicodeScripts"}, 'pre_tokenizer.type is "UnicodeScripts"'),
        (["pre_tokenizer", "split"], None, "pre_tokenizer.split is null"),
        (["post_processor", "type"], "BertProcessing", 'post_processor.type is "BertProcessing"'),
        (["post_processor", "single"], [], "post_processor.single is []"),
        (["decoder", "decoders", 1, "type"], "CTC", 'decoder.decoders[1].type is "CTC"'),
        (["decoder", "decoders", 1, "strict"], True, "decoder.decoders[1].strict is true"),
        (["added_tokens", 4, "id"], 5000, "added_tokens[4].id is 5000"),
        (["added_tokens", 1], AddedToken("<unk>").__getstate__() | {"id": 0}, 'added_tokens[1].content is "<unk>"'),
        (["decoder"], json.loads("[" * 100 + "]" * 100), "nested more than 64 deep"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_the_reader_does_not_know_is_refused_by_name(drive, path, value, named):
    saved = parent = json.loads(tokenizer_json("first word marked"))
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value
    assert named in drive(json.dumps(saved))


def test_a_tokenizer_that_is_cut_short_is_refused(drive):
    assert drive(tokenizer_json("composed")[:5000]).startswith("it is not JSON")


def with_setting(manifest, name):
    return manifest | {"text": manifest["text"] | {name: True}}


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("tokenizer.json", lambda old: old | {"normalizer": {"type": "Lowercase"}}, 'the text "Hello, world!" gives ['),
        ("tokenizer.json", lambda old: old | {"decoder": None}, 'decoding gives "H e l l o'),
        ("tokenizer.json", lambda old: old | {"normalizer": {"type": "Nmt"}}, 'normalizer.type is "Nmt"'),
        ("manifest.json", lambda old: with_setting(old, "split_special_tokens"), 'the text "Before <'),
        ("manifest.json", lambda old: with_setting(old, "clean_up_spaces"), "decoding gives \"It isn't so, is it?"),
        ("text_cases.json", lambda old: [case for case in old if case["type"] != "decode"], "none of them decodes"),
        ("text_cases.json", lambda old: [*old, {"type": "newer"}], 'type is "newer"'),
    ],
    ids=["ids", "text", "unknown step", "special tokens", "clean-up", "too few cases", "unknown case"],
)
def test_a_tokenizer_that_fails_its_cases_is_refused_by_name_and_ids_still_work(
    build, exported, bundle, file, change, cause
):
    (bundle / file).write_text(json.dumps(change(json.loads((bundle / file).read_text()))))
    reseal(bundle)
    error = build.error(bundle, "the fox")
    assert cause in error
    assert json.loads((bundle / "manifest.json").read_text())["text"]["tokenizer_class"] in error

    (sound,) = build.generate(exported(), [[1, 40, 41]], max_new_tokens=4)
    (row,) = build.generate(bundle, [[1, 40, 41]], max_new_tokens=4)
    assert sound["text"]
    assert (row["token_ids"], row.get("text")) == (sound["token_ids"], None)


def test_format_1_has_no_cases_so_its_text_is_refused(build):
    assert "has no recorded text cases" in build.error(FORMAT_1 / "decoder", "the fox")


@pytest.mark.parametrize("invalid", [b"\xe9 ", b"\xe4\xbd", b"\xc0\x80", b"\xed\xa0\x80", b"\xf4\x90\x80\x80"])
def test_invalid_utf8_is_refused_with_its_place(build, exported, invalid):
    assert "not valid UTF-8, at byte 3" in build.error(exported(), b"caf" + invalid)


def test_a_stop_string_that_is_not_utf8_is_refused(build, exported):
    assert "a stop string is not valid UTF-8" in build.error(exported(), "the", b"--stop=caf\xe9")
