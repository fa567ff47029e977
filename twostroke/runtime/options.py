"""Generation options: the caller's, over the model's generation_config.json, over transformers' defaults."""

import difflib
import sys
import warnings
from collections.abc import Callable, Collection
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from twostroke.errors import RequestError, brief, way_out_for
from twostroke.text.values import without_nulls

Natural = Annotated[int, Meta(ge=0)]
Count = Annotated[int, Meta(ge=1)]
Positive = Annotated[float, Meta(gt=0, le=sys.float_info.max)]
Share = Annotated[float, Meta(ge=0, le=1)]
Shift = Annotated[float, Meta(ge=-1e6, le=1e6)]
Text = Annotated[str, Meta(min_length=1)]

# New tokens, where nothing says how many: transformers' default, and one for a reply or a JSON document.
SHORT_ANSWER = 20
LONG_ANSWER = 1024


class Options(msgspec.Struct, frozen=True, kw_only=True):
    """The names and meanings are transformers', and from `seed` on they are ours or OpenAI's."""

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
    bos_token_id: Annotated[Natural | None, Meta(description="the token that an empty prompt starts from")] = None
    eos_token_id: Annotated[Natural | list[Natural], Meta(description="a token that ends generation")] = []
    forced_bos_token_id: Annotated[Natural | None, Meta(description="the token after a one-token prompt")] = None
    forced_eos_token_id: Annotated[
        Natural | Annotated[list[Natural], Meta(min_length=1)] | None,
        Meta(description="the last token, when the length limit is reached"),
    ] = None
    suppress_tokens: Annotated[list[Natural], Meta(description="a token that is never chosen")] = []
    begin_suppress_tokens: Annotated[list[Natural], Meta(description="a token that is never chosen first")] = []
    no_repeat_ngram_size: Annotated[Natural, Meta(description="never repeat a run of this many tokens")] = 0
    num_beams: Annotated[Count, Meta(description="over 1, search with this many beams")] = 1
    length_penalty: Annotated[
        float, Meta(ge=-30, le=30, description="divide a beam's score by its length to this power")
    ] = 1.0
    early_stopping: Annotated[bool | Literal["never"], Meta(description="stop once num_beams beams have ended")] = False
    renormalize_logits: Annotated[bool, Meta(description="normalise a beam's scores after the penalties")] = False
    num_return_sequences: Annotated[int, Meta(ge=1, le=4096, description="beams or samples for each prompt")] = 1
    prompt_lookup_num_tokens: Annotated[
        Natural, Meta(description="guess up to this many tokens from the text so far")
    ] = 0
    num_assistant_tokens: Annotated[Count, Meta(description="how many tokens draft_model guesses at a time")] = 4
    seed: Annotated[Natural | None, Meta(description="make sampling repeatable")] = None
    stop: Annotated[Text | list[Text], Meta(description="end at this string, and leave it out of the text")] = []
    fill_context: Annotated[bool, Meta(description="by default, go on until the context or the cache is full")] = False
    skip_special_tokens: Annotated[bool, Meta(description="leave special tokens out of the text")] = True
    logprobs: Annotated[bool, Meta(description="give each new token's log-probability")] = False
    top_logprobs: Annotated[Natural, Meta(description="also give those of this many of the likeliest tokens")] = 0
    presence_penalty: Annotated[Shift, Meta(description="take this from the logit of each token generated")] = 0.0
    frequency_penalty: Annotated[Shift, Meta(description="take this from it for each time it was generated")] = 0.0
    logit_bias: Annotated[dict[Natural, Shift], Meta(description='add to tokens\' logits, as in {"13": -100}')] = {}
    cache_salt: Annotated[str, Meta(description="reuse only the prefixes of requests with this same salt")] = ""
    json_schema: Annotated[Any, Meta(description="generate JSON that fits this schema")] = None
    draft_model: Annotated[Any, Meta(description="a smaller bundle that guesses the next tokens")] = None
    logits_processors: Any = ()  # functions from the token ids so far and [vocab] logits to new logits

    @property
    def end_tokens(self) -> list[int]:
        return _listed(self.eos_token_id)

    @property
    def forced_end_tokens(self) -> list[int]:
        return _listed(self.forced_eos_token_id)

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs or self.top_logprobs > 0

    @property
    def stop_strings(self) -> list[str]:
        return _listed(self.stop)


_FIELDS = msgspec.structs.fields(Options)
_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_TOKENS = (
    *("bos_token_id", "eos_token_id", "forced_bos_token_id", "forced_eos_token_id"),
    *("suppress_tokens", "begin_suppress_tokens"),
)

