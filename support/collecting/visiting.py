"""Fetching as a good visitor: robots.txt, a name, a delay for each host, and limits."""

import ipaddress
import os
import re
import socket
import string
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any
from urllib.parse import quote, urljoin

from support.base.aliases import Fields, Numbers
from support.base.messages import extra

AGENT = "news-captioning/0.1 (collects captions for research and teaching)"
_NAME = "news-captioning"
# A robots.txt group is ours only if it has our whole name. Protego would also take "news" for it.
_ANOTHERS = re.compile(rf"(user-agent[ \t]*:)(?![ \t]*(\*|{_NAME}(?![\w-])))[^\r\n]*", re.I)
PACKAGES = 'trafilatura protego "urllib3>=2.6"'  # for the line that says what to install
MAX_BYTES = 50 * 2**20
TIMEOUT = 30  # seconds for an answer, and again for its body
_LONGEST_WAIT = 120  # seconds; a host that asks for more is left for another run
_PORTS = {"http": 80, "https": 443}


class Skip(Exception):
    """Why an address gave nothing. It never holds the address, which may hold a key."""


class Later(Skip):
    """A reason that may pass, so the next run tries again."""


class Refused(Later):
    """The server wants a key, a login or a payment."""


def is_public(address: str) -> bool:
    ip: Any = ipaddress.ip_address(address)
    if ip.version == 6 and ip in ipaddress.ip_network("64:ff9b::/96"):  # IPv4 through NAT64
        ip = ipaddress.ip_address(int(ip) % 2**32)
    ip = getattr(ip, "ipv4_mapped", None) or getattr(ip, "sixtofour", None) or ip
    return bool(ip.is_global and not ip.is_multicast and not ip.is_reserved)


