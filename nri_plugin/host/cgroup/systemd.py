"""Calls to systemd's manager over the host's system bus."""

from __future__ import annotations

import asyncio
import importlib
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from nri_plugin.host.errors import HostError, TurnedDown

if TYPE_CHECKING:
    from dbus_fast.aio import MessageBus

CALL_TIMEOUT = 5.0
UNSET = 2**64 - 1  # how systemd spells both "no quota" and "no weight"
# After other errors, such as NoReply, systemd may have acted all the same.
_DENIALS = ("AccessDenied", "InteractiveAuthorizationRequired", "ServiceUnknown")


class SystemdBus:
    """One connection to systemd, made when it is first needed. Each call has a time limit."""

    def __init__(self, host_root: Path) -> None:
        self._socket = host_root / "run/dbus/system_bus_socket"
        self._bus: MessageBus | None = None
        self._connecting = asyncio.Lock()

    def warm_up(self) -> None:
        """Load the library now, so that no container waits for that."""
        if self._socket.exists():
            importlib.import_module("dbus_fast.aio")

    async def set_property(self, unit: str, name: str, value: int | bytes) -> None:
        """Set a property until the next boot. systemd accepts it even if the kernel refuses the value."""
        await self.connect()
        from dbus_fast import Variant

        variant = Variant("t" if isinstance(value, int) else "ay", value)
        await self._call("SetUnitProperties", "sba(sv)", unit, True, [(name, variant)])

    async def start(self, unit: str) -> None:
        await self._call("StartUnit", "ss", unit, "replace")

    async def stop(self, unit: str) -> None:
        # "fail" gives way to a container that is just starting in the slice.
        await self._call("StopUnit", "ss", unit, "fail")

    async def ping(self) -> None:
        """Ask something that changes nothing."""
        await self._call("GetUnit", "s", "-.slice")

    def close(self) -> None:
        if self._bus and self._bus.connected:
            self._bus.disconnect()
        self._bus = None

    async def _call(self, method: str, signature: str, unit: str, *arguments: object) -> None:
        bus = await self.connect()
        from dbus_fast import Message, MessageType

        message = Message(
            destination="org.freedesktop.systemd1",
            path="/org/freedesktop/systemd1",
            interface="org.freedesktop.systemd1.Manager",
            member=method,
            signature=signature,
            body=[unit, *arguments],
        )
        try:
            async with asyncio.timeout(CALL_TIMEOUT):
                reply = await bus.call(message)
        except TimeoutError:
            # The connection stays: calls on one connection land in order, so this cannot overtake the next.
            raise HostError(f"systemd did not answer within {CALL_TIMEOUT:g} s") from None
        except Exception as error:
            self.close()
            raise HostError(f"the system bus at {self._socket} went away") from error
        if reply.message_type is MessageType.ERROR:
            cause = reply.body[0] if reply.body else reply.error_name
            kind = TurnedDown if str(reply.error_name).endswith(_DENIALS) else HostError
            raise kind(f"{method} failed for {unit}: {cause}")

    async def connect(self) -> MessageBus:
        async with self._connecting:
            if self._bus and self._bus.connected:
                return self._bus
            if not self._socket.exists():
                raise HostError(f"there is no system bus at {self._socket}")
            from dbus_fast.aio import MessageBus

            try:
                async with asyncio.timeout(CALL_TIMEOUT):
                    address = quote(str(self._socket)).replace("~", "%7E")
                    self._bus = await MessageBus(f"unix:path={address}").connect()
            except Exception as error:
                cause = str(error) or "no answer"
                raise HostError(f"cannot connect to the system bus at {self._socket}: {cause}") from error
            # Its end is noticed at the next call. Unless it is awaited too, asyncio logs it as a bug.
            ending = asyncio.ensure_future(self._bus.wait_for_disconnect())  # type: ignore[no-untyped-call]
            ending.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
            return self._bus
