"""Shows that a caller's model is left as it was."""

import copy
from contextlib import contextmanager

import torch
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase


@contextmanager
def untouched(model):
    before = _state(model)
    yield
    after = _state(model)
    assert after.keys() == before.keys()
    assert [key for key in before if after[key] != before[key]] == []


def _state(model):
    """Every attribute of every module, which takes in its weights, flags, hooks and children."""
    state = {}
    for path, module in model.named_modules(remove_duplicate=False):
        state[path] = type(module)
        state |= {(path, name): _described(value) for name, value in vars(module).items()}
    return state


def _described(value):
    if isinstance(value, torch.Tensor):
        bits = value.detach().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
        return id(value), value.data_ptr(), value.dtype, value.shape, value.requires_grad, bits
    if isinstance(value, dict):
        return {key: _described(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_described(each) for each in value]
    if isinstance(value, PreTrainedTokenizerBase):
        return id(value), value.backend_tokenizer.to_str(), repr(value), repr(value.init_kwargs)
    if isinstance(value, PreTrainedConfig | GenerationConfig) or hasattr(type(value), "is_prompt_learning"):
        return id(value), copy.deepcopy(vars(value))
    return copy.copy(value) if isinstance(value, set | str | int | float | None) else id(value)
