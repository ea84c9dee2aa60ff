"""Wires the extender to the API server and to HTTP."""

import asyncio
import gc
import logging
import signal
import sys
from contextlib import AsyncExitStack, suppress

from aiohttp import web

from nri_plugin import __version__
from nri_plugin.extender.cluster import Fleet
from nri_plugin.extender.eviction import Evictor
from nri_plugin.extender.metrics import ExtenderMetrics
from nri_plugin.extender.preparing import prepare_models
from nri_plugin.extender.protocol import MAX_REQUEST_BYTES, Verbs
from nri_plugin.extender.verbs import Extender
from nri_plugin.extender.workers import Workers
from nri_plugin.kube.client import Api
from nri_plugin.report.exposition import CONTENT_TYPE
from nri_plugin.support.text import BadInput

Address = tuple[str, int]

_SHUTDOWN_SECONDS = 5.0

log = logging.getLogger(__name__)


def run(api: Api, listen: Address, health_listen: Address | None, evict_after: float, lease: str) -> None:
    """Serve until SIGTERM or SIGINT. Raises BadInput if an address cannot be listened on."""

    async def until_signalled() -> None:
        task = asyncio.ensure_future(serve(api, listen, health_listen, evict_after, lease))
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        with suppress(asyncio.CancelledError):
            await task

    # A full collection stops it for long on a large cluster, and finds little: models hold no cycles.
    gc.freeze()
    gc.set_threshold(20_000, 10, 50)
    sys.setswitchinterval(0.0005)  # the event loop waits this long for a thread, after each system call
    asyncio.run(until_signalled())
    log.info("stopped")


async def serve(
    api: Api, listen: Address, health_listen: Address | None = None, evict_after: float = 0, lease: str = ""
) -> None:
    """Serve until cancelled. `evict_after` is in seconds, and 0 is never."""
    fleet = Fleet()
    workers, prepared = Workers(), asyncio.Event()
    extender = Extender(api, fleet, workers)
    evictor = Evictor(api, fleet, workers, evict_after, lease)
    metrics = ExtenderMetrics(extender, fleet, evictor)
    health = _health_routes(fleet, prepared, metrics)

    async with AsyncExitStack() as stack:
        stack.callback(workers.close)
        stack.push_async_callback(extender.binder.client.aclose)
        stack.push_async_callback(api.aclose)
        await _listen(stack, listen, [*Verbs(extender, metrics.timed).routes(), *health])
        if health_listen:
            await _listen(stack, health_listen, health)
        log.info("nri-topology %s extends kube-scheduler at %s:%d, for %s", __version__, *listen, api.server)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(fleet.run(api))
            tasks.create_task(prepare_models(fleet, workers, prepared))
            tasks.create_task(extender.requeuer.run())
            if evict_after:
                tasks.create_task(evictor.run())
            await fleet.ready.wait()
            log.info("ready: %d nodes publish their state", len(fleet.placements.items))


def _health_routes(fleet: Fleet, prepared: asyncio.Event, metrics: ExtenderMetrics) -> list[web.RouteDef]:
    async def alive(request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def ready(request: web.Request) -> web.Response:
        why_not = fleet.trouble or (
            "" if prepared.is_set() else "it is still building its models of the nodes"
        )
        return web.Response(text=f"{why_not or 'ok'}\n", status=503 if why_not else 200)

    async def scrape(request: web.Request) -> web.Response:
        return web.Response(body=metrics.page(), headers={"Content-Type": CONTENT_TYPE})

    return [web.get("/healthz", alive), web.get("/readyz", ready), web.get("/metrics", scrape)]


async def _listen(stack: AsyncExitStack, address: Address, routes: list[web.RouteDef]) -> None:
    app = web.Application(client_max_size=MAX_REQUEST_BYTES)
    app.add_routes(routes)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=_SHUTDOWN_SECONDS)
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    host, port = address
    try:
        await web.TCPSite(runner, host or None, port, backlog=1024).start()
    except OSError as error:
        raise BadInput(f"cannot listen on {host}:{port}: {error.strerror or error}") from None
