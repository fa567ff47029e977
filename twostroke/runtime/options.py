"""Generation options: the caller's, over the model's generation_config.json, over transformers' defaults."""

import difflib
import sys
import warnings
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from twostroke.errors import RequestError

Natural = Annotated[int, Meta(ge=0)]
Count = Annotated[int, Meta(ge=1)]
Positive = Annotated[float, Meta(gt=0, le=sys.float_info.max)]
Share = Annotated[float, Meta(ge=0, le=1)]
Text = Annotated[str, Meta(min_length=1)]

DEFAULT_NEW_TOKENS = 20


class Options(msgspec.Struct, frozen=True, kw_only=True):
    """The names and meanings are transformers', but for `seed` and `stop`."""

    max_new_tokens: Annotated[Count | None, Meta(description="the most tokens to generate")] = None
    min_new_tokens: Annotated[Natural | None, Meta(description="ban the end tokens for this many tokens")] = None
    max_length: Annotated[Count | None, Meta(description="as max_new_tokens, counting the prompt too")] = None
    min_length: Annotated[Natural, Meta(description="as min_new_tokens, counting the prompt too")] = 0
    do_sample: Annotated[bool, Meta(description="sample, instead of taking the best token")] = False
    temperature: Annotated[float, Meta(ge=0, le=1e30, description="divide the logits by this")] = 1.0
    top_k: Annotated[Natural, Meta(description="sample among the k best tokens; 0 for all")] = 50
    top_p: Annotated[Share, Meta(description="sample among the best tokens that hold this probability")] = 1.0
    min_p: Annotated[Share, Meta(description="drop tokens under this share of the best one's probability")] = 0.0
    repetition_penalty: Annotated[Positive, Meta(description="over 1, discourage tokens already seen")] = 1.0
    seed: Annotated[Natural | None, Meta(description="make sampling repeatable")] = None
    stop: Annotated[Text | list[Text], Meta(description="end at this string, and leave it out of the text")] = []
    bos_token_id: Annotated[Natural | None, Meta(description="the token that an empty prompt starts from")] = None
    eos_token_id: Annotated[Natural | list[Natural], Meta(description="a token that ends generation")] = []
    forced_bos_token_id: Annotated[Natural | None, Meta(description="the token after a one-token prompt")] = None
    forced_eos_token_id: Annotated[
        Natural | Annotated[list[Natural], Meta(min_length=1)] | None,
        Meta(description="the last token, when the length limit is reached"),
    ] = None
    suppress_tokens: Annotated[list[Natural], Meta(description="a token that is never chosen")] = []
    begin_suppress_tokens: Annotated[list[Natural], Meta(description="a token that is never chosen first")] = []

    @property
    def end_tokens(self) -> list[int]:
        return _listed(self.eos_token_id)

    @property
    def forced_end_tokens(self) -> list[int]:
        return _listed(self.forced_eos_token_id)

    @property
    def stop_strings(self) -> list[str]:
        return _listed(self.stop)


_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_TOKENS = (
    *("bos_token_id", "eos_token_id", "forced_bos_token_id", "forced_eos_token_id"),
    *("suppress_tokens", "begin_suppress_tokens"),
)

# transformers' settings that we do not implement, each with the value that turns it off.
_OFF: dict[str, object] = {
    **dict.fromkeys(("num_beams", "num_return_sequences", "num_beam_groups"), 1),
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale", "typical_p"), 1),
    **dict.fromkeys(("diversity_penalty", "penalty_alpha", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("token_healing", "remove_invalid_values"), False),
    **dict.fromkeys(("top_h", "bad_words_ids", "force_words_ids", "constraints", "sequence_bias", "dola_layers")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "max_time")),
    "assistant_ensemble_weight": None,
}
_OFF_WHEN_GREEDY = {"typical_p", "epsilon_cutoff", "eta_cutoff", "top_h"}

