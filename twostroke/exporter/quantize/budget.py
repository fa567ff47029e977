"""Which matrices of an int4 bundle get 8 bits."""


def choose_for_8_bits(losses: dict[str, float], costs: dict[str, float], room: float, aim: float) -> set[str]:
    """From each matrix's loss at 4 bits and the bytes that 8 would add: those that lose the most for their size."""

    def loss_without(chosen: set[str]) -> float:
        return sum(loss for name, loss in losses.items() if name not in chosen)

    def fill(order: list[str]) -> set[str]:
        chosen: set[str] = set()
        left = room
        for name in order:
            if costs[name] <= left and loss_without(chosen) > aim:
                chosen.add(name)
                left -= costs[name]
        return chosen

    by_worth = sorted(losses, key=lambda name: -losses[name] / costs[name])
    chosen = fill(by_worth)
    if loss_without(chosen) <= aim or len(chosen) == len(losses):
        return chosen
    # Small matrices may have taken the room of a large one that loses more than all of them, as a head can.
    worst = max((name for name in by_worth if name not in chosen), key=lambda name: losses[name])
    worst_first = fill([worst, *(name for name in by_worth if name != worst)])
    return min(chosen, worst_first, key=loss_without)
