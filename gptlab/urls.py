"""URLs that may carry credentials, and how to show them without the credentials."""

import re
from typing import Any
from urllib.parse import parse_qsl, unquote

# Options that say where a store is, and nothing about who may use it.
_PUBLIC_OPTIONS = ("endpoint_url", "region_name", "anon", "account_name", "project")
_URL = re.compile(r"(?P<scheme>\b[a-z][a-z0-9+.-]*://)(?P<rest>[^\s'\"]*)", re.IGNORECASE)


def is_url(text: str) -> bool:
    return _URL.match(text) is not None


def split_url(url: str) -> tuple[str, str | None, dict[str, str]]:
    """The bare URL, its `user:password`, and its options. An AWS secret may hold a bare `/` or `+`."""
    scheme, _, rest = url.partition("://")
    rest, _, query = rest.partition("?")
    login, at_sign, place = rest.rpartition("@")
    if not at_sign or scheme == "file" or "/" in login.partition(":")[0]:  # that @ is part of a path
        login, place = "", rest
    return f"{scheme}://{place}", login or None, dict(parse_qsl(query.replace("+", "%2B")))


def join_url(url: str, name: str) -> str:
    place, mark, query = url.partition("?") if is_url(url) else (url, "", "")
    return f"{place.rstrip('/')}/{name}{mark}{query}"


def redact(value: Any) -> Any:
    """A text, or plain containers of texts, with every URL's credentials left out."""
    if isinstance(value, dict):
        return {key: redact(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact(item) for item in value]
    return _URL.sub(lambda found: _public(found[0]), value) if isinstance(value, str) else value


def scrub(text: str, url: str) -> str:
    """Hide the URL's credentials in a library's message, which may quote them outside the URL."""
    _, login, options = split_url(url)
    secrets = (login or "").split(":", 1)
    secrets += [value for key, value in options.items() if key not in _PUBLIC_OPTIONS]
    for secret in sorted({*secrets, *map(unquote, secrets)}, key=len, reverse=True):
        if len(secret) > 3:
            text = text.replace(secret, "***")
    return redact(text)


def _public(url: str) -> str:
    bare, login, options = split_url(url)
    kept = {key: redact(value) for key, value in options.items() if key in _PUBLIC_OPTIONS}
    if login is None and kept == options:
        return url
    query = "&".join(f"{key}={value}" for key, value in kept.items())
    return f"{bare}?{query}" if query else bare
