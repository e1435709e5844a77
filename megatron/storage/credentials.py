"""Passwords and tokens in URLs: finding them, and hiding them."""

import re

HIDDEN = "***"
SECRET_NAME = (
    r"(?:(?:api|access|private).?key|secret|passw(?:or)?d|credentials?|signature"
    r"|auth(?:orization)?|token|sig)"
)
NO_CREDENTIALS = (
    "a URL must not hold a password or a token, which logs and checkpoints would then show. Put "
    "it in the environment, as in AWS_SECRET_ACCESS_KEY, or in fsspec's own config"
)
_LOGIN = re.compile(r"(?<=://)[^\s@/:]*(?P<password>:[^\s@]*)?@")
_SIGNATURE = re.compile(rf"([?&](?:[\w-]{{0,40}}[_-])?{SECRET_NAME}=)[^&\s]+", re.IGNORECASE)


def holds_credential(text: str) -> bool:
    """Whether a URL has a password, a token as its HTTP user, or a query (where signatures go)."""
    scheme, _, rest = text.partition("://")
    login = _LOGIN.search(text)
    has_query = "=" in rest.partition("?")[2]
    return has_query or bool(login and (login["password"] or scheme.endswith(("http", "https"))))


def without_credentials(text: str) -> str:
    """Hide the login and the signature of each URL in the text."""
    return _SIGNATURE.sub(rf"\1{HIDDEN}", _LOGIN.sub(f"{HIDDEN}@", text))
