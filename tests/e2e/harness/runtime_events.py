"""containerd's own account of what it did, so that no count or time rests on the plugin's word."""

import json
from collections import Counter
from datetime import datetime
from itertools import pairwise

from tests.e2e.harness.process import eventually

UNIT = "runtime-events"
FILE = "/run/runtime-events"


class RuntimeEvents:
    def __init__(self, node):
        self.node = node

    def __enter__(self):
        self.node.run(f"systemd-run --collect -u {UNIT} -p StandardOutput=truncate:{FILE} ctr events")

        def listening():
            self.node.run("ctr namespaces label k8s.io lab=listening")
            return self.node.read(FILE)

        eventually(listening)
        return self

    def __exit__(self, *error):
        self.node.run(f"systemctl stop {UNIT}", check=False)

    def updates(self):
        """How often each container's resources were updated, by id."""
        return Counter(id_ for _, topic, id_ in self._events() if topic == "/containers/update")

    def start_seconds(self, pod):
        """From the creation of the pod's sandbox to the start of its container's process."""
        return sum(self.start_phases(pod))

    def start_phases(self, pod):
        """The seconds until its sandbox runs, then until its container is created, and until that runs."""
        sandbox, main = self.node.container(pod, "-").id, self.node.container(pod).id
        steps = [(topic, id_) for id_ in (sandbox, main) for topic in ("/containers/create", "/tasks/start")]

        def moments():
            times = {(topic, id_): time for time, topic, id_ in self._events()}
            assert steps[-1] in times
            return [times[step] for step in steps]

        return [(end - start).total_seconds() for start, end in pairwise(eventually(moments))]

    def _events(self):
        for line in self.node.read(FILE).splitlines():
            day, time, _, _, _, topic, body = line.split(" ", 6)
            event = json.loads(body)
            yield datetime.fromisoformat(f"{day} {time}"), topic, event.get("container_id", event.get("id"))
