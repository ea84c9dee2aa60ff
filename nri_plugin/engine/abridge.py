"""Keeps a published state small, whatever labels, annotations and containers its pods bring."""

from collections.abc import Mapping

import msgspec
from msgspec.structs import replace

from nri_plugin.formats.node_state import PodState, ReasonStates
from nri_plugin.model.annotation_keys import OURS
from nri_plugin.policy.allocator.read import KEYS

# A state is abridged down to this much JSON. Random text packs to nine tenths, and an object holds 1 MiB.
TARGET_BYTES = 512 << 10
_KEPT_BYTES = 1 << 10  # of an abridged pod's labels, and of its annotations
_KEPT_NOTES = 4


def known_settings(annotations: Mapping[str, str]) -> dict[str, str]:
    """Leave out kubelet's annotations, the scheduler's, and keys of ours that no rule reads."""
    return {key: text for key, text in annotations.items() if _is_known(key.strip().lower())}


def size_of_texts(texts: Mapping[str, str]) -> int:
    return sum(map(len, texts)) + sum(map(len, texts.values()))


def shortest(texts: Mapping[str, str]) -> dict[str, str]:
    """Return the shortest entries, as many as make up 1 KiB."""
    kept, room = {}, _KEPT_BYTES
    for key in sorted(texts, key=lambda key: len(key) + len(texts[key])):
        if (room := room - len(key) - len(texts[key])) < 0:
            break
        kept[key] = texts[key]
    return kept


def abridged(pods: list[PodState]) -> list[PodState]:
    """Cut the texts of the largest pods until all together are small enough. Every place is kept."""
    sizes = [len(msgspec.json.encode(pod)) for pod in pods]
    excess, pods = sum(sizes) - TARGET_BYTES, list(pods)
    for index in sorted(range(len(pods)), key=sizes.__getitem__, reverse=True):
        if excess <= 0:
            break
        pods[index] = _cut(pods[index])
        excess -= sizes[index] - len(msgspec.json.encode(pods[index]))
    return pods


def _cut(pod: PodState) -> PodState:
    def cut(notes: ReasonStates, number: int) -> ReasonStates:
        return tuple((code, text[:256]) for code, text in notes[:_KEPT_NOTES]) if number < _KEPT_NOTES else ()

    return replace(
        pod,
        abridged=True,
        labels=shortest(pod.labels),
        annotations=shortest(pod.annotations),
        containers=[replace(each, notes=cut(each.notes, n)) for n, each in enumerate(pod.containers)],
        refused={name: cut(notes, 0) for name, notes in list(pod.refused.items())[:_KEPT_NOTES]},
    )


def _is_known(key: str) -> bool:
    prefix = key.partition("/")[0]
    if f".{prefix}".endswith(OURS):
        return prefix.removesuffix(OURS) in KEYS
    return prefix != "kubernetes.io"
