"""The scheduler against a model of the cache that stores, in each slot, the whole history that was written there."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from twostroke import RequestError
from twostroke.runtime.batch import Limits
from twostroke.runtime.pages import PageAllocator
from twostroke.runtime.scheduler import Group, Scheduler, Sequence

LIMIT, ROWS = 12, 4
TOKEN = st.integers(0, 1)  # so that prompts often share a prefix


class Machine(RuleBasedStateMachine):
    @initialize(
        page_size=st.sampled_from([1, 3, LIMIT]), rows=st.integers(2, 5), budget=st.integers(1, 9), reuse=st.booleans()
    )
    def start(self, page_size, rows, budget, reuse):
        self.pages = PageAllocator(rows * LIMIT // page_size, page_size, reuse)
        self.scheduler = Scheduler(self.pages, Limits(ROWS, LIMIT, step_tokens=budget))
        self.budget, self.memory = budget, {}

    def slot(self, sequence, index):
        page, offset = divmod(index, self.pages.page_size)
        return sequence.pages[page], offset

    def sequences(self):
        return [sequence for group in self.scheduler.running for sequence in group.sequences]

    @rule(prompt=st.lists(TOKEN, min_size=1, max_size=8), room=st.integers(0, 4), width=st.integers(1, 2))
    def arrive(self, prompt, room, width):
        self.scheduler.add(Group([Sequence(prompt, len(prompt) - 1)], len(prompt) + room, width))

    @rule(times=st.integers(1, 3))
    def step(self, times):
        for _ in range(times):
            decoding = [each for each in self.sequences() if each.pending and each.cached >= max(each.logits_from, 1)]
            step = self.scheduler.schedule()
            chunks = {sequence: chunk for each in step.chunks.values() for sequence, chunk in each.items()}
            assert all(sequence in chunks for sequence in decoding)
            assert sum(len(chunk.token_ids) for chunk in chunks.values()) <= self.budget + ROWS
            for copy in step.copies:
                self.memory |= {(copy.destination, i): self.memory[copy.source, i] for i in range(copy.tokens)}
            for sequence, chunk in chunks.items():
                for index in range(chunk.cached, chunk.cached + len(chunk.token_ids)):
                    self.memory[self.slot(sequence, index)] = sequence.token_ids[: index + 1]
            self.scheduler.commit(step)

    @precondition(lambda self: self.scheduler.running)
    @rule(data=st.data(), token=TOKEN, action=st.sampled_from(["append", "reorder", "truncate", "cancel"]))
    def act(self, data, token, action):
        group = data.draw(st.sampled_from(self.scheduler.running))
        sequence = data.draw(st.sampled_from(group.sequences))
        if action == "append" and len(sequence.token_ids) < group.limit:
            sequence.token_ids.append(token)
        elif action == "reorder":
            parents = data.draw(st.lists(st.integers(0, len(group.sequences) - 1), min_size=1, max_size=3))
            try:
                self.scheduler.reorder(group, parents)
            except RequestError:
                assert len(parents) > group.width
        elif action == "truncate":
            del sequence.token_ids[data.draw(st.integers(1, len(sequence.token_ids))) :]
            self.scheduler.truncate(sequence, len(sequence.token_ids))
            sequence.logits_from = min(sequence.logits_from, len(sequence.token_ids) - 1)
        elif action == "cancel":
            self.scheduler.release(data.draw(st.sampled_from([group, *self.scheduler.waiting])))

    @invariant()
    def every_sequence_reads_its_own_history(self):
        for sequence in self.sequences():
            for index in range(sequence.cached):
                assert self.memory[self.slot(sequence, index)] == sequence.token_ids[: index + 1]

    @invariant()
    def no_page_is_lost(self):
        assert self.pages.used == len({page for sequence in self.sequences() for page in sequence.pages})
        assert len(self.sequences()) <= ROWS

    def teardown(self):
        """Nothing starves: releasing each group as it finishes drains the queue."""
        if not hasattr(self, "scheduler"):
            return
        for _ in range(ROWS * LIMIT * (len(self.scheduler.waiting) + len(self.scheduler.running))):
            self.step(1)
            self.every_sequence_reads_its_own_history()
            for group in list(self.scheduler.running):
                if not any(sequence.pending for sequence in group.sequences):
                    self.scheduler.release(group)
        assert not self.scheduler.waiting
        assert not self.pages.used


TestScheduler = Machine.TestCase
TestScheduler.settings = settings(max_examples=200, stateful_step_count=60)


@pytest.mark.parametrize(("limit", "width", "words"), [(9, 1, "cache_bytes"), (1, 5, "max_batch")])
def test_a_group_that_can_never_fit_is_refused_at_once(limit, width, words):
    scheduler = Scheduler(PageAllocator(2, 4), Limits(ROWS, LIMIT))
    with pytest.raises(RequestError, match=words):
        scheduler.add(Group([Sequence([1], 0)], limit, width))
