"""Masks credentials in the user's lines and in error messages, before they are stored or shown.

Mask first and shorten afterwards: half of a credential may no longer look like one.
"""

from __future__ import annotations

import re
from functools import lru_cache

MASK = "***"
LONGEST_TEXT = 2000  # characters: twice what is ever stored, and short enough for the patterns to be quick

# How a name for a credential ends, as in HF_TOKEN. A tokenizer's special tokens, such as pad_token, are none.
_NAME = (
    r"(?i:pass(?:word|wd|phrase)|(?<![a-z])(?:pwd?|pass|sig|auth)|secret|credentials?|signature|authorization|cookie"
    r"|(?:api|access|secret|private|account|subscription)[-_ ]?key(?:_id)?"
    r"|(?<!pad_)(?<![be]os_)(?<!unk_)(?<!sep_)(?<!cls_)(?<!mask_)token)"
)
_QUOTED = r""""(?:\\.|[^"\\])*"?|'(?:\\.|[^'\\])*'?"""  # the line may end before the closing quote
_QUOTED_BY_NAME = (
    # token="...", {"token": "..."} and os.environ["TOKEN"] = "..."
    rf"""{_NAME}(?:["']\]?|: str)?\s*(?:=|:)\s*[rbfu]{{0,2}}(?P<secret>{_QUOTED})""",
    # os.getenv("TOKEN", "...") and request.add_header("Authorization", "...")
    rf"""(?:env|get|setdefault|header)\(["'][\w-]*{_NAME}["'],\s*[rbfu]{{0,2}}(?P<secret>{_QUOTED})""",
)
_WITHIN_TEXT = (
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----(?P<secret>(?s:.)+)",
    r"""://(?P<secret>[^\s/'"]+|[^\s/:'"]+:(?!\d+/)[^\s'"]+)@""",  # a URL's user and password
    r"""[?&][\w.%-]+=(?P<secret>[^\s&'"()<>]+)""",  # every value of a query, as signed URLs use many names
    r"(?:\bBearer|(?<=[:'\"])\s?(?:Basic|Token)) (?P<secret>[\w.~+/=-]{8,})",
    rf"""{_NAME}(?:=|: )(?!Bearer |Basic |Token )(?P<secret>[^\s&;,'"()]+)""",
    rf"""(?: --[\w-]*{_NAME} | (?:-u|--user) [^\s:]+:)(?P<secret>[^\s'"]+)""",  # on a command line
    # The tokens of Hugging Face, OpenAI and others, GitHub, GitLab, Slack, W&B, Google and AWS, and JSON web tokens.
    r"\b(?:hf_|gh[pousr]_|A[KS]IA)(?P<secret>[A-Za-z0-9]{16,})\b",
    r"\b(?:sk-|github_pat_|glpat-|xox[a-z]-|wandb_v1_|AIza|ya29\.|eyJ)(?P<secret>[\w.-]{16,})",
    # Any other long run of letters and digits. Class names such as Wav2Vec2ForCTC have fewer than four digits.
    r"(?<![A-Za-z0-9])(?P<secret>(?=(?:[A-Za-z]*\d){4})(?=\d*[A-Za-z])[A-Za-z0-9]{24,})",
)
# All that is quoted in auth=("ann", "..."), HTTPBasicAuth("ann", "...") and ftp.login("ann", "...").
_LOGIN = rf"(?:(?i:auth)(?:\s*=\s*)?|login)\((?:{_QUOTED}|[^'\")])*"
_PLACEHOLDERS = r"(?:\{[^{}]*\}|%s|\$\w+|[:\s])*"  # what a program fills in is not in its source


def masked(text: str) -> str:
    """For a message. `https://ann:pw@host/a.jpg?sig=1f` becomes `https://***@host/a.jpg?sig=***`."""
    text = text[:LONGEST_TEXT]
    for pattern in (*_QUOTED_BY_NAME, *_WITHIN_TEXT):
        text = re.sub(pattern, _without_the_secret, text)
    return text


@lru_cache(maxsize=1024)  # each save during a fit meets the same few hundred lines
def masked_code(line: str) -> str:
    """For a line of source, where only strings and comments can hold one: `token=token` stays as it is."""
    line = re.sub(_LOGIN, lambda call: re.sub(_QUOTED, lambda string: _mask(string[0]), call[0]), line[:LONGEST_TEXT])
    for pattern in _QUOTED_BY_NAME:
        line = re.sub(pattern, _without_the_secret, line)
    return re.sub(rf"{_QUOTED}|#.*", lambda text: masked(text[0]), line)


def _without_the_secret(match: re.Match[str]) -> str:
    before, after = match.string[match.start() : match.start("secret")], match.string[match.end("secret") : match.end()]
    return before + _mask(match["secret"]) + after


def _mask(secret: str) -> str:
    quote = secret[0] if secret[0] in "'\"" else ""
    is_filled_in_later = re.fullmatch(f"(?:Bearer )?{_PLACEHOLDERS}", secret.strip(quote))
    return secret if is_filled_in_later else f"{quote}{MASK}{quote}"