# Settings that cannot change the tokens of a single-beam decoder: bookkeeping, caching and exact speculation.
_INERT = {
    *("transformers_version", "_from_model_config", "pad_token_id", "decoder_start_token_id", "renormalize_logits"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size", "low_memory"),
    *("compile_config", "disable_compile", "continuous_batching_config", "length_penalty", "early_stopping"),
    *("is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_early_exit", "assistant_lookbehind", "target_lookbehind", "speculation_type", "use_mtp"),
    *("prompt_lookup_num_tokens", "max_matching_ngram_size"),
}


def resolve(defaults: dict[str, Any], given: dict[str, Any], vocab_size: int) -> Options:
    """Merges and checks the options of one call. Passing None turns a default off."""
    for name in given:
        if name not in Options.__struct_fields__ and name not in _OFF and name != "pad_token_id":
            close = difflib.get_close_matches(name, Options.__struct_fields__, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"The options are {', '.join(Options.__struct_fields__)}."
            raise RequestError(f"there is no generation option {name}. {hint}")

    inherited = {"stop" if name == "stop_strings" else name: value for name, value in defaults.items()}
    inherited.pop("bos_token_id", None)  # an empty prompt is an error unless the caller names a start token
    for bound in ("max", "min"):
        if given.get(f"{bound}_length") is not None:
            inherited.pop(f"{bound}_new_tokens", None)
    if inherited.get("cache_implementation") == "quantized":  # the one kind of cache that changes the output
        raise RequestError(
            'cache_implementation="quantized", in the bundle\'s generation_config.json, is not supported. Remove it.'
        )
    settings = {name: value for name, value in (inherited | given).items() if value is not None and name not in _INERT}

    def origin(name: str) -> str:
        return f"{name}={settings[name]!r}" + ("" if name in given else ", from the model's generation_config.json,")

    options = Options(
        **{
            field.name: _checked(settings[field.name], field.type, origin(field.name))
            for field in msgspec.structs.fields(Options)
            if field.name in settings
        }
    )
    for name, value in settings.items():
        if name in Options.__struct_fields__ or (isinstance(value, int | float) and value == _OFF.get(name)):
            continue
        if options.do_sample or name not in _OFF_WHEN_GREEDY:
            how = (
                f"Pass {name}={_OFF[name]!r}" if name in _OFF and name in given else "Remove it from the bundle's file"
            )
            if name in _OFF and name not in given:
                how += f", or pass {name}={_OFF[name]!r},"
            raise RequestError(f"{origin(name)} is not supported. {how} to generate without it.")
    for name in _TOKENS:
        if any(token >= vocab_size for token in _listed(getattr(options, name))):
            if name not in given and not name.startswith("forced"):  # as in transformers, it is just never produced
                real = [token for token in _listed(getattr(options, name)) if token < vocab_size]
                options = msgspec.structs.replace(options, **{name: real})
            else:
                raise RequestError(f"{origin(name)} is out of range: token ids run from 0 to {vocab_size - 1:,}.")
    if options.do_sample and options.temperature == 0:
        raise RequestError("temperature must be above 0 for sampling. For greedy decoding, pass do_sample=False.")
    if "do_sample" not in given and not options.do_sample and (idle := [n for n in _SAMPLING if given.get(n)]):
        warnings.warn(f"decoding is greedy, so {' and '.join(idle)} has no effect. Turn on do_sample.", stacklevel=4)
    return options


def count_new_tokens(options: Options, given: dict[str, Any], prompt_length: int, room: int) -> int:
    """How many tokens to generate at most. A default shrinks to the room left; the caller's own figure does not."""
    name = "max_new_tokens"
    if options.max_new_tokens is not None:
        count = options.max_new_tokens
    elif options.max_length is not None:
        name, count = "max_length", options.max_length - prompt_length
        if count < 1:
            raise RequestError(
                f"the prompt has {prompt_length:,} tokens, and max_length is {options.max_length:,}. "
                "Pass max_new_tokens."
            )
    else:
        count = max(DEFAULT_NEW_TOKENS, options.min_new_tokens or 0, options.min_length - prompt_length)
    if given.get(name) is None:
        count = max(min(count, room), 1)
    for name, least in (
        ("min_new_tokens", options.min_new_tokens or 0),
        ("min_length", options.min_length - prompt_length),
    ):
        if given.get(name) is not None and least > count:
            raise RequestError(f"{name}={given[name]} asks for more than the {count:,} new tokens that are allowed.")
    return count


def _checked(value: object, shape: Any, origin: str) -> Any:
    try:
        return msgspec.convert(msgspec.to_builtins(value, enc_hook=lambda array: array.tolist()), shape)
    except (msgspec.ValidationError, AttributeError, UnicodeEncodeError) as error:
        raise RequestError(f"{origin} is not valid: {error}.") from None


def _listed(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]
