import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.families import tiny_tokenizer
from tests.helpers import sentencepiece_of, spying
from twostroke.bundle.manifest import TextSettings
from twostroke.text.codec import Codec
from twostroke.text.stream import TextStream

TEXT = st.lists(st.sampled_from(["the", " fox", "  ", "\n", "我爱", "北京", "🙂", "é", "a"]), min_size=1).map("".join)


def sentencepiece_style():
    return sentencepiece_of(["▁", "a", "t", "h", "e", *(f"<0x{byte:02X}>" for byte in range(256))])


def stream(tokenizer, prompt, new, stop=(), skip_special_tokens=True, **settings):
    text = TextStream(Codec(tokenizer, TextSettings(**settings)), prompt, stop, skip_special_tokens)
    return [text.push(token, last=index == len(new) - 1) for index, token in enumerate(new)]


@pytest.mark.parametrize("tokenizer", [tiny_tokenizer().backend_tokenizer, sentencepiece_style()], ids=["bytes", "spm"])
@given(text=TEXT)
def test_pieces_join_to_the_text_with_its_leading_space(tokenizer, text):
    prompt = tokenizer.encode("the 北京").ids
    whole = tokenizer.encode(f"the 北京 {text}").ids
    assert whole[: len(prompt)] == prompt
    assert "".join(stream(tokenizer, prompt, whole[len(prompt) :])) == f" {text}"


def test_output_that_ends_inside_a_character_keeps_what_came_before():
    tokenizer = sentencepiece_style()
    ids = tokenizer.encode("the你好世").ids
    assert "".join(stream(tokenizer, ids[:4], ids[4:-1])) == "你好\ufffd\ufffd"


@given(text=TEXT, stop=st.sampled_from(["ox", "e f", "爱北", "🙂a", "he"]))
def test_a_stop_string_cuts_anywhere_never_leaks_and_ignores_the_prompt(text, stop):
    tokenizer = tiny_tokenizer().backend_tokenizer
    prompt = tokenizer.encode(stop + stop[0]).ids
    new = tokenizer.encode(text, add_special_tokens=False).ids
    assert "".join(stream(tokenizer, prompt, new, [stop])) == text.partition(stop)[0]


@pytest.mark.parametrize(
    ("stop", "skip", "expected"),
    [
        (["<s>"], True, "the"),
        (["<s>"], False, "the"),
        (["<s> do"], True, "the fox"),
        (["x<pad><s>"], True, "the fo"),
        (["<s>cat", "e f"], True, "th"),
        (["<s>cat"], True, "the fox dog"),
        (["pad", "<"], True, "the fox dog"),
        (["pad"], False, "the<s> fox<"),
        ([], False, "the<s> fox<pad><s> dog"),
    ],
)
def test_a_stop_string_may_spell_a_special_token(stop, skip, expected):
    tokenizer = tiny_tokenizer().backend_tokenizer
    new = tokenizer.encode("the<s> fox<pad><s> dog", add_special_tokens=False).ids
    assert "".join(stream(tokenizer, [1], new, stop, skip)) == expected


@given(
    text=st.lists(st.sampled_from([" ", "'", "n", "t", "s", "ve", "re", "m", ".", ",", "a"]), min_size=1).map("".join)
)
def test_spaces_are_cleaned_up_across_pieces_as_in_the_whole(text):
    tokenizer = tiny_tokenizer().backend_tokenizer
    new = tokenizer.encode(text, add_special_tokens=False).ids
    assert "".join(stream(tokenizer, [], new, clean_up_spaces=True)) == tiny_tokenizer().clean_up_tokenization(text)


@pytest.mark.parametrize("kind", ["special", "padding", "invalid"])
def test_tokens_without_text_are_not_decoded_over_and_over(kind):
    tokenizer = tiny_tokenizer().backend_tokenizer
    run = [{"special": 1, "padding": 9999, "invalid": tokenizer.token_to_id("ÿ")}[kind]] * 2000
    new = [*run, *tokenizer.encode(" 北京", add_special_tokens=False).ids]
    with spying(Codec, "decode") as decode:
        assert "".join(stream(tokenizer, run, new)) == tokenizer.decode(new)
    assert sum(len(call.args[1]) for call in decode.call_args_list) < 70 * len(new)
