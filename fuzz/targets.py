"""Each target takes any bytes, and raises only if the parser has a fault. Its seeds are valid input."""

import struct
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from nri_plugin.model.annotation_keys import KATALYST, NRI_PLUGINS, OURS, concerning_us
from nri_plugin.model.config import Config
from nri_plugin.model.pod import Pod, QoS, Resources
from nri_plugin.policy.allocator.read import read_request
from nri_plugin.policy.allocator.settings import read_config
from nri_plugin.runtime.nri.frames import REQUEST, RESPONSE, Decoder, Message, ProtocolError, encode
from nri_plugin.support.text import BadInput
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.domains import Domains
from nri_plugin.topology.sysfs_files import BadTopology
from nri_plugin.topology.windows_buffer import parse_machine


class Target(NamedTuple):
    run: Callable[[bytes], None]
    seeds: list[bytes]


def frames(data: bytes) -> None:
    def decode(read_size: int) -> list[Message] | str:
        decoder = Decoder()
        reads = (data[at : at + read_size] for at in range(0, len(data), read_size))
        try:
            return [message for read in reads for message in decoder.feed(read)]
        except ProtocolError as error:
            return str(error)

    messages = decode(len(data) + 1)
    assert decode(3) == messages
    if isinstance(messages, list):
        assert Decoder().feed(b"".join(map(encode, messages))) == messages


def cpulist(data: bytes) -> None:
    try:
        cpus = CpuSet.parse(data.decode(errors="replace"))
    except ValueError:
        return
    assert CpuSet.parse(str(cpus)) == cpus


def annotations(data: bytes) -> None:
    """The input is keys and values in turn, with NULs between them."""
    words = data.decode(errors="replace").split("\0")
    found = concerning_us(dict(zip(words[::2], words[1::2], strict=False)))
    for namespace, qos in ("default", QoS.BURSTABLE), ("kube-system", QoS.GUARANTEED):
        request = read_request(
            Pod("id", "uid", namespace, "pod", qos, {}, found), "main", Resources(2000), Config()
        )
        for reason in request.problems + request.warnings:
            reason.text.encode()  # or it could not be sent to the runtime


def config(data: bytes) -> None:
    try:
        parsed = read_config(data)
    except BadInput as error:
        str(error).encode()
        return
    assert 0 <= parsed.headroom < 1
    parsed.listed_reserved_cpus()
    parsed.trusts("default")
    read_request(Pod("id", "uid", "default", "pod", QoS.GUARANTEED), "main", Resources(2000), parsed)


def windows(data: bytes) -> None:
    with suppress(BadTopology):
        machine = parse_machine(data)
        assert CpuSet.union(domain.cpus for domain in Domains(machine).numa) == machine.online


def _windows_record(relationship: int, body: str, detail: int, mask: int) -> bytes:
    rest = struct.pack(body, detail, 1) + struct.pack("<QH6x", mask, 0)
    return struct.pack("<II", relationship, 8 + len(rest)) + rest


_TERMS = """
- {level: l3, matchLabels: &a {app: db}, namespaces: [other]}
- {matchLabels: *a, required: false, weight: 5}
- matchExpressions: [{key: app, operator: In, values: [a, b]}, {key: tier, operator: Exists}]
"""
_ANNOTATIONS = [
    *(
        f"{key}{OURS}\0{value}"
        for key, value in {"cpus": "isolated", "align": "l3", "scope": "pod", "smt": "whole-cores"}.items()
    ),
    f"l3{OURS}/container.main\0exclusive\0memory{OURS}/pod\0any",
    f"affinity{OURS}\0{_TERMS}",
    f'anti-affinity{OURS}\0[{{"matchLabels": {{"app": "db"}}, "level": "socket"}}]',
    f"prefer-shared-cpus{NRI_PLUGINS}\0true",
    f'{KATALYST}antiaffinity\0{{"required": [{{"matchLabels": {{"a": "b"}}, "zone": "numa"}}]}}',
]
_CONFIG = b"""
reservedCPUs: 0-1,8
memoryHeadroom: 2.5%
wholeCores: !!bool true
trustedNamespaces: &trusted [kube-*, "\\u00e9"]
platform: {<<: {cgroup: edge}, weight: 0x10, pods: [{namespaces: *trusted, matchLabels: {since: 2020-01-01}}]}
"""
_WINDOWS = [
    (0, "<xB20xH", 1, 3),
    (0, "<xB20xH", 0, 12),
    (1, "<I18xH", 0, 15),
    (2, "<B29xH", 3, 15),
    (3, "<xB20xH", 0, 15),
]

TARGETS = {
    "frames": Target(
        frames, [encode(Message(1, 1, REQUEST, b"call")) + encode(Message(2, 3, RESPONSE, b""))]
    ),
    "cpulist": Target(cpulist, [b"0-3,8, 10 - 12\n"]),
    "annotations": Target(annotations, [text.encode() for text in _ANNOTATIONS]),
    "config": Target(config, [_CONFIG, b'{"reservedCores": 2, "alignment": "restricted"}']),
    "windows": Target(windows, [b"".join(_windows_record(*record) for record in _WINDOWS)]),
}
