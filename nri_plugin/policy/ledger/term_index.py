"""Which placed pods each term selects, and whose terms select each pod, without a walk over all of them."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from nri_plugin.model.pod import Pod
from nri_plugin.model.selectors import Operator
from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.request.terms import Term
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.domains import Level

T = TypeVar("T")
_Tag = tuple[str, ...]  # a namespace, alone or with a label's key, or with its key and value


class Effect(NamedTuple):
    """What a running pod's term means for a pod that it selects."""

    level: Level
    attracts: bool
    binding: bool


class PodGroup:
    """Some placed containers, summed up by where they are."""

    __slots__ = ("by_uid", "weights")

    def __init__(self) -> None:
        self.by_uid: dict[str, list[tuple[Grant, int]]] = {}
        self.weights: Counter[int] = Counter()  # by the mask of their CPUs

    def count(self, grant: Grant, weight: int) -> None:
        """Add a grant, or with a negative weight or sign take it out."""
        own = self.by_uid.setdefault(uid := grant.request.pod.uid, [])
        own.append((grant, weight)) if weight > 0 else own.remove((grant, -weight))
        self.weights[grant.cpus.mask] += weight
        if not own:
            del self.by_uid[uid]
        if not self.weights[grant.cpus.mask]:
            del self.weights[grant.cpus.mask]


class OtherPods(Sequence[Pod]):
    """The pods of some groups, less one's own. They are listed only if asked for, as for a refusal."""

    def __init__(self, groups: Iterable[PodGroup], own_uid: str) -> None:
        self._groups, self._own_uid = list(groups), own_uid
        self.weights: Counter[int] = Counter()
        for group in self._groups:
            self.weights.update(group.weights)
            for grant, weight in group.by_uid.get(own_uid, ()):
                self.weights[grant.cpus.mask] -= weight
        self.cpus = CpuSet.union(CpuSet(mask) for mask, weight in self.weights.items() if weight)

    def __iter__(self) -> Iterator[Pod]:
        for group in self._groups:
            yield from (own[0][0].request.pod for uid, own in group.by_uid.items() if uid != self._own_uid)

    def __getitem__(self, index: Any) -> Any:
        return [*iter(self)][index]

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __bool__(self) -> bool:
        return bool(self.cpus)


class _Selection:
    """All the running pods' terms that select the same pods."""

    __slots__ = ("owner", "owners", "selected", "term")

    def __init__(self, term: Term, owner: Pod) -> None:
        self.term, self.owner = term, owner  # any one of them
        self.owners: dict[Effect, PodGroup] = {}
        self.selected: PodGroup | None = None  # until it is first asked for


class TermIndex:
    """An index of the pinned and the confined containers, and of their terms."""

    def __init__(self, located: dict[str, list[Grant]]) -> None:
        self._located = located
        self._by_tag: defaultdict[_Tag, dict[Grant, None]] | None = None  # until some term needs it
        self._selections: dict[Hashable, _Selection] = {}
        self._selections_by_tag: defaultdict[_Tag, dict[_Selection, None]] = defaultdict(dict)

    def __bool__(self) -> bool:
        """Return whether any running pod has a term."""
        return bool(self._selections)

    def selected(self, term: Term, owner: Pod) -> OtherPods:
        selection = self._selections.get(term.identity(owner)) or _Selection(term, owner)
        if selection.selected is None:
            selection.selected, by_tag = PodGroup(), self._grants_by_tag()
            options = _tag_options(term, owner)
            tags = min(options, key=lambda tags: sum(len(by_tag.get(tag, ())) for tag in tags))
            for grant in (grant for tag in tags for grant in by_tag.get(tag, ())):
                if term.selects(grant.request.pod, owner):
                    selection.selected.count(grant, 1)
        return OtherPods([selection.selected], owner.uid)

    def selecting(self, pod: Pod) -> dict[Effect, OtherPods]:
        """Return the running pods whose terms select this one, by what that means for it."""
        groups: defaultdict[Effect, list[PodGroup]] = defaultdict(list)
        for selection in self._that_select(pod):
            for effect, owners in selection.owners.items():
                groups[effect].append(owners)
        return {effect: OtherPods(owners, pod.uid) for effect, owners in groups.items()}

    def candidates(self, pod: Pod) -> int:
        """Return how many distinct terms `selecting` would have to try on this pod."""
        by_tag = self._selections_by_tag
        return sum([len(by_tag.get(tag, ())) for tag in _tags(pod)])

    def count(self, grant: Grant, sign: int) -> None:
        """Call it as a grant enters or leaves the ledger."""
        pod = grant.request.pod
        if self._by_tag is not None:
            for tag in _tags(pod):
                _file(self._by_tag, tag, grant, sign)
            for selection in self._that_select(pod):
                if selection.selected is not None:
                    selection.selected.count(grant, sign)
        for term in grant.request.terms:
            self._count_term(term, grant, sign)

    def _count_term(self, term: Term, grant: Grant, sign: int) -> None:
        pod = grant.request.pod
        if new := (identity := term.identity(pod)) not in self._selections:
            self._selections[identity] = _Selection(term, pod)
        selection = self._selections[identity]
        effect = Effect(term.level, term.attracts, term.required and not term.attracts)
        owners = selection.owners.get(effect) or selection.owners.setdefault(effect, PodGroup())
        owners.count(grant, sign * term.weight)
        if not owners.by_uid:
            del selection.owners[effect]
        if not selection.owners:
            del self._selections[identity]
        if new or not selection.owners:
            for tag in _tag_options(selection.term, selection.owner)[0]:
                _file(self._selections_by_tag, tag, selection, sign)

    def _that_select(self, pod: Pod) -> list[_Selection]:
        by_tag = self._selections_by_tag
        near = (selection for tag in _tags(pod) for selection in by_tag.get(tag, ())) if by_tag else ()
        return [selection for selection in near if selection.term.selects(pod, selection.owner)]

    def _grants_by_tag(self) -> dict[_Tag, dict[Grant, None]]:
        if self._by_tag is None:
            self._by_tag = defaultdict(dict)
            for grant in (grant for grants in self._located.values() for grant in grants):
                for tag in _tags(grant.request.pod):
                    self._by_tag[tag][grant] = None
        return self._by_tag


def _file(index: defaultdict[_Tag, dict[T, None]], tag: _Tag, item: T, sign: int) -> None:
    if sign > 0:
        index[tag][item] = None
    else:
        del index[tag][item]
        if not index[tag]:
            del index[tag]


def _tags(pod: Pod) -> list[_Tag]:
    ends: list[_Tag] = [(), *zip(pod.labels), *pod.labels.items()]
    return [(pod.namespace, *end) for end in ends]


def _tag_options(term: Term, owner: Pod) -> list[list[_Tag]]:
    """Return lists of tags, the likeliest to be rare first.

    A pod that the term selects has one tag of each list.
    """
    ends: list[list[_Tag]] = [[(key, owner.labels[key])] for key in term.same_keys if key in owner.labels]
    ends += [[label] for label in term.labels.items()]
    ends += [[(e.key, value) for value in e.values] for e in term.expressions if e.operator is Operator.IN]
    ends += [[(e.key,)] for e in term.expressions if e.operator is Operator.EXISTS]
    namespaces = term.namespaces or [owner.namespace]
    return [[(namespace, *end) for namespace in namespaces for end in option] for option in ends or [[()]]]
