"""The scheduler against a model of the cache that stores each token where the page table says."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from twostroke import RequestError
from twostroke.runtime.batch import Limits
from twostroke.runtime.pages import PageAllocator
from twostroke.runtime.scheduler import Scheduler, Sequence

LIMIT = 20


class Machine(RuleBasedStateMachine):
    @initialize(page_size=st.sampled_from([1, 4, LIMIT]), sequences=st.integers(1, 4), step_tokens=st.integers(1, 9))
    def start(self, page_size, sequences, step_tokens):
        self.pages = PageAllocator(sequences * LIMIT // page_size, page_size)
        self.scheduler = Scheduler(self.pages, Limits(3, LIMIT, step_tokens=step_tokens))
        self.memory = {}

    def slot(self, sequence, index):
        page, offset = divmod(index, self.pages.page_size)
        return sequence.pages[page], offset

    def pick(self, data):
        return data.draw(st.sampled_from(self.scheduler.running))

    @rule(prompt=st.lists(st.integers(0, 2), min_size=1, max_size=12), room=st.integers(0, 8))
    def arrive(self, prompt, room):
        self.scheduler.add(Sequence(prompt, len(prompt) + room, len(prompt) - 1))

    @rule()
    def step(self):
        step = self.scheduler.schedule()
        for copy in step.copies:
            self.memory |= {(copy.destination, i): self.memory[copy.source, i] for i in range(copy.tokens)}
        for sequence, chunk in step.chunks.items():
            for index in range(chunk.cached, chunk.cached + len(chunk.token_ids)):
                self.memory[self.slot(sequence, index)] = sequence.token_ids[: index + 1]
        self.scheduler.commit(step)

    @precondition(lambda self: self.scheduler.running)
    @rule(data=st.data(), token=st.integers(0, 2), action=st.sampled_from(["append", "fork", "truncate", "release"]))
    def act(self, data, token, action):
        sequence = self.pick(data)
        if action == "append" and len(sequence.token_ids) < sequence.limit:
            sequence.token_ids.append(token)
        elif action == "fork":
            self.scheduler.fork(sequence)
        elif action == "truncate":
            self.scheduler.truncate(sequence, data.draw(st.integers(1, len(sequence.token_ids))))
        elif action == "release":
            self.scheduler.release(sequence)

    @invariant()
    def every_sequence_reads_its_own_history(self):
        for sequence in self.scheduler.running:
            for index in range(sequence.cached):
                assert self.memory[self.slot(sequence, index)] == sequence.token_ids[: index + 1]

    @invariant()
    def no_page_is_lost(self):
        assert self.pages.used == len({page for sequence in self.scheduler.running for page in sequence.pages})
        assert len(self.scheduler.running) <= 3

    def teardown(self):
        """Nothing starves: releasing each sequence as it finishes drains the queue."""
        if not hasattr(self, "scheduler"):
            return
        for _ in range(LIMIT * (len(self.scheduler.waiting) + len(self.scheduler.running))):
            self.step()
            for sequence in [each for each in self.scheduler.running if not each.pending]:
                self.scheduler.release(sequence)
        assert not self.scheduler.waiting
        assert not self.pages.used


TestScheduler = Machine.TestCase
TestScheduler.settings = settings(max_examples=150, stateful_step_count=60)


def test_a_sequence_that_can_never_fit_is_refused_at_once():
    scheduler = Scheduler(PageAllocator(2, 4), Limits(3, LIMIT))
    with pytest.raises(RequestError, match="cache_bytes"):
        scheduler.add(Sequence([1], limit=9, logits_from=0))
