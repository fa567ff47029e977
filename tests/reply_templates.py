"""Chat templates of our own, one in each form that models write replies in, and a tokenizer with their markers."""

from functools import cache

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.helpers import sentencepiece_of

SPECIAL = ["<pad>", "<s>", "</s>", "<|call|>", "<|args|>", "<|id|>", "<|q|>", "<|done|>"]
SPECIAL += ["<|to|>", "<|body|>", "<|next|>", "<|kind|>"]
ADDED = ["<think>", "</think>", "<call>", "</call>", "<k>", "</k>", "<v>", "</v>"]
END = 2


def template(reply, prompt="", header="<s>bot\\n"):
    """`reply` writes the assistant's message `m`. Only the tools' names are shown, so that a prompt is short."""
    return (
        "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
        "{% for m in messages %}{% if m.role != 'assistant' %}{{ m.content }}"
        f"{{% else %}}{{% set calls = m.tool_calls or [] %}}{{{{ '{header}' }}}}{reply}</s>{{% endif %}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{{{ '{header}' }}}}{prompt}{{% endif %}}"
    ).replace("\n", "{{ '\\n' }}")


def each_call(body, separator=""):
    return (
        "{% for call in calls %}{% set f = call.function %}"
        f"{body}{{% if not loop.last %}}{separator}{{% endif %}}{{% endfor %}}"
    )


def each_argument(body, separator=""):
    return (
        "{% for key, value in f.arguments.items() %}"
        f"{body}{{% if not loop.last %}}{separator}{{% endif %}}{{% endfor %}}"
    )


THINK = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
ALWAYS_THINK = "<think>\n{{ m.reasoning_content }}\n</think>\n\n"
OPEN_THINK = "<think>\n{% if enable_thinking is false %}\n</think>\n\n{% endif %}"
NAMED_JSON = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}'
UNQUOTED = "{{ value if value is string else value | tojson }}"
OWN_NOTATION = (
    "{% macro show(x) %}{% if x is string %}<|q|>{{ x }}<|q|>"
    "{% elif x is mapping %}{{ '{' }}"
    "{% for k in x | sort %}{{ k }}:{{ show(x[k]) }}{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif x is iterable %}[{% for v in x %}{{ show(v) }}{{ '' if loop.last else ',' }}{% endfor %}]"
    "{% else %}{{ x | tojson }}{% endif %}{% endmacro %}"
)

TEMPLATES = {
    "tagged json": template(THINK + "{{ m.content }}" + each_call("<call>\n" + NAMED_JSON + "}\n</call>", "\n")),
    "tags that are text": template(
        "{% if m.thinking %}[MUSE]{{ m.thinking }}[/MUSE]{% endif %}{{ m.content }}"
        + each_call("<use={{ f.name }}>{{ f.arguments | tojson }}</use>")
    ),
    "bare json": template(
        "{% if calls | length > 1 %}{{ raise_exception('one call') }}{% endif %}"
        "{{ '' if calls else m.content }}" + each_call(NAMED_JSON + "}")
    ),
    "json list": template(
        "{{ m.content }}{% if calls %}<|call|>["
        + each_call(NAMED_JSON + ', "id": "{{ call.id }}"}', ", ")
        + "]{% endif %}"
    ),
    "name and id": template(
        "{{ m.content }}" + each_call("<|call|>{{ f.name }}<|id|>{{ call.id }}<|args|>{{ f.arguments | tojson }}")
    ),
    "channels": template(
        "{% if m.thinking %}<|to|>self<|body|>{{ m.thinking }}<|next|><s>bot{% endif %}"
        "{% if calls %} for=fn.{{ calls[0].function.name }}<|to|>aside json<|body|>"
        "{{ calls[0].function.arguments | tojson }}{% else %}<|to|>user<|body|>{{ m.content }}{% endif %}",
        header="<|next|><s>bot",
    ),
    "xml": template(
        ALWAYS_THINK
        + "{{ m.content }}"
        + each_call(
            "<call>\n<f={{ f.name }}>\n" + each_argument("<p={{ key }}>\n" + UNQUOTED + "\n</p>\n") + "</f>\n</call>",
            "\n",
        ),
        OPEN_THINK,
    ),
    "key and value tokens": template(
        THINK
        + "{{ m.content }}"
        + each_call("<call>{{ f.name }}" + each_argument("<k>{{ key }}</k><v>" + UNQUOTED + "</v>") + "</call>")
    ),
    "flagged strings": template(
        "{{ m.content }}"
        + each_call(
            '<|call|>"{{ f.name }}">'
            + each_argument('<p "{{ key }}" text="{{ value is string }}">' + UNQUOTED + "</<|args|>>")
            + "<|done|>"
        )
    ),
    "own quotes": OWN_NOTATION
    + template(THINK + each_call("<|call|>do:{{ f.name }}{{ show(f.arguments) }}<|done|>") + "{{ m.content }}"),
    "python": template(
        "{{ m.content }}{% if calls %}<|call|>["
        + each_call("{{ f.name }}(" + each_argument("{{ key }}={{ value | tojson }}", ", ") + ")", ", ")
        + "]<|done|>{% endif %}"
    ),
}


@cache
def reply_tokenizer():
    """Some of its tokens span the edge of a marker or of a string. It fits the "llama" family."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=SPECIAL[:3], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(
        ['{"name": "tide", "arguments": {"port": "Brest"}}\n</p>\n<p=', "</use><use="], trainer
    )
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in ADDED])
    return tokenizer


@cache
def piece_tokenizer():
    """As SentencePiece's, with the markers in its own vocabulary."""
    pieces = [*SPECIAL, *ADDED, *(f"<0x{byte:02X}>" for byte in range(256)), *map(chr, range(33, 127)), "▁", "▁a"]
    tokenizer = sentencepiece_of(pieces, merges=[("▁", "a")])
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in ADDED])
    return tokenizer
