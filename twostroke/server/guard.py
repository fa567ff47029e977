"""Lets in the holders of a key, or without keys, anyone but a web page."""

import hashlib
import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from twostroke.server.errors import ApiError
from twostroke.server.settings import Settings

TENANT = "twostroke.tenant"  # in a request's scope: what stands for its key


class Guard:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._digests = [_digest(key) for key in settings.api_keys]
        self._names = {"localhost", *(name.lower() for name in (settings.host, *settings.allowed_hosts))}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and TENANT not in scope:  # a Ray replica gets what the gateway's guard let in
            try:
                scope[TENANT] = self._admit(Headers(scope=scope), scope["path"])
            except ApiError as error:
                await error.response()(scope, receive, send)
                return
        await self._app(scope, receive, send)

    def _admit(self, headers: Headers, path: str) -> str:
        if not self._digests:
            self._refuse_pages(headers)
            return ""
        if path == "/health":
            return ""
        scheme, _, key = headers.get("authorization", "").partition(" ")
        digest = _digest(key.strip())
        if scheme.lower() != "bearer" or not any(hmac.compare_digest(digest, each) for each in self._digests):
            message = "the API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise ApiError(message, status=401, code="invalid_api_key")
        return digest

    def _refuse_pages(self, headers: Headers) -> None:
        """A browser names the page behind a request. A page whose own name was pointed at us gives that as the Host."""
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            raise ApiError("a server without a key takes no requests from web pages.", status=403)
        if not self._is_ours(headers.get("host", "")):
            raise ApiError(
                "a server without a key does not answer to that Host. Use its address, or pass it --allowed-host.",
                status=403,
            )

    def _is_ours(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._names or bool(ipaddress.ip_address(name))  # nobody can point an address elsewhere
        except ValueError:
            return False


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()
