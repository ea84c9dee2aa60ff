"""Posts Bindings through aiohttp. There is one for every pod, and httpx takes five times the CPU for it."""

from contextlib import suppress

import aiohttp
import msgspec

from nri_plugin.formats.kinds import BINDINGS, MANAGER, Object
from nri_plugin.kube.access import ApiFailure
from nri_plugin.kube.client import Api


class BindClient:
    """Leaves proxies and the renewal of credentials to the ordinary client."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._session: aiohttp.ClientSession | None = None

    async def aclose(self) -> None:
        if self._session:
            await self._session.close()

    async def post(self, binding: Object) -> None:
        """Raises ApiFailure."""
        if route := await self._api.direct_route():
            self._session = self._session or aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar())
            path = BINDINGS.path(binding["metadata"]["namespace"], binding["metadata"]["name"])
            try:
                async with self._session.post(
                    f"{self._api.server.rstrip('/')}/{path}",
                    data=msgspec.json.encode(BINDINGS.typed(binding)),
                    headers={"Content-Type": "application/json", "User-Agent": MANAGER, **route.headers},
                    ssl=route.tls,
                    server_hostname=route.server_name,
                    allow_redirects=False,
                ) as response:
                    answer = await response.read()
            except (aiohttp.ClientError, ValueError) as error:
                raise ApiFailure(f"{type(error).__name__}: {error}") from error
            if 200 <= response.status < 300:
                return
            if response.status != 401:
                message = response.reason or ""
                with suppress(msgspec.DecodeError):
                    message = str(msgspec.json.decode(answer, type=Object).get("message") or message)
                raise ApiFailure(f"{message[:500]} (HTTP {response.status})", response.status)
        await self._api.create(BINDINGS, binding)
