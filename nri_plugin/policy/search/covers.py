"""Ways to reach a total from few parts."""

from collections.abc import Iterator, Sequence
from itertools import accumulate


def fewest(sizes: Sequence[int], need: int) -> int:
    """Return how many of `sizes`, which run from large to small, it takes.

    One more than all if they fall short.
    """
    for count, size in enumerate(sizes):
        if need <= 0:
            return count
        need -= size
    return len(sizes) + (need > 0)


def covers(sizes: Sequence[int], need: int, count: int, kinds: Sequence[object] = ()) -> Iterator[list[int]]:
    """Return the indexes of every `count` parts that reach `need`, the largest first, with no dead ends.

    `sizes` run from large to small. Neighbours of equal `kinds` are interchangeable, and tried once.
    The caller stops when it has seen enough: there may be very many.
    """
    sums = [0, *accumulate(sizes)]
    if count > len(sizes) or sums[count] < need:
        return
    picks = list(range(count))
    while True:
        yield picks
        total = sum([sizes[pick] for pick in picks])
        for slot in range(count - 1, -1, -1):
            total -= sizes[picks[slot]]
            start = picks[slot] + 1
            while start < len(kinds) and kinds[start] == kinds[start - 1]:
                start += 1
            end = start + count - slot
            if end <= len(sizes) and total + sums[end] - sums[start] >= need:
                picks = [*picks[:slot], *range(start, end)]
                break
        else:
            return
