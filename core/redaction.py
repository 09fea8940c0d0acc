"""Finds the parts of a URL that can carry a secret, and hides them.

No list of names can say which parts are secret, since each service has its own. So the structure decides: whatever
stands before the host, and any query or fragment, is taken for a secret. The exceptions are too plain to hide one.
"""

import re

HIDDEN = "***"

_URL_IN_TEXT = re.compile(r"""[a-z][a-z0-9+.-]{0,30}://[^\s"'<>]*""", re.IGNORECASE)
_CHAIN = re.compile(r"::(?=[a-z][a-z0-9+.-]*://)", re.IGNORECASE)  # as in zip://*.txt::https://host/books.zip
_PUNCTUATION = ".,:;)]`"  # At the end of a URL in a message, these belong to the sentence.

# A password may hold a slash, so after a colon the last @ counts, wherever it is.
_LOGIN = re.compile(r"[^/:@]*:.*@|[^/]*@")
# In these schemes a bare name before the @ is a container, a bucket, a repository or an account, and never a token.
_NAMING_SCHEMES = {"abfs", "abfss", "az", "wasb", "wasbs", "oci", "hf", "ftp", "hdfs", "sftp", "smb", "ssh"}
# A run may be a whole bucket, and s3://bucket@best is then one of its checkpoints.
_CHECKPOINT = re.compile(r"(s3|gs|az)://[^/:@]+@\w+(:average)?")

_WEB_SCHEMES = {"http", "https"}
_WEB_QUERY = re.compile("[?#]")
_OTHER_QUERY = re.compile(r"\?(?=[\w.%-]+=)")  # Any other question mark is part of a glob.
# A switch or a number of up to two digits, as in ?download=true or ?dl=1.
_PLAIN_PARAMETER = re.compile(r"[a-z_-]{1,16}=(true|false|yes|no|\d{1,2})", re.IGNORECASE)


def redact_url(url: str) -> str:
    """Redacts one URL or path, which may hold spaces. It comes back unchanged if it can carry no secret."""
    return "::".join(_redact_link(link) for link in _CHAIN.split(url))


def redact_text(text: str) -> str:
    """Redacts each URL in a message."""

    def redact(match: re.Match[str]) -> str:
        url = match[0].rstrip(_PUNCTUATION)
        return redact_url(url) + match[0].removeprefix(url)

    return _URL_IN_TEXT.sub(redact, text)


def _redact_link(url: str) -> str:
    """Redacts one link of an fsspec chain, which is a single URL."""
    scheme, separator, rest = url.partition("://")
    if not separator or _CHECKPOINT.fullmatch(url):
        return url
    plain_scheme = scheme.rpartition("::")[2].strip().lower()  # `simplecache::https` counts as `https`.
    rest = _without_query(plain_scheme, rest)
    rest = _without_login(plain_scheme, rest)
    return scheme + separator + rest


def _without_login(scheme: str, rest: str) -> str:
    login = _LOGIN.match(rest)
    if not login or (scheme in _NAMING_SCHEMES and ":" not in login[0]):
        return rest
    return f"{HIDDEN}@{rest[login.end() :]}"


def _without_query(scheme: str, rest: str) -> str:
    query_start = _WEB_QUERY if scheme in _WEB_SCHEMES else _OTHER_QUERY
    mark = query_start.search(rest)
    if not mark:
        return rest
    query = rest[mark.end() :]
    if all(_PLAIN_PARAMETER.fullmatch(parameter) for parameter in query.split("&") if parameter):
        return rest
    if "@" in query and "/" not in rest[: mark.start()]:  # The mark may be part of a password.
        return HIDDEN
    return rest[: mark.end()] + HIDDEN
