"""Runs the inputs of requests that arrive together through an encoder together."""

import asyncio
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from twostroke.runtime.encoder_inputs import Input
from twostroke.runtime.pooling import Floats

_TURN = 32  # inputs of one request in one pass, so that a large one holds up no other, and stops if its client leaves


class _Waiter(NamedTuple):
    inputs: list[Input]
    outputs: asyncio.Future[Floats]


class Batcher:
    """It never waits for company: a pass takes whatever arrived during the last."""

    def __init__(self, run: Callable[[list[Input]], Floats]) -> None:
        self._run = run
        self._waiting: list[_Waiter] = []
        self._task: asyncio.Task[None] | None = None

    async def __call__(self, inputs: list[Input]) -> Floats:
        order = np.argsort([len(each.tokens.ids) for each in inputs], kind="stable")  # neighbours in length pad least
        turns = []
        for start in range(0, len(order), _TURN):
            turns.append(await self._take_turn([inputs[index] for index in order[start : start + _TURN]]))
        outputs: Floats = np.concatenate(turns)[np.argsort(order)]
        return outputs

    async def _take_turn(self, inputs: list[Input]) -> Floats:
        waiter = _Waiter(inputs, asyncio.get_running_loop().create_future())
        self._waiting.append(waiter)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._drain())
        return await waiter.outputs

    async def _drain(self) -> None:
        while self._waiting:
            waiters = [waiter for waiter in self._waiting if not waiter.outputs.cancelled()]
            self._waiting = []
            await self._pass(waiters)

    async def _pass(self, waiters: list[_Waiter]) -> None:
        try:
            outputs = await asyncio.to_thread(self._run, [each for waiter in waiters for each in waiter.inputs])
        except Exception as error:
            if len(waiters) > 1:  # so that only the one at fault fails
                for waiter in waiters:
                    await self._pass([waiter])
            elif waiters and not waiters[0].outputs.cancelled():
                waiters[0].outputs.set_exception(error)
            return
        ends = accumulate(len(waiter.inputs) for waiter in waiters)
        for waiter, end in zip(waiters, ends, strict=True):
            if not waiter.outputs.cancelled():
                waiter.outputs.set_result(outputs[end - len(waiter.inputs) : end])
