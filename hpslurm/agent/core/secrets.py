"""Keep the values of secrets out of logs and messages."""

import os
import re
from collections.abc import Callable, Iterable

_SHORTEST_SECRET = 4  # hiding every "1" would ruin a log and hide nothing


def secret_hider(names: Iterable[str]) -> Callable[[bytes], bytes]:
    lines = {line.strip() for name in names for line in os.fsencode(os.environ.get(name, "")).splitlines()}
    hidden = sorted((line for line in lines if len(line) >= _SHORTEST_SECRET), key=len, reverse=True)
    pattern = re.compile(b"|".join(map(re.escape, hidden)))
    return (lambda text: pattern.sub(b"***", text)) if hidden else bytes
