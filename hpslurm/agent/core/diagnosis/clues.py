"""Of all the errors in a log, those that the job did not get over."""

import re
from typing import IO, NamedTuple

from .causes import Known
from .scan import Hit, Scan, signature_of
from .signatures import BY_KIND, CAUSE
from .tracebacks import Traceback, own_lines, read_traceback

# NCCL's errors give their reason on later lines, and usually follow another rank's.
_OF_A_PEER = re.compile(r"NCCL error|DistNetworkError|DistStoreError")
_PART_OF_A_CRASH = re.compile(r"^\s|^$|error|exception|traceback|nccl|cuda|libfabric|frame #|^wandb|^\[?[EWF]\d", re.I)
_LINES_THAT_SHOW_LIFE = 10
_MOST_FOLLOWED = 40


class Clue(NamedTuple):
    hit: Hit
    traceback: Traceback | None  # the one that its line ends

    @property
    def kind(self) -> str:
        return self.hit.signature.kind


def live_clues(file: IO[bytes], found: Scan, known: Known) -> list[Clue]:
    recent = [offset for offset in found.tracebacks if offset > found.restarted_at]
    offsets = {*[offset for offset in recent if offset > found.history_ends][:100], *recent[-20:]}
    read = [each for offset in sorted(offsets) if (each := read_traceback(file, offset))]
    ignored = {each.ends_at for each in read if each.is_ignored}
    tracebacks = [each for each in read if not each.is_ignored]
    # A rank that failed did so of its last exception, whatever the others printed afterwards.
    last = {each.error.rank: each for each in tracebacks if each.error.rank is not None and not each.follows_another}

    def is_live(hit: Hit) -> bool:
        own = last.get(hit.line.rank) if hit.line.rank is not None else None
        if hit.offset in ignored or (own and hit.offset < own.offset and not signature_of(own.error.text)):
            return False
        if own and hit.offset >= own.offset and hit.line.rank in known.failed_ranks and known.exit_code == 1:
            return True
        # Training goes on for a little after Slurm's signal.
        return hit.offset > (found.restarted_at if hit.signature.kind == "time_limit" else found.history_ends)

    hits = list(found.hits.values())
    for each in (each for each in tracebacks if not signature_of(each.error.text)):
        hits.append(
            Hit(BY_KIND["echo" if _OF_A_PEER.search(each.error.text) else "exception"], each.error, each.ends_at)
        )
    hits = sorted(filter(is_live, hits), key=lambda hit: hit.offset)
    causes = [hit for hit in hits if hit.signature.role == CAUSE and hit.line.writer[:1] == ("rank",)]
    survived = {hit.offset for hit in causes[:_MOST_FOLLOWED] if _went_on(file, hit)}
    endings = {each.ends_at: each for each in tracebacks}
    return [Clue(hit, endings.get(hit.offset)) for hit in hits if hit.offset not in survived]


def _went_on(file: IO[bytes], hit: Hit) -> bool:
    """Its process then printed ordinary lines, whatever their form."""
    ordinary = (line for _, line in own_lines(file, hit.offset) if not _PART_OF_A_CRASH.search(line.text))
    return any(count == _LINES_THAT_SHOW_LIFE for count, _ in enumerate(ordinary, 1))
