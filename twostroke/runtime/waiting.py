"""The groups that wait to start, in one queue for each caller."""

from collections import OrderedDict
from itertools import chain, count, islice

from twostroke.runtime.sequences import Group


class WaitingGroups:
    """No operation's time grows with their number."""

    def __init__(self) -> None:
        self._queues: OrderedDict[object, OrderedDict[Group, None]] = OrderedDict()  # the next caller's first
        self._tickets = count(1)

    def __bool__(self) -> bool:
        return bool(self._queues)

    def __contains__(self, group: Group) -> bool:
        return group in self._queues.get(group.caller, ())

    def add(self, group: Group) -> None:
        queue = self._queues.setdefault(group.caller, OrderedDict())
        group.ticket = 0 if queue else next(self._tickets)
        queue[group] = None

    def put_back(self, group: Group) -> None:
        """For one that was set aside. It keeps its ticket, and goes first."""
        queue = self._queues.setdefault(group.caller, OrderedDict())
        queue[group] = None
        queue.move_to_end(group, last=False)
        self._queues.move_to_end(group.caller, last=False)

    def remove(self, group: Group) -> None:
        queue = self._queues[group.caller]
        del queue[group]
        if not queue:
            del self._queues[group.caller]
            return
        first = next(iter(queue))
        if not first.ticket:
            first.ticket = next(self._tickets)
            self._queues.move_to_end(group.caller)

    def fronts(self, callers: int) -> list[Group]:
        """The first group of each of this many of the next callers, and of as many of the newest."""
        queues = self._queues.values()
        ends = chain(islice(queues, callers), islice(reversed(queues), callers))
        return list(dict.fromkeys(next(iter(queue)) for queue in ends))
