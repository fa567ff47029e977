"""The frame that chat completions and completions share, streamed or whole."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from twostroke.runtime.events import Usage
from twostroke.server.exchange import DONE, Json, Stream, event
from twostroke.server.generating import StreamOptions, usage_json

Choices = AsyncGenerator[Json, None]  # pieces of them, each with its index


async def streamed(heading: Json, choices: Choices, usage: Callable[[], Usage], options: StreamOptions) -> Stream:
    async with aclosing(choices):
        async for choice in choices:
            chunk = {**heading, "choices": [choice]}
            if options.include_usage:
                chunk["usage"] = usage_json(usage()) if options.continuous_usage_stats else None
            yield event(chunk)
    if options.include_usage:
        yield event({**heading, "choices": [], "usage": usage_json(usage())})
    yield DONE


async def whole(
    heading: Json, choices: Choices, usage: Callable[[], Usage], join: Callable[[list[Json]], Json]
) -> Json:
    """Joins what a stream would give, so that the two cannot differ."""
    pieces: dict[int, list[Json]] = {}
    async with aclosing(choices):
        async for choice in choices:
            pieces.setdefault(choice["index"], []).append(choice)
    return {**heading, "choices": [join(pieces[index]) for index in sorted(pieces)], "usage": usage_json(usage())}