# transformers' settings that we do not implement, each with the value that turns it off.
_OFF: dict[str, object] = {
    **dict.fromkeys(("num_beam_groups", "encoder_repetition_penalty", "guidance_scale", "typical_p"), 1),
    **dict.fromkeys(("diversity_penalty", "penalty_alpha", "epsilon_cutoff", "eta_cutoff"), 0),
    "encoder_no_repeat_ngram_size": 0,
    **dict.fromkeys(("token_healing", "remove_invalid_values"), False),
    **dict.fromkeys(("top_h", "bad_words_ids", "force_words_ids", "constraints", "sequence_bias", "dola_layers")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "max_time")),
    "assistant_ensemble_weight": None,
}
_OFF_WHEN_GREEDY = {"typical_p", "epsilon_cutoff", "eta_cutoff", "top_h"}

# Settings that cannot change the tokens of a decoder: bookkeeping, caching and exact speculation.
_INERT = {
    *("transformers_version", "_from_model_config", "pad_token_id", "decoder_start_token_id"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size", "low_memory"),
    *("compile_config", "disable_compile", "continuous_batching_config"),
    *("is_assistant", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_early_exit", "assistant_lookbehind", "target_lookbehind", "speculation_type", "use_mtp"),
    "max_matching_ngram_size",
}


def is_option(name: str) -> bool:
    return name in Options.__struct_fields__ or name in _OFF or name == "pad_token_id"


def unknown_option(name: str, chat_arguments: Collection[str] = ()) -> RequestError:
    known = [*Options.__struct_fields__, *sorted(chat_arguments)]
    close = difflib.get_close_matches(name, known, n=1)
    hint = f"Did you mean {close[0]}?" if close else f"The options are {', '.join(known)}."
    nor = ", and the chat template has no such variable" if chat_arguments else ""
    return RequestError(f"there is no generation option {name}{nor}. {way_out_for(name) or hint}")


def resolve(defaults: dict[str, Any], given: dict[str, Any], vocab_size: int) -> Options:
    """Merges and checks the options of one call. Passing None turns a default off."""
    for name in given:
        if not is_option(name):
            raise unknown_option(name)
    merged = without_nulls(_inherited(defaults, given) | given)
    settings = {name: value for name, value in merged.items() if name not in _INERT}

    def origin(name: str) -> str:
        source = "" if name in given else ", from the model's generation_config.json,"
        return f"{name}={brief(settings[name])}{source}"

    fields = {}
    for field in _FIELDS:
        if field.name in settings:
            fields[field.name] = _checked(settings[field.name], field.type, origin(field.name))
    options = Options(**fields)
    for name, value in settings.items():
        if name not in fields and not _is_off(name, value, options.do_sample):
            way_out = _way_out(name, name in given)
            raise RequestError(f"{origin(name)} is not supported. {way_out} to generate without it.")
    options = _within_vocabulary(options, given, vocab_size, origin)
    _check_combinations(options, given)
    if options.json_schema is not None:
        options = ending_by_grammar(options)
    idle = [name for name in _SAMPLING if given.get(name)]
    if idle and not options.do_sample and "do_sample" not in given:
        warnings.warn(f"decoding is greedy, so {' and '.join(idle)} has no effect. Turn on do_sample.", stacklevel=3)
    return options


def ending_by_grammar(options: Options) -> Options:
    """Only its grammar may say where a JSON document or a required tool call starts and ends."""
    return replace(options, stop=[], forced_bos_token_id=None, forced_eos_token_id=None)


def refuse_with_beams(options: Options, clashes: dict[str, bool]) -> None:
    """`clashes` says which of the things that a beam search cannot do are asked for."""
    for name, is_on in clashes.items():
        if is_on:
            raise RequestError(f"num_beams={options.num_beams} cannot be combined with {name}. Turn one off.")


def count_new_tokens(options: Options, given: dict[str, Any], prompt_length: int, room: int, default: int) -> int:
    """How many tokens to generate at most. A default shrinks to the room left; the caller's own figure does not."""
    name = "max_new_tokens"
    minimums = {"min_new_tokens": options.min_new_tokens or 0, "min_length": options.min_length - prompt_length}
    if options.fill_context and given.get("max_new_tokens") is None and given.get("max_length") is None:
        count = room
    elif options.max_new_tokens is not None:
        count = options.max_new_tokens
    elif options.max_length is not None:
        name = "max_length"
        count = options.max_length - prompt_length
        if count < 1:
            raise RequestError(
                f"the prompt has {prompt_length:,} tokens, and max_length is {options.max_length:,}. "
                "Pass max_new_tokens."
            )
    else:
        default = default if options.json_schema is None else LONG_ANSWER
        count = max(default, *minimums.values())
    if given.get(name) is None:
        count = max(min(count, room), 1)
    for name, least in minimums.items():
        if given.get(name) is not None and least > count:
            raise RequestError(f"{name}={given[name]} asks for more than the {count:,} new tokens that are allowed.")
    return count


def _inherited(defaults: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """What of generation_config.json applies to this call."""
    inherited = {"stop" if name == "stop_strings" else name: value for name, value in defaults.items()}
    for name in "draft_model", "logits_processors":  # a bundle does not choose what is loaded
        if name in inherited:
            raise RequestError(f"{name} cannot be set in generation_config.json. Remove it, and pass it in the call.")
    if inherited.get("cache_implementation") == "quantized":  # the one kind of cache that changes the output
        raise RequestError(
            'cache_implementation="quantized", in the bundle\'s generation_config.json, is not supported. Remove it.'
        )
    inherited.pop("bos_token_id", None)  # an empty prompt is an error unless the caller names a start token
    if given.get("max_length") is not None:
        inherited.pop("max_new_tokens", None)
    if given.get("min_length") is not None:
        inherited.pop("min_new_tokens", None)
    return inherited


def _is_off(name: str, value: object, do_sample: bool) -> bool:
    """Whether a setting that we do not implement would change nothing."""
    if name in _OFF_WHEN_GREEDY and not do_sample:
        return True
    return isinstance(value, int | float) and value == _OFF.get(name)


def _way_out(name: str, is_given: bool) -> str:
    if name not in _OFF:
        return "Remove it from the bundle's file"
    if is_given:
        return f"Pass {name}={_OFF[name]!r}"
    return f"Remove it from the bundle's file, or pass {name}={_OFF[name]!r},"


def _within_vocabulary(
    options: Options, given: dict[str, Any], vocab_size: int, origin: Callable[[str], str]
) -> Options:
    """As in transformers, a token of the bundle's own that is past the vocabulary is just never produced."""
    out_of_range = f"is out of range: token ids run from 0 to {vocab_size - 1:,}."
    for name in _TOKENS:
        tokens = _listed(getattr(options, name))
        real = [token for token in tokens if token < vocab_size]
        if real == tokens:
            continue
        if name in given or name.startswith("forced"):
            raise RequestError(f"{origin(name)} {out_of_range}")
        options = replace(options, **{name: real})
    if max(options.logit_bias, default=0) >= vocab_size:
        raise RequestError(f"{origin('logit_bias')} {out_of_range}")
    if options.top_logprobs > vocab_size:
        raise RequestError(f"{origin('top_logprobs')} is more than the model's {vocab_size:,} tokens.")
    return options


def _check_combinations(options: Options, given: dict[str, Any]) -> None:
    processors = options.logits_processors
    if not isinstance(processors, list | tuple) or not all(map(callable, processors)):
        raise RequestError("logits_processors is a list of functions from (token_ids, logits) to logits.")
    if options.draft_model is not None and given.get("prompt_lookup_num_tokens"):
        raise RequestError("draft_model and prompt_lookup_num_tokens are two ways to guess. Choose one.")
    if options.num_return_sequences > options.num_beams and not options.do_sample:
        raise RequestError("num_return_sequences needs at least as many num_beams, or do_sample=True.")
    if options.num_beams > 1:
        clashes = {
            "do_sample": options.do_sample,
            "json_schema": options.json_schema is not None,
            "draft_model": bool(given.get("draft_model")),
            "prompt_lookup_num_tokens": bool(given.get("prompt_lookup_num_tokens")),
        }
        refuse_with_beams(options, clashes)
    if options.do_sample and options.temperature == 0:
        raise RequestError("temperature must be above 0 for sampling. For greedy decoding, pass do_sample=False.")


def _checked(value: object, shape: Any, origin: str) -> Any:
    if shape is Any or get_args(shape)[:1] == (Any,):
        return value
    try:
        plain = msgspec.to_builtins(value, enc_hook=lambda array: array.tolist(), str_keys=True)
        return msgspec.convert(plain, shape, str_keys=True)
    except (msgspec.ValidationError, AttributeError, UnicodeEncodeError, RecursionError) as error:
        raise RequestError(f"{origin} is not valid: {error}.") from None


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
