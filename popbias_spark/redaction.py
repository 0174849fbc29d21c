"""Remove credentials, user ids and control characters from reports and messages."""

import re
import unicodedata

# These schemes have no passwords, so in `host:8020/a@b` the digits are a port and the "@" is part of the path.
_PASSWORDLESS_SCHEMES = "file|hdfs|viewfs|s?webhdfs|dbfs|abfss?|adl|wasbs?|alluxio|ofs|o3fs"
# A password can contain "/" and "@", and a user name "@". Path normalization leaves one slash after the scheme.
_URL_USER_INFO = re.compile(
    rf"(?i)(?<![a-z0-9])(?!(?:{_PASSWORDLESS_SCHEMES}):/+[^/\s:]*:\d*/)([a-z0-9]+://?)[^/\s:]*:[^\s@]*(?:@[^\s/@]*(?=@))*@"
)
_URL_QUERY = re.compile(r"(://[^\s?]*)\?[^\s]*=[^\s'\"]*")
_SECRET_NAME = r"secret|password|passwd|token|credential|(?:access|account|api|private)[._-]?key"
_SECRET_SETTING = re.compile(rf"(?i)((?:{_SECRET_NAME})[\w.-]*\s*=\s*)[^\s,;&]+")

MASK = "?"
# A pattern such as '%@example.com' selects a domain, not a person, and does not match.
EMAIL_ADDRESS = re.compile(r"(?<![\w.+%-])[\w.+-]+@[\w-]+(\.[\w-]+)+")
# The name of a column that probably identifies users.
USER_LIKE_NAME_PATTERN = r"(?i)[a-z_. ]*(user|anonymous|client|customer|visitor|device|distinct)[a-z_. ]*id"
MAX_LABEL_CHARACTERS = 120
_ZERO_WIDTH_JOINERS = "\u200c\u200d"
# Common placeholders for a missing user id. None of them identifies a user.
_MISSING_USER_PLACEHOLDER = re.compile(
    r"(?i)|0|-1?|\?|\\N|n/?a|nan|<na>|#n/a|\(?(null|nil|none|empty|unknown|not set)\)?|undefined|guest|anon(ymous)?"
)


def redact_credentials(text: str) -> str:
    """Mask passwords in URLs, signed query strings and the values of secret settings."""
    text = _URL_USER_INFO.sub(r"\1***@", text)
    text = _URL_QUERY.sub(r"\1?***", text)
    return _SECRET_SETTING.sub(r"\1***", text)


def sanitize_label(label: bytes) -> str:
    """Decode `label` to a single line of at most `MAX_LABEL_CHARACTERS` characters.

    Control and format characters are removed, since they can move a terminal's cursor or reverse the direction of
    the surrounding text. Zero-width joiners and non-joiners are retained.
    """
    text = re.sub(r"\s+", " ", label.decode(errors="replace"))
    text = "".join(
        character
        for character in text
        if unicodedata.category(character) not in ("Cc", "Cf") or character in _ZERO_WIDTH_JOINERS
    ).strip()
    return text if len(text) <= MAX_LABEL_CHARACTERS else text[: MAX_LABEL_CHARACTERS - 1] + "…"


def is_missing_user_placeholder(value: str) -> bool:
    """Return whether `value` is a common placeholder for a missing user id, such as -1 or "guest"."""
    return bool(_MISSING_USER_PLACEHOLDER.fullmatch(value))


def mask_possible_user_id(value: str) -> str:
    """Return a missing-value marker if it is a common placeholder, and otherwise `MASK`.

    Any other marker may be a real user id, such as that of a test account.
    """
    return value if is_missing_user_placeholder(value) else MASK
