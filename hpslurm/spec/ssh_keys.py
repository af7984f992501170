"""OpenSSH public keys, as text."""

import base64
import re


def public_key(text: str) -> tuple[str, str] | None:
    """The kind and the key with which `text` begins, without its comment."""
    match = re.match(r"\s*((?:sk-)?(?:ssh|ecdsa)-[\w@.-]+) +(AAAA[a-zA-Z\d+/]+=*)(\s|$)", text, re.ASCII)
    if match and len(match[2]) % 4 == 0 and match[1].encode() in base64.b64decode(match[2]):
        return match[1], match[2]
    return None