class Visitor:
    """Only the hosts of the `listed` addresses may be private ones."""

    def __init__(self, delay: float, listed: Iterable[str] = ()) -> None:
        needed = PACKAGES, "Collecting from the web"
        self._http = extra("urllib3", *needed)
        self._protego = extra("protego", *needed).Protego
        self._pools = self._http.PoolManager(ca_certs=extra("certifi", *needed).where())
        self._delay = delay
        self._robots: Fields = {}
        self._ready: Numbers = {}  # when each host may next be asked
        self._listed: set[tuple[str, int]] = set()
        for url in listed:
            with suppress(Skip):
                parts = self._parse(url)
                self._listed |= {(parts.host, port) for port in (parts.port, *_PORTS.values())}

    def _parse(self, url: str) -> Any:
        with suppress(ValueError):
            parts = self._http.util.parse_url(url)
            if parts.scheme in _PORTS and parts.host:
                return parts
        raise Skip("not an http or https address")

    def address_of(self, url: str) -> str:
        """The IP address to connect to. It is looked up once, so that it cannot change after."""
        parts = self._parse(url)
        port = parts.port or _PORTS[parts.scheme]
        try:
            found = socket.getaddrinfo(parts.host.strip("[]"), port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            raise Later("unknown host") from None
        addresses = [str(entry[4][0]) for entry in sorted(found)]  # IPv4 first
        if (parts.host, port) not in self._listed and not all(map(is_public, addresses)):
            raise Skip("private address")
        return addresses[0]

    def _request(self, url: str, delay: float) -> tuple[Any, bytes]:
        parts = self._parse(url)
        address = self.address_of(url)
        wait = self._ready.get(parts.host, 0) - time.monotonic()
        if wait > max(_LONGEST_WAIT, delay):
            raise Later("asked to come back later")
        time.sleep(max(0, wait))
        names = {"server_hostname": parts.host} if parts.scheme == "https" else None
        pool = self._pools.connection_from_host(address, parts.port, parts.scheme, names)
        contact = quote(os.environ.get("NEWS_CAPTIONING_CONTACT", ""), "@:/+;~ ")
        agent = AGENT.replace("(", f"({contact}; ") if contact else AGENT
        headers = {"Host": parts.netloc, "User-Agent": agent}
        how = dict(headers=headers, timeout=TIMEOUT, retries=False, preload_content=False)
        body = bytearray()
        try:
            with pool.urlopen("GET", parts.request_uri, redirect=False, **how) as response:
                deadline = time.monotonic() + TIMEOUT
                while response.status == 200 and (chunk := response.read1(2**16, True)):
                    body += chunk
                    if len(body) > MAX_BYTES:
                        raise Skip(f"over {MAX_BYTES >> 20} MB")
                    if time.monotonic() > deadline:
                        raise Later("too slow")
        except (self._http.exceptions.HTTPError, OSError):
            raise Later("no answer") from None
        finally:
            self._ready[parts.host] = time.monotonic() + delay
        return response, bytes(body)

    def _rules(self, url: str) -> Any:
        """As RFC 9309 has it: a missing robots.txt allows all, and one that fails allows none."""
        parts = self._parse(url)
        place = f"{parts.scheme}://{parts.netloc}/robots.txt"
        rules, expires = self._robots.get(place, (None, 0))
        if time.monotonic() >= expires:
            self.address_of(url)
            try:
                text = self.get(place, robots=False)[1][: 2**19].decode("utf-8-sig", "replace")
                text = _ANOTHERS.sub(r"\1 another", text)
                text = re.sub(rf"(?i)(agent\W+{_NAME})/[^\r\n]*", r"\1", text)  # without a version
                rules = self._protego.parse(text)
            except Skip as reason:
                rules = None if type(reason) is Later else self._protego.parse("")
            self._robots[place] = rules, time.monotonic() + (60 if rules is None else 86_400)
        if rules is None:
            raise Later("no answer for robots.txt")
        return rules

    def get(self, url: str, robots: bool = True) -> tuple[str, bytes]:
        """The address that any redirects led to, and what is there."""
        refusals = 0
        for _ in range(8):
            delay = self._delay
            if robots:
                rules = self._rules(url)
                if not rules.can_fetch(url, _NAME):
                    raise Skip("forbidden by robots.txt")
                delay = max(delay, rules.crawl_delay(_NAME) or 0)
            response, body = self._request(url, delay)
            if response.status == 200:
                return url, as_declared(body, response.headers.get("Content-Type", ""))
            if response.status in (401, 402, 403):
                raise Refused("refused: a paywall, a login or a challenge")
            if place := response.get_redirect_location():  # a header's bytes arrive as Latin-1
                url = joined(url, quote(place, string.punctuation, "latin-1"))
            elif response.status in (429, 503):
                refusals += 1
                wait = delay * 2**refusals
                with suppress(self._http.exceptions.InvalidHeader):
                    wait = self._http.Retry().get_retry_after(response) or wait
                self._ready[self._parse(url).host] = time.monotonic() + max(delay, wait)
                if refusals == 3:
                    raise Later("asked to come back later")
            else:
                may_pass = response.status >= 500 or response.status == 408
                raise (Later if may_pass else Skip)(f"HTTP {response.status}")
        raise Skip("too many redirects")


def as_declared(body: bytes, content_type: str = "") -> bytes:
    """A page as UTF-8, from the charset that its header or else its <meta> tag declares."""
    start = body[:2000].decode("latin-1") if re.match(rb"\s*<", body) else ""
    declared = re.search(r"(?is)html.*?charset=\W?([\w-]+)", f"{content_type} {start}")
    if declared and body.decode(errors="ignore").encode() != body:  # unless it is UTF-8 already
        charset = re.sub(r"(?i)iso-8859-1$|latin-?1$", "cp1252", declared[1])  # as in a browser
        with suppress(LookupError):
            return body.decode(charset, "replace").encode()
    return body


def joined(base: str, address: str) -> str:
    try:
        return urljoin(base, address)
    except ValueError:
        raise Skip("not an http or https address") from None
