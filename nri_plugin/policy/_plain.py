"""The usual pinned container, on which nothing bears but its size: the search's first answer is its place.

The rules would give it the same grant, and they decide wherever this gives none.
"""

from dataclasses import fields
from operator import attrgetter

from nri_plugin.policy._request import Mode, Request
from nri_plugin.policy._rules import RULES
from nri_plugin.policy.ledger import Grant, Ledger
from nri_plugin.policy.memory import ORDINARY
from nri_plugin.policy.search import Budget, Search
from nri_plugin.policy.workload import Pod, QoS, Resources

# Any setting at all, even one that is added later, leaves a container to the rules.
_settings = attrgetter(*(f.name for f in fields(Request) if f.name not in ("pod", "name", "resources")))
_NO_SETTINGS = _settings(Request(Pod("", "", "", "", QoS.GUARANTEED), "", Resources(), Mode.EXCLUSIVE))
_KEYLESS_APPLIES = [rule.applies for rule in RULES if not rule.key]  # such rules need no annotation


def pin_plainly(request: Request, ledger: Ledger) -> Grant | None:
    if not _is_plain(request, ledger):
        return None
    memory = ledger.memory.need(request.resources, {})
    if min(memory.rooms[0]) < memory.wants[ORDINARY]:  # only then does its memory favour some nodes
        return None
    free = ledger._free(ledger.pools.allocatable)
    search = Search(ledger.domains, request.count, Budget(), ledger.prospects)
    if not (fit := search.best(free.mask)) or request.count > ledger.spare:
        return None
    cpus = search.take(fit)
    mems = ledger.memory.mems(cpus, memory)
    return Grant(request, Mode.EXCLUSIVE, cpus, cpus, cpus, mems, free_before=free)


def _is_plain(request: Request, ledger: Ledger) -> bool:
    size = request.resources
    if _settings(request) != _NO_SETTINGS or size.memory_request is not None or size.hugepages:
        return False
    # The rest of its pod, confined containers and kinds of cores each make some CPUs better than others.
    if request.pod.uid in ledger.located or ledger.demand or ledger.domains.machine.kinds:
        return False
    return not [applies for applies in _KEYLESS_APPLIES if applies(request, ledger)]
