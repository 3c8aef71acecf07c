"""Telling credentials from other text, and keeping them out of messages."""

import re
from collections.abc import Iterable

MASK = "**********"  # as pydantic shows a secret
_SHORTEST_REDACTED = 8  # a shorter secret may well be a word or a number of the message

# Up to the last "@", because secret keys hold slashes that people forget to escape. Digits after
# the colon are a port, except in a bucket's URI. On the web, a user's name alone is often a token.
_USER_AND_PASSWORD = re.compile(
    r"(?<=://)[^\s/@:]*:(?!\d+[/?])\S*@|(?:(?<=s3://)|(?<=gs://))[^\s/@:]*:\S*@"
    r"|(?:(?<=http://)|(?<=https://))[^\s/@:?#]+@"
)
_SECRET_PARAMETER = re.compile(
    r"(?<=[?&])(?:[\w.-]*(?:secret|token|signature|credential|password|(?:[_-]|api|access)key)"
    r"|key(?==[\w%+-]{16})|sig|awsaccesskeyid)=[^&\s]*&?",
    re.IGNORECASE,
)
# Forms that their issuers chose so that they can be recognised.
_ISSUED = re.compile(
    r"(?<![A-Za-z0-9])(?:"
    r"(?:hf|gh[pousr])_[A-Za-z0-9]{30,}"
    r"|(?:github_pat_|glpat-|xox[abprs]-|wandb_v1_)[\w-]{20,}"
    r"|sk-[\w-]{0,200}?[A-Za-z0-9]{20}[\w-]*"
    r"|A[KS]IA[A-Z0-9]{16}(?![A-Za-z0-9])"
    r"|AIza[\w-]{35}"
    r"|eyJ[\w-]{10,}\.eyJ[\w-]{10,}\.[\w-]+"
    r"|Bearer [\w.~+/-]{20,}"
    r"|Authorization: ?Basic [\w+/]{12,}"
    r"|hooks\.slack\.com/services/\w+/\w+/\w{20,}"
    r"|AccountKey=[\w+/]{20,}"
    r")|-----BEGIN [A-Z ]*PRIVATE KEY-----(?:\s|\\n)+[\w+/]{20}[^-]*"
)
# As in a database's connection string, or among a program's arguments.
_PASSWORD = re.compile(r"(?<![A-Za-z0-9])(password=)([^\s;&]+)", re.IGNORECASE)
_STAND_IN = re.compile(r"x{8}|X{8}|EXAMPLE|YOUR_|your[_-]")
# The last words of a name. `key` and `token` alone mean other things in machine learning.
_NAMED = re.compile(
    r"(?:^|_)(?:password|passwd|passphrase|secret|credential|authorization"
    r"|(?:api|access|secret|private|auth|wandb|openai)_?key"
    r"|(?:api|access|auth|bearer|refresh|session|hf|hub|huggingface|github|gitlab|sas)_?token)s?$"
)
_MAYBE_NAMED = re.compile(r"(?:^|_)(?:token|(?:account|license)_?key)$")  # or names a column
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+/=.-]*?[A-Za-z0-9]{20}[\w+/=.-]*")
# What people put under such a name that is no credential: a stand-in, a variable or a file.
_HARMLESS = re.compile(
    r"|none|null|empty|true|false|auto|default|anon(?:ymous)?|\*+|<.*>|\[.*\]|\(.*\)|\$\{?\w+\}?"
    r"|(?:~|\.\.?|/[\w.-]{1,16})/[\w./-]*|[\w./-]*\.(?:json|pem|txt|yaml)",
    re.IGNORECASE,
)
_TEMPLATE = re.compile(r"[{<]|\$[A-Z]|%[s(]|:(?i:pass|password|passwd|pwd|secret|token|\*+)@")
_WORDS = re.compile(
    r"\D*|[A-Z][A-Z\d]*(?:_[A-Z\d]+)+|[a-z][a-z\d]{0,9}(?:[_./-][a-z][a-z\d]{0,9})+"
)

_known: set[str] = set()  # the secrets that this process has been given


def without_credentials(text: str) -> str:
    """Removes the passwords, tokens and signatures of any URIs."""
    if "://" not in text:
        return text
    return _SECRET_PARAMETER.sub("", _USER_AND_PASSWORD.sub("", text))


def issued_tokens(text: str) -> list[str]:
    """Without the stand-ins of manuals and comments, such as hf_xxxx... or YOUR_TOKEN."""
    return [token for token in _ISSUED.findall(text) if not _STAND_IN.search(token)]


def is_credential(name: str, text: str) -> bool:
    """Whether `text` is plainly a credential, by its shape or by the `name` that it is under."""
    if issued_tokens(text) or without_credentials(text) != text:
        return True
    if not all(_HARMLESS.fullmatch(value) for _, value in _PASSWORD.findall(text)):
        return True
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name).lower()
    if _NAMED.search(words):
        return not _HARMLESS.fullmatch(text)
    return bool(_MAYBE_NAMED.search(words) and _RANDOM.fullmatch(text[:200]))


def is_credential_in_code(name: str, text: str) -> bool:
    """Stricter, since code is full of examples, and of names for the places of credentials."""
    is_possible = _SHORTEST_REDACTED <= len(text) <= 1000 and "\n" not in text
    if not is_possible or _STAND_IN.search(text) or _TEMPLATE.search(text):
        return False
    if " " not in text and _USER_AND_PASSWORD.search(text):
        return True
    return not _WORDS.fullmatch(text) and is_credential("" if " " in text else name, text)


def remember(secret: str) -> None:
    """From now on, `redacted` hides it."""
    _known.add(secret)


def hiding(secrets: Iterable[str], text: str) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_REDACTED:
            text = text.replace(secret, MASK)
    return text


def redacted(text: str) -> str:
    """For text that is not ours, such as a library's error, before it is shown or stored."""
    text = _ISSUED.sub(MASK, hiding(_known, text))
    text = re.sub(r"\w{0,5}://\S+", lambda uri: without_credentials(uri[0]), text)
    return _PASSWORD.sub(rf"\1{MASK}", text)
