"""The scheduler against a model of the cache that stores, with each entry, the whole history that led to it."""

from contextlib import suppress
from dataclasses import replace
from unittest import mock

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from twostroke import RequestError
from twostroke.runtime import slots
from twostroke.runtime.batch import Capacity, Limits
from twostroke.runtime.capacity import least_window_pages
from twostroke.runtime.scheduler import Scheduler
from twostroke.runtime.sequences import Group, TokenSequence

LIMIT = 12
SEATS = 4
TOKEN = st.integers(0, 1)  # so that prompts often share a prefix


class Machine(RuleBasedStateMachine):
    @initialize(
        page_size=st.sampled_from([1, 3, LIMIT]),
        room=st.integers(1, 5),
        budget=st.integers(1, 9),
        window=st.sampled_from([0, 1, 2, 4]),
        states=st.sampled_from([0, 5, 2 * SEATS, 4 * SEATS]),
        keeps_idle=st.booleans(),
    )
    def start(self, page_size, room, budget, window, states, keeps_idle):
        limits = Limits(SEATS, LIMIT, step_tokens=budget)
        window_pages = least_window_pages(window, page_size, limits)
        self.capacity = Capacity(page_size, room * LIMIT // page_size, window, window_pages, states)
        self.scheduler = Scheduler(self.capacity, limits, keeps_idle)
        self.pages = self.scheduler.pages
        self.window_memory = {}
        self.states = {}
        self.budget = budget
        self.memory = {}
        self.groups = []
        self.backed = 0  # pages that have memory
        self.is_short = False

    def reserve(self, pages):
        if not self.is_short:
            self.backed = max(self.backed, pages)
        return min(pages, self.backed)

    @rule(is_short=st.booleans())
    def change_the_free_memory(self, is_short):
        self.is_short = is_short
        if not self.scheduler.waiting:
            self.scheduler.lift_shortage()

    def slot(self, sequence, index):
        page, offset = divmod(index, self.pages.page_size)
        return sequence.pages[page], offset

    def sequences(self):
        return [sequence for group in self.scheduler.running for sequence in group.sequences]

    @rule(
        prompts=st.lists(st.lists(TOKEN, min_size=1, max_size=8), min_size=1, max_size=2),
        room=st.integers(0, 4),
        beams=st.integers(1, 3),
        caller=st.integers(0, 3),
        salt=st.sampled_from([None, b"a", b"b"]),
    )
    def arrive(self, prompts, room, beams, caller, salt):
        sequences = [TokenSequence.of_prompt(prompt, salt) for prompt in prompts]
        group = Group(sequences, max(map(len, prompts)) + room, len(prompts), caller=caller)
        if len(prompts) == 1 and beams > 1:
            group.seats = beams
            group.shared_prompt = len(prompts[0])
        with suppress(RequestError):  # it could never fit
            self.scheduler.add(group)
            self.groups.append(group)

    @rule(times=st.integers(1, 3))
    def step(self, times):
        for _ in range(times):
            step = self.scheduler.schedule(self.reserve)
            chunks = {sequence: chunk for each in step.chunks.values() for sequence, chunk in each.items()}
            assert all(each in chunks for each in self.sequences() if each.pending and each.cached >= each.logits_from)
            assert sum(len(chunk.token_ids) for chunk in chunks.values()) <= self.budget + SEATS
            assert all(max(chunk.pages) < self.backed for chunk in chunks.values())
            assert chunks or not self.scheduler.waiting or self.pages.usable < self.pages.page_count
            for group in self.scheduler.stuck():
                tokens = [len(sequence.token_ids) for sequence in group.sequences]
                needed = sum(map(self.pages.pages_for, tokens)) + group.seats - len(tokens)
                assert (self.scheduler._most_pages(group) if group.shared_prompt else needed) > self.pages.usable
                self.scheduler.release(group)
                self.groups.remove(group)
            for _, copy in step.copies:
                memory = self.window_memory if copy.windowed else self.memory
                memory |= {(copy.destination, i): memory[copy.source, i] for i in range(copy.tokens)}
            if self.capacity.window:
                self.run_windowed_layer(chunks)
            if self.capacity.slots:
                self.run_recurrent_layer(chunks)
            for sequence, chunk in chunks.items():
                for index in range(chunk.cached, chunk.cached + len(chunk.token_ids)):
                    self.memory[self.slot(sequence, index)] = sequence.salt, sequence.token_ids[: index + 1]
            for group, own in step.chunks.items():
                self.scheduler.commit(group, own)
                if not group.has_work:
                    self.scheduler.notice_pause()

    def run_windowed_layer(self, chunks):
        def place(chunk, index):
            return chunk.window_pages[index // self.pages.page_size], index % self.pages.page_size

        for sequence, chunk in chunks.items():
            for index in range(chunk.cached, chunk.cached + len(chunk.token_ids)):
                self.window_memory[place(chunk, index)] = sequence.salt, sequence.token_ids[: index + 1]
        for sequence, chunk in chunks.items():
            for index in range(max(chunk.cached - self.capacity.window + 1, 0), chunk.cached + len(chunk.token_ids)):
                assert self.window_memory[place(chunk, index)] == (sequence.salt, sequence.token_ids[: index + 1])

    def run_recurrent_layer(self, chunks):
        written = {chunk.write_slot for chunk in chunks.values()}
        assert len(written) == len(chunks)
        for sequence, chunk in chunks.items():
            if chunk.cached:
                assert chunk.read_slot not in written
                assert self.states[chunk.read_slot] == (sequence.salt, sequence.token_ids[: chunk.cached])
            self.states[chunk.write_slot] = sequence.salt, sequence.token_ids[: chunk.cached + len(chunk.token_ids)]

    @rule()
    def forget_idle(self):
        self.scheduler.forget_idle()

    def paused(self):
        """Those that wait for their caller, whether or not they were set aside meanwhile."""
        running = self.scheduler.running
        waiting = self.scheduler.waiting
        return [group for group in self.groups if (not group.has_work if group in running else group not in waiting)]

    @precondition(lambda self: self.paused())
    @rule(data=st.data(), action=st.sampled_from(["append", "reorder", "truncate"]))
    def act(self, data, action):
        group = data.draw(st.sampled_from(self.paused()))
        if action == "append":
            for sequence in group.sequences:
                new = data.draw(st.lists(TOKEN, min_size=1, max_size=2))
                sequence.token_ids += new[: group.max_tokens - len(sequence.token_ids)]
            self.scheduler.add(group)
        elif action == "reorder":
            most = group.seats if group.shared_prompt else 3
            parents = data.draw(st.lists(st.integers(0, len(group.sequences) - 1), min_size=1, max_size=most))
            with suppress(RequestError):
                self.scheduler.check_fits(replace(group, seats=max(group.seats, len(parents))))
                if group in self.scheduler.running or not group.shared_prompt:
                    self.scheduler.reorder(group, parents)
        elif not group.shared_prompt:
            sequence = data.draw(st.sampled_from(group.sequences))
            del sequence.token_ids[data.draw(st.integers(1, len(sequence.token_ids))) :]
            self.scheduler.cache.truncate(sequence, len(sequence.token_ids))
            sequence.logits_from = min(sequence.logits_from, len(sequence.token_ids) - 1)

    @precondition(lambda self: self.groups)
    @rule(data=st.data())
    def cancel(self, data):
        self.scheduler.release(self.groups.pop(data.draw(st.integers(0, len(self.groups) - 1))))

    @invariant()
    def every_sequence_reads_its_own_history_under_its_own_salt(self):
        for sequence in self.sequences():
            for index in range(sequence.cached):
                assert self.memory[self.slot(sequence, index)] == (sequence.salt, sequence.token_ids[: index + 1])

    @invariant()
    def no_page_is_lost(self):
        assert self.pages.used == len({page for sequence in self.sequences() for page in sequence.pages})
        assert sum(group.seats for group in self.scheduler.running) <= SEATS

    def teardown(self):
        """Nothing starves, even though no group that has finished its work is released."""
        if not hasattr(self, "scheduler"):
            return
        for _ in range(SEATS * LIMIT * len(self.groups)):
            self.step(1)
            self.every_sequence_reads_its_own_history_under_its_own_salt()
        assert self.paused() == self.groups
        for group in self.groups:
            self.scheduler.release(group)
        assert not self.pages.used
        assert self.scheduler.cache.slots.available == self.capacity.slots


@mock.patch.multiple(slots, _WORTH_KEEPING=2, _TAIL=1)  # so that such short prompts have snapshots
def test_any_order_of_events():
    run_state_machine_as_test(Machine, settings=settings(max_examples=200, stateful_step_count=60))


def group_of(prompt, new=1, seats=1, salt=None, **more):
    return Group([TokenSequence.of_prompt(prompt, salt)], len(prompt) + new - 1, seats, **more)


def serve(scheduler, arrivals, steps=10_000):
    """Runs groups to their full length. `arrivals` has them by step. Gives each one's last step, and the most pages."""
    finished = {}
    most = 0
    for index in range(steps):
        for group in arrivals.get(index, ()):
            scheduler.add(group)
        step = scheduler.schedule(reserve=lambda pages: pages)
        most = max(most, scheduler.pages.used)
        for group, chunks in step.chunks.items():
            scheduler.commit(group, chunks)
            if not group.has_work and len(group.sequences[0].token_ids) == group.max_tokens:
                scheduler.release(group)
                finished[group] = index
            elif not group.has_work:
                group.sequences[0].token_ids.append(index)
        if not step.chunks and index > max(arrivals):
            break
    return finished, most


@pytest.mark.parametrize(("new", "seats", "words"), [(9, 1, "cache_bytes"), (1, 5, "max_batch")])
def test_a_group_that_can_never_fit_is_refused_at_once(new, seats, words):
    with pytest.raises(RequestError, match=words):
        Scheduler(Capacity(4, 2), Limits(SEATS, LIMIT)).add(group_of([1], new, seats))


@pytest.mark.parametrize(
    "others",
    [[group_of([1] * 30_000)], [group_of([1] * 9, 500, caller="list") for _ in range(2000)]],
    ids=["long prompt", "long list"],
)
def test_a_short_request_takes_no_more_steps_than_it_would_alone(others):
    short = group_of([2] * 20, new=5)
    finished, _ = serve(Scheduler(Capacity(16, 4096), Limits(8, 32_768)), {0: others, 3: [short]}, steps=20)
    assert finished == {short: 3 + 4}


def test_a_short_request_does_not_wait_for_a_shared_prefix_that_is_queued_behind_a_long_prompt():
    listed = [group_of(prompt, salt=b"", caller="list") for prompt in ([1] * 30_000, [2] * 100 + [3])]
    short = group_of([2] * 100 + [4], salt=b"")
    finished, _ = serve(Scheduler(Capacity(16, 4096), Limits(8, 32_768)), {0: listed, 1: [short]}, steps=3)
    assert finished == {short: 1}


def test_a_small_newcomer_passes_any_number_of_requests_that_do_not_fit():
    large = [group_of([1] * 60, new=30) for _ in range(200)]
    small = group_of([2], new=2)
    finished, _ = serve(Scheduler(Capacity(1, 100), Limits(8, 100)), {0: large, 1: [small]}, steps=4)
    assert finished == {small: 2}


def test_a_step_that_several_callers_wait_for_may_be_shorter():
    scheduler = Scheduler(Capacity(16, 4096), Limits(8, 4096, shared_step_tokens=64))
    sizes = []
    for group in group_of([1] * 3000), group_of([2] * 20):
        scheduler.add(group)
        step = scheduler.schedule(reserve=lambda pages: pages)
        sizes.append([len(chunk.token_ids) for chunks in step.chunks.values() for chunk in chunks.values()])
    assert sizes == [[512], [44, 20]]


def test_a_request_that_does_not_fit_blocks_no_smaller_one_and_is_not_starved():
    first = group_of([1] * 40, new=20)
    large = group_of([2] * 90, new=2)
    small = {index: [group_of([3], new=6)] for index in range(2, 200, 2)}
    finished, _ = serve(Scheduler(Capacity(1, 100), Limits(8, 100)), {0: [first], 1: [large]} | small)
    assert finished[small[2][0]] == 2 + 5
    assert finished[large] == finished[first] + 2
    assert len(finished) == 2 + len(small)


@pytest.mark.parametrize("capacity", [Capacity(8, 64), Capacity(8, 12), Capacity(8, 64, slots=12)])
def test_the_short_way_to_a_decode_step_gives_the_step_that_the_long_way_does(capacity):
    def steps(way):
        scheduler = Scheduler(capacity, Limits(4, 100))
        found = []

        def schedule(reserve):
            step = way(scheduler, reserve)
            found.append(repr([list(chunks.values()) for chunks in step.chunks.values()]))
            return step

        scheduler.schedule = schedule
        serve(scheduler, {index: [group_of([1] * (11 + index), new=30, salt=b"")] for index in (0, 2, 9)})
        return found

    expected = steps(Scheduler._full_step)
    with mock.patch.object(Scheduler, "_full_step", autospec=True, side_effect=Scheduler._full_step) as long_way:
        assert steps(Scheduler.schedule) == expected
    assert long_way.call_count < 0.6 * len(expected)


def test_requests_that_share_a_prompt_hold_it_once():
    groups = [group_of([*range(2000), index], new=20, salt=b"") for index in range(64)]
    finished, most = serve(Scheduler(Capacity(16, 125 + 64 * 2), Limits(64, 4096)), {0: groups})
    assert (most, max(finished.values())) == (125 + 64 * 2, 4 + 19)


def test_requests_that_may_run_to_the_end_of_the_context_run_side_by_side():
    scheduler = Scheduler(Capacity(16, 64), Limits(8, 1024))
    groups = [group_of([index], new=1024) for index in range(8)]
    serve(scheduler, {0: groups}, steps=128)
    assert scheduler.running == groups
    assert len(serve(scheduler, {0: []})[0]) == 8
