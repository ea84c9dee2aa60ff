"""`extender`: the half of nri-topology that runs beside kube-scheduler."""

import re
import sys
from typing import Annotated

import typer

from nri_plugin.cli.run import LogFormat, LogLevel
from nri_plugin.report.http import parse_listen
from nri_plugin.support.text import BadInput, quote

DEFAULT_LISTEN = "127.0.0.1:9848"
_UNITS = {"s": 1, "m": 60, "h": 3600}


def extender(
    listen: Annotated[
        str,
        typer.Option(
            metavar="HOST:PORT", help="Where kube-scheduler calls. Whoever can reach it can bind pods."
        ),
    ] = DEFAULT_LISTEN,
    health_listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="A second address, for health checks and metrics alone.")
    ] = "off",
    evict_after: Annotated[
        str,
        typer.Option(
            metavar="DURATION",
            help="Such as 5m: evict a pod that has stood refused that long, if another node fits it.",
        ),
    ] = "off",
    evict_lease: Annotated[
        str,
        typer.Option(
            metavar="NAMESPACE/NAME",
            help="kube-scheduler's Lease. Of several replicas, only the one beside its holder then evicts.",
        ),
    ] = "",
    log_format: Annotated[LogFormat, typer.Option(case_sensitive=False)] = LogFormat.TEXT,
    log_level: Annotated[LogLevel, typer.Option(case_sensitive=False)] = LogLevel.INFO,
) -> None:
    """Tell kube-scheduler which nodes a pod fits on, until stopped."""
    from nri_plugin.kube.access import ApiFailure, api_is_configured
    from nri_plugin.kube.loader import open_api
    from nri_plugin.report.log import configure_logging

    if sys.platform == "win32":
        raise BadInput(
            "the extender runs on Linux, beside kube-scheduler, and serves Windows nodes from there"
        )
    try:
        address = parse_listen(listen)
        health = None if health_listen.lower() in ("", "off") else parse_listen(health_listen)
    except ValueError as error:
        raise BadInput(str(error)) from None
    patience = _seconds(evict_after)
    if not re.fullmatch(r"\s*([^/\s]+/[^/\s]+)?\s*", evict_lease):
        raise BadInput(f"--evict-lease {quote(evict_lease)}: write it as NAMESPACE/NAME")
    if not api_is_configured():
        raise BadInput("the extender needs the Kubernetes API: run it in a pod, or set KUBECONFIG")
    try:
        api = open_api()
    except ApiFailure as failure:
        raise BadInput(f"cannot set up the Kubernetes client: {failure}") from None

    from nri_plugin.extender.main import run

    configure_logging(log_format.value, log_level.value)
    run(api, address, health, patience, evict_lease.strip())


def _seconds(duration: str) -> float:
    if (text := duration.strip().lower()) in ("", "off"):
        return 0
    if not (match := re.fullmatch("([0-9]{1,6})([smh])", text)):
        raise BadInput(f"--evict-after {quote(duration)}: write a number and s, m or h, as in 5m")
    return int(match[1]) * _UNITS[match[2]]
