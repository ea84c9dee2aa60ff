"""HTTPS_PROXY, HTTP_PROXY and NO_PROXY as kubectl reads them. Python's own rules know no address ranges."""

import os
from contextlib import suppress
from ipaddress import ip_address, ip_network
from urllib.parse import urlsplit


def proxy_from_environment(server: str) -> str:
    """Return the URL of the proxy for this server, or nothing."""
    with suppress(ValueError):  # the client reports a bad URL
        url = urlsplit(server)
        host, port = url.hostname or "", url.port or (443 if url.scheme == "https" else 80)
        proxy = _variable(f"{url.scheme}_proxy")
        exempt = (rule.strip().lower() for rule in _variable("no_proxy").split(","))
        if proxy and not is_loopback(host) and not any(_covers(rule, host, port) for rule in exempt if rule):
            return proxy if "://" in proxy else f"http://{proxy}"
    return ""


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host == "localhost"


def _variable(name: str) -> str:
    return os.environ.get(name.upper()) or os.environ.get(name, "")


def _covers(rule: str, host: str, port: int) -> bool:
    """A domain covers its subdomains, and itself too unless it starts with a dot."""
    name = rule.removesuffix(f":{port}").strip("[]")
    with suppress(ValueError):
        return ip_address(host) in ip_network(name, strict=False)
    return rule == "*" or name == host or host.endswith("." + name.removeprefix("*.").removeprefix("."))
