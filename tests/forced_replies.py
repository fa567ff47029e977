"""A tiny model with the reply templates, and a way to make it say a reply that has reasoning and calls."""

import shutil

from tests.helpers import edit_json, reseal
from tests.reply_chats import QUESTION
from tests.reply_templates import TEMPLATES, reply_tokenizer

NAMED = {"type": "function", "function": {"name": "tide"}}
CALL = '<call>\n{"name": "tide", "arguments": {"high": true}}\n</call>'
REPLY = f"<think>\nHm é.\n</think>\n\nSo 🙂\n{CALL}\n{CALL.replace('true', 'false')}</s>"


def tide(high: bool):
    """Gives the time of the tide.

    Args:
        high: Whether it is the high one
    """


def reply_bundle(source, folder, default=TEMPLATES["tagged json"]):
    """A copy of the tiny llama's bundle, named "bundle"."""
    path = shutil.copytree(source, folder / "bundle")
    reply_tokenizer().save(str(path / "tokenizer.json"))
    edit_json(path / "manifest.json", chat_templates={"default": default, **TEMPLATES})
    reseal(path)
    return path


def saying(model, text, messages=QUESTION, **arguments):
    """Keywords for `chat` with which the model writes this text, where nothing bans it, and after it what it likes."""
    start = len(model.chat_prompt(messages, **arguments))
    tokens = model.tokenizer.encode(text).ids

    def prefer(token_ids, logits):
        logits[tokens[len(token_ids) - start :][:1]] += 1000
        return logits

    return {"logits_processors": [prefer], **arguments}
