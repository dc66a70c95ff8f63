"""Text without credentials and users' names, since records and reports are meant to be sent."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

HIDDEN = "***"
_SHORTEST_SECRET = 6  # under a name that has other meanings too, as in token=cls or key=3

_SURELY_SECRET = re.compile(r"passw(or)?d|passphrase|secret|credential|api_?key|(^|_)pwd$")
_PERHAPS_SECRET = re.compile(
    r"token$|(^|_)(key|pass|pw|pat|sig|signature|auth|authorization|cookie)$"
)
_URL = re.compile(
    r"(?P<scheme>\b[a-z][a-z0-9+.-]{0,30}://)"
    r"(?P<user>[^\s/?#@:]*:[^\s?#]*@|[^\s/?#]*@)?(?P<place>[^\s?#'\"<>]*)(?P<query>[?#][^\s'\"<>]+)?",
    re.I,
)
_QUERY_VALUE = re.compile(r"(?<=[?&]\w)([\w.-]*=)[^\s&'\"<>)]+")  # as in a URL without its host
_NAMED_VALUE = re.compile(
    r"""(?<![\w-])(?P<name>[\w-]+)(?P<between>['"]:\s*|\s*=\s*|:\ +)"""
    r"""(?=(?P<value>'[^'\n]*'|"[^"\n]*"|[^\s,;&'")}]+))"""
)
_BARE_TOKEN = re.compile(
    r"(?<=\bBearer )[\w.~+/=-]{6,}|(?<=Authorization: Basic )\S+|(?<=Authorization': 'Basic )[^']+"
    r"|\b(?:hf_[A-Za-z0-9]{30}|gh[pousr]_\w{30}|github_pat_|glpat-|sk-[\w-]{20}|AKIA[A-Z0-9]{16})[\w-]*"
)
_HOME = re.compile(
    r"""
    (?: (?<![\w./-]) | (?<=-[IL]) ) (?!//)
    (?: (?: [A-Za-z]: | \.* ) (?: [/\\]+ [\w.-]+ )*? [/\\]+ (?: homes? | Users ) \d* [/\\]+
        (?: [^\s/\\'"]+ (?: \ [\w.-]+ ){1,3} (?=[/\\'"]) | [^\s/\\'",:;)]+ )  # may have spaces
      | ~ [a-z][\w.-]* (?=/) )
    """,
    re.VERBOSE,
)
_FOLDERS = re.compile(
    r"""
    (?<=['"]) ~?/[^'"\n]*/                         # in quotes, it may have spaces
    | (?: (?<=-[IL]) | (?<![\w.:/)\]*~]) )         # a compiler's, or one that starts a word
      ~?/(?:[^\s/'"]*[^\s/'":]/)+
    | (?<=:) /(?:[^\s/'":]+/)+                     # in a list such as PATH
    | (?<![\w.:/)\]*]) ~/
    | (?: \b[A-Za-z]: | ~ ) \\+ (?:[^\s\\'"]+\\+)*  # on Windows
    """,
    re.VERBOSE,
)


def is_secret(name: str, value: str) -> bool:
    """Whether a setting, a header or a variable of this name holds a credential."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower()
    if value.lower() in ("", "true", "false", "none") or value.startswith(HIDDEN):
        return False
    long_enough = len(value) >= _SHORTEST_SECRET
    return bool(_SURELY_SECRET.search(name) or (long_enough and _PERHAPS_SECRET.search(name)))


def secrets_of_environment() -> list[str]:
    """Such as the value of HF_TOKEN, which a library's error may quote."""
    named = ((name, value) for name, value in os.environ.items() if name != "PWD")
    return [v for name, v in named if len(v) >= _SHORTEST_SECRET and is_secret(name, v)]


def secrets_in_urls(text: str) -> list[str]:
    """The passwords, and the values in queries that are named as credentials."""
    found = []
    for url in _URL.finditer(text):
        found.append((url["user"] or "").removesuffix("@").rpartition(":")[2])
        pairs = re.findall(r"([\w-]+)=([^&]+)", url["query"] or "")
        found += [value for name, value in pairs if is_secret(name, value)]
    return [each for each in found if each]


def cleaned(text: str, secrets: Iterable[str] = ()) -> str:
    """With no credential, and each path cut down to its last name."""
    return _FOLDERS.sub("", masked(re.sub(r"\bfile://(localhost)?", "", text), secrets))


def masked(text: str, secrets: Iterable[str] = ()) -> str:
    """With no credential, and ~ for each home folder. `secrets` go wherever they stand."""
    for secret in sorted(secrets, key=len, reverse=True):
        pattern = re.escape(secret)
        if len(secret) < _SHORTEST_SECRET:  # it is part of many words
            pattern = rf"(?<!\w){pattern}(?!\w)"
        text = re.sub(pattern, HIDDEN, text)
    text = _BARE_TOKEN.sub(HIDDEN, _URL.sub(_public_url, text))
    text = _without_named_secrets(_QUERY_VALUE.sub(rf"\1{HIDDEN}", text))
    return encodable(_without_homes(text))


def encodable(text: str) -> str:
    """The bytes of a file's name that are not UTF-8, as escapes such as \\xe9."""
    return re.sub(
        "[\ud800-\udfff]", lambda found: ascii(found[0])[1:-1].replace(r"\udc", r"\x"), text
    )


def folder_name(path: Path) -> str:
    """Its last name, unless that is a user's."""
    return "~" if _without_homes(str(path)) == "~" else encodable(path.name)


def _public_url(url: re.Match[str]) -> str:
    query = url["query"] or ""
    if query and not query[1:].startswith(HIDDEN):  # a label may have a number after it
        query = query[0] + HIDDEN + query[len(query.rstrip(".,;)")) :]
    host, slash, path = url["place"].partition("/")
    path = _without_homes(slash + path).removeprefix("/")
    return f"{url['scheme']}{HIDDEN + '@' if url['user'] else ''}{host}{slash}{path}{query}"


def _without_named_secrets(text: str) -> str:
    for found in reversed(list(_NAMED_VALUE.finditer(text))):
        value = found["value"].strip("'\"")
        # In prose, "Missing key: conv1.weight" names no credential.
        prose = found["between"].startswith(":") and found["name"].lower() in ("key", "signature")
        if is_secret(found["name"], value) and not prose:
            text = text[: found.end()] + text[found.end() :].replace(value, HIDDEN, 1)
    return text


def _without_homes(text: str) -> str:
    """Also this user's folders elsewhere, such as /scratch/name."""
    home = Path(os.path.expanduser("~"))  # noqa: PTH111
    if len(home.parts) > 1:
        text = re.sub(rf"(?<![\w.-]){re.escape(str(home))}(?![\w-])", "~", text)
    for user in filter(None, map(os.environ.get, ("USER", "LOGNAME"))):
        text = re.sub(rf"(?<![\w.:/~-])(?:/[\w.-]+)+/{re.escape(user)}(?![\w.-])", "~", text)
    return _HOME.sub("~", text)
