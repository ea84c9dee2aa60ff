"""The stock kube-scheduler on the config that we ship, with the extender beside it or without."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from urllib.request import ProxyHandler, build_opener

import yaml

from bench.cluster.control_plane import DEPLOY, find, free_port

PACKING = {"name": "NodeResourcesFit", "args": {"scoringStrategy": {"type": "MostAllocated"}}}


class Extender:
    """`nri-topology extender`, as a process."""

    def __init__(self, kubeconfig, folder, *options):
        self.port, self.log = free_port(), folder / "extender.log"
        self._command = [
            sys.executable,
            "-m",
            "nri_plugin",
            "extender",
            f"--listen=127.0.0.1:{self.port}",
            *options,
        ]
        self._environment = os.environ | {"KUBECONFIG": str(kubeconfig)}

    def start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(self._command, env=self._environment, stdout=log, stderr=log)
        deadline = time.monotonic() + 300
        while time.monotonic() < deadline and self.process.poll() is None:
            with suppress(OSError):
                return self.ask("readyz")
            time.sleep(0.1)
        self.kill()
        raise RuntimeError(f"the extender did not get ready:\n{self.log.read_text()[-4000:]}")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def ask(self, path, body=None):
        with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{self.port}/{path}", body, 30) as answer:
            return answer.read().decode()


@contextmanager
def scheduler(kubeconfig, folder, *options, stock=False, packing=False, qps=None):
    """Serves `schedulerName: nri-topology`. Yields the extender, which takes `options`; None if `stock`."""
    config = yaml.safe_load((DEPLOY / "scheduler/config.yaml").read_text())
    config["clientConnection"] = {"kubeconfig": str(kubeconfig)} | ({"qps": qps, "burst": qps} if qps else {})
    config["profiles"][0]["pluginConfig"] = [PACKING] if packing else []
    extender = None if stock else Extender(kubeconfig, folder, *options)
    if extender:
        config["extenders"][0]["urlPrefix"] = f"http://127.0.0.1:{extender.port}"
        extender.start()
    else:
        del config["extenders"]
    (file := folder / "scheduler.yaml").write_text(yaml.safe_dump(config))
    with (folder / "kube-scheduler.log").open("a") as log:
        command = [find("kube-scheduler"), f"--config={file}", "--secure-port=0"]
        process = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        yield extender
    finally:
        process.terminate()  # so that it gives up its lease
        process.wait()
        if extender:
            extender.kill()
    if extender and "Traceback" in (text := extender.log.read_text()):
        raise RuntimeError(f"the extender misbehaved:\n{text[-4000:]}")
