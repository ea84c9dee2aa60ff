"""The fleet commands' own work on 5,000 nodes: all but the API server and the network."""

import io
import random
import time
from collections.abc import AsyncIterator
from contextlib import redirect_stdout
from dataclasses import replace

import msgspec

from bench.cluster.objects import pod
from bench.results import Row
from nri_plugin.cli.options import Output
from nri_plugin.cli.render.nodes import print_rooms
from nri_plugin.cli.render.pods import print_survey
from nri_plugin.formats.node_placement import read_placement
from nri_plugin.formats.node_state import encode
from nri_plugin.kube.publish.node_placement import describe
from nri_plugin.manifests.pod import read_pod
from nri_plugin.model.config import Config
from nri_plugin.topology.shapes import MACHINES
from nri_plugin.whatif.simulator import Simulator
from nri_plugin.whatif.survey import Survey

KINDS = 50  # of node; one has a container with a Warning
PINNED, PODS = 10, 110


def _published(kind: int, chance: random.Random) -> bytes:
    model = Simulator(MACHINES["epyc-9654-2p-nps1"].build(), Config(dry_run=True))
    for number in range(PODS):
        cpus = chance.choice((2, 4, 6, 8)) if number < PINNED else 0.2
        wants = {"algin": "l3"} if kind == number == 0 else {}
        manifest = read_pod(pod(f"pod-{number}", cpus, wants, guaranteed=number < PINNED))
        model.start(replace(manifest, uid=f"{chance.getrandbits(144):036x}", namespace=f"team-{kind}"))
    view = model.engine.view
    return msgspec.json.encode(describe(f"node-{kind}", "uid", view, encode(view.export())))


async def measure(seed: int, quick: bool) -> AsyncIterator[Row]:
    chance, count = random.Random(seed), 500 if quick else 5000
    bodies = [_published(kind, chance) for kind in range(KINDS)] * (count // KINDS)
    surveys = {
        "nodes": None,
        "pods -A --warnings": Survey(only_warnings=True, brief=True),
        "pods -n team-1": Survey("team-1", brief=True),
        "pods -A": Survey(brief=True),
        "pods -A -o json": Survey(),
    }
    for words, survey in surveys.items():
        began, placements = time.process_time(), (read_placement(msgspec.json.decode(b)) for b in bodies)
        with redirect_stdout(io.StringIO()):
            if survey:
                for placement in placements:
                    survey.add(placement)
                print_survey(survey, (), Output.TEXT if survey.brief else Output.JSON)
            else:
                print_rooms([replace(each, text="") for each in placements], "", Output.TEXT)
        note = f"{count} nodes of {PODS} pods, {PINNED} pinned"
        yield Row(f"Fleet: CPU time of `{words}`", time.process_time() - began, "s", note=note)
