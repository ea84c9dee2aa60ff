"""Fits the memory that is promised into the nodes that each container may use: a maximum flow.

What then fits in the room that is left keeps every set of nodes able to hold all that is bound inside it.
"""

from collections import Counter, deque
from collections.abc import Sequence

_Allowed = tuple[int, ...]
Promises = dict[tuple[int, _Allowed], int]  # bytes, by the node beside their CPUs and the nodes allowed them


def room_after(
    promises: Promises,
    capacities: Sequence[int],
    distances: Sequence[Sequence[int]],
    home: Sequence[int] = (),
    wanted: int = 0,
) -> list[int]:
    """Return bytes left on each node. Like the kernel, it fills a container's own node, and then the nearest.

    Promises that may be kept elsewhere then move out of `home`, until that has `wanted` bytes left.
    """
    room = list(capacities)
    for (node, _), size in promises.items():
        room[node] -= size
    if min(room) >= 0 and not home:
        return room

    room = list(capacities)
    placed: list[Counter[_Allowed]] = [Counter() for _ in room]

    def put(node: int, allowed: _Allowed, size: int) -> int:
        size = min(size, room[node])
        room[node] -= size
        placed[node][allowed] += size
        return size

    narrowest_first = sorted(promises, key=lambda key: (len(key[1]), key))
    left = {
        key: promises[key] - (put(*key, promises[key]) if key[0] in key[1] else 0) for key in narrowest_first
    }
    for (node, allowed), size in left.items():
        nearest_first = sorted(allowed, key=distances[node].__getitem__) if size else ()
        for other in nearest_first:
            size -= put(other, allowed, size)
        while size and (freed := _make_room(nearest_first, size, room, placed)) is not None:
            size -= put(freed, allowed, size)
    while (short := wanted - sum([room[node] for node in home])) > 0:
        if _make_room(home, short, room, placed) is None:
            break
    return room


def _make_room(
    full: Sequence[int], size: int, room: list[int], placed: list[Counter[_Allowed]]
) -> int | None:
    """Move others' bytes along a shortest chain of nodes, and return the one of `full` that has room."""
    chains: dict[int, list[tuple[int, _Allowed, int]]] = {node: [] for node in full}
    queue = deque(full)
    while queue:
        node = queue.popleft()
        for allowed in +placed[node]:
            for target in (each for each in allowed if each not in chains):
                chain = chains[target] = [*chains[node], (node, allowed, target)]
                if not room[target]:
                    queue.append(target)
                    continue
                size = min(size, room[target], *(placed[source][whose] for source, whose, _ in chain))
                for source, whose, destination in chain:
                    placed[source][whose] -= size
                    placed[destination][whose] += size
                room[target] -= size
                room[chain[0][0]] += size
                return chain[0][0]
    return None
