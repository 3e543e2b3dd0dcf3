"""Who may use the server: whoever has its token, or without one, anyone but a foreign web page."""

import hmac
import ipaddress
from collections.abc import Iterable, Mapping
from contextlib import suppress
from urllib.parse import urlsplit

from edgeuq.errors import OptionError
from edgeuq.serve.requests import Refusal
from edgeuq.spelling import option
from edgeuq.tables.table import show


class Access:
    def __init__(self, key: str, is_loopback: bool, hosts: Iterable[str]) -> None:
        self._key = key.encode(errors="surrogateescape")
        self._is_loopback = is_loopback
        self._hosts = {_name_in(f"//{host}") for host in hosts}

    def check(self, headers: Mapping[str, str], needs_token: bool = True) -> None:
        if not self._key:
            self._refuse_web_pages(headers.get("host"), headers.get("origin"))
        elif needs_token:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(token.strip().encode("latin-1"), self._key)
            if scheme.lower() != "bearer" or not is_right:
                raise Refusal(
                    401, "Send this server's token in the header Authorization: Bearer TOKEN"
                )

    def _refuse_web_pages(self, host: str | None, origin: str | None) -> None:
        """Any page may post to this machine, and one whose name leads here may read the answer."""
        if self._is_loopback and host and not self._is_own(f"//{host}"):
            foreign = f"host {show(host)}"
        elif origin is not None and not self._is_own(origin):
            foreign = f"origin {show(origin)}"
        else:
            return
        raise Refusal(
            403,
            f"The {foreign} is foreign to this server, which has no token. Start it with "
            f"{option('--allow-host', 'NAME')}, or set EDGEUQ_API_KEY.",
        )

    def _is_own(self, url: str) -> bool:
        name = _name_in(url)
        if name and (name in self._hosts or name == "localhost"):
            return True
        with suppress(ValueError):
            return ipaddress.ip_address(name).is_loopback
        return False


def check_host_names(hosts: Iterable[str]) -> None:
    for host in hosts:
        if not _name_in(f"//{host}") or any(mark in host for mark in "/*, "):
            raise OptionError(
                f"{option('--allow-host')} takes one host's name, such as models.example.org, "
                f"and not {show(host)}."
            )


def _name_in(url: str) -> str:
    with suppress(ValueError):
        return (urlsplit(url).hostname or "").removesuffix(".")
    return ""
