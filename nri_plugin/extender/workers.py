"""Shares the extender's time. Long work runs on threads, so health checks and quick pods do not wait."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

# kube-scheduler takes one pod at a time, so each second that we keep it waiting is taken from all other pods.
# These are the seconds that can be saved up, and how many are gained each second.
NAMESPACE_SHARE, CLUSTER_SHARE = (1.0, 0.1), (1.5, 0.3)
BUSY_SECONDS = 0.1  # since the last request
_IN_VAIN = 4
_BACKGROUND_REST = 3  # times as long as it worked, while requests come


class Allowance:
    """Seconds that may be spent, which grow back with time."""

    def __init__(self, most: float, rate: float) -> None:
        self._most, self._rate = most, rate
        self._seconds, self._counted_at = most, time.monotonic()

    @property
    def seconds(self) -> float:
        return min(self._most, self._seconds + (time.monotonic() - self._counted_at) * self._rate)

    @property
    def full(self) -> bool:
        return self.seconds >= self._most

    def spend(self, seconds: float) -> None:
        self._seconds, self._counted_at = max(0, self.seconds - seconds), time.monotonic()


class Workers:
    """The threads, and each namespace's allowance of kube-scheduler's time."""

    def __init__(self) -> None:
        self.asked_at = 0.0  # when kube-scheduler last called
        self._prompt = ThreadPoolExecutor(4, "prompt")
        self._costly = ThreadPoolExecutor(1, "costly")
        self._background = ThreadPoolExecutor(2, "background")
        self._cluster = Allowance(*CLUSTER_SHARE)
        self._namespaces: dict[str, Allowance] = {}

    def close(self) -> None:
        for pool in self._prompt, self._costly, self._background:
            pool.shutdown(wait=False, cancel_futures=True)

    def allowance(self, namespace: str) -> float:
        """Return how long kube-scheduler may now be kept waiting for a pod of this namespace."""
        own = self._namespaces.get(namespace)
        return min(own.seconds if own else NAMESPACE_SHARE[0], self._cluster.seconds)

    def spend(self, namespace: str, seconds: float) -> None:
        if namespace not in self._namespaces:
            self._namespaces = {name: each for name, each in self._namespaces.items() if not each.full}
            self._namespaces[namespace] = Allowance(*NAMESPACE_SHARE)
        self._namespaces[namespace].spend(seconds)
        self._cluster.spend(seconds)

    def charge_in_vain(self, namespace: str, seconds: float) -> None:
        """Trials that found no node cost their namespace several times as much, as a crowd's all do."""
        if own := self._namespaces.get(namespace):
            own.spend(_IN_VAIN * seconds)

    async def within(self, seconds: float, namespace: str, work: Callable[[], T], costly: bool = False) -> T:
        """Work while kube-scheduler waits, at a namespace's cost. Raises TimeoutError."""
        start = time.monotonic()
        try:
            return await asyncio.wait_for(self.aside(work, costly), seconds)
        finally:
            self.spend(namespace, time.monotonic() - start)

    async def aside(self, work: Callable[[], T], costly: bool) -> T:
        """Work on a thread. All costly pods share one."""
        return await asyncio.get_running_loop().run_in_executor(
            self._costly if costly else self._prompt, work
        )

    async def in_background(self, work: Callable[[], T]) -> T:
        """Work that nobody waits for. It takes a quarter of the time while kube-scheduler is calling."""
        start = time.monotonic()
        try:
            return await asyncio.get_running_loop().run_in_executor(self._background, work)
        finally:
            await self.rest(time.monotonic() - start)

    async def rest(self, worked: float) -> None:
        """Pause after this many seconds of background work, for as long as requests keep coming."""
        await self.lull(time.monotonic() + _BACKGROUND_REST * worked)

    async def lull(self, at_latest: float) -> None:
        """Wait until kube-scheduler has stopped calling."""
        while (now := time.monotonic()) < min(at_latest, self.asked_at + BUSY_SECONDS):
            await asyncio.sleep(min(at_latest - now, BUSY_SECONDS))
