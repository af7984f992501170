"""Whether an attempt got further than those before it, or began from the beginning again.

Where checkpoints or logs show step numbers, only a higher step is progress. Otherwise any new checkpoint is.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ..core.checkpoints import list_checkpoints, summary
from ..core.clock import running_time
from ..core.records import Checkpoints, Steps
from .step_numbers import Checkpoint, Position, logged_positions, numbered_checkpoints

_NO_CHECKPOINT = re.compile(r"tfevents|/wandb/|\.(log|out|err)$|(config|args|hparams|metrics)\.\w+$")
_MAX_SERIES = 50
_BYTES_READ_WHOLE, _SAMPLE_BYTES = 4 << 20, 1 << 14  # of a log; from then on, a sample each second


class Span(NamedTuple):
    first: Position
    last: Position

    def to(self, position: Position) -> "Span":
        return Span(min(self.first, position), max(self.last, position))


def _spans(stored: Mapping[str, list[list[int]]]) -> dict[str, Span]:
    return {series: Span(Position(*first), Position(*last)) for series, (first, last) in stored.items()}


def _widen(spans: dict[str, Span], checkpoints: Iterable[Checkpoint]) -> None:
    for series, position, _ in checkpoints:
        spans[series] = spans.get(series, Span(position, position)).to(position)


def _starts_over(own: Span, earlier: Span | None) -> bool:
    return bool(earlier and own.first <= earlier.first < earlier.last)


def _is_further(own: Span, earlier: Span | None, has_started_over: bool) -> bool:
    """Two attempts that start over get about equally far, and it is chance which gets further."""
    if earlier and has_started_over:
        return own.last > Position(earlier.last.epoch * 3 // 2, earlier.last.step * 3 // 2)
    return not earlier or own.last > earlier.last


class Progress:
    def __init__(self, folder: str, ranks: int, earlier: Steps | None, is_first: bool, is_new: bool = False) -> None:
        """`is_first` is set when a person has just started the run, perhaps from an older checkpoint on purpose.

        A folder that `is_new` is not looked at.
        """
        self._folder, self._ranks, self._is_first = folder, ranks, is_first
        files = [] if is_new else list_checkpoints(folder)
        self.before = summary(files)
        self._old_files = set(files)
        self._present: dict[str, Span] = {}
        _widen(self._present, numbered_checkpoints(files, folder, ranks) if files else ())
        self._has_saved = False
        self._earlier_saved = _spans(earlier.saved) if earlier and not is_first else {}
        self._earlier_logged = _spans(earlier.logged) if earlier else {}
        self._saved: dict[str, Span] = {}
        self._logged: dict[str, Span] = {}
        self._line_counts: Counter[str] = Counter()
        self._disordered: set[str] = set()  # series that went backwards, as the steps within an epoch do
        self._bytes_read, self._sampled = 0, 0.0

    def read(self, lines: bytes) -> None:
        self._bytes_read += len(lines)
        if self._bytes_read > _BYTES_READ_WHOLE:
            if running_time() - self._sampled < 1:
                return
            self._sampled, lines = running_time(), lines[-_SAMPLE_BYTES:]
        for series, position in logged_positions(lines):
            if span := self._logged.get(series):
                if position < span.last:
                    self._disordered.add(series)
                self._logged[series] = span.to(position)
                self._line_counts[series] += 1
            elif len(self._logged) < _MAX_SERIES:
                self._logged[series] = Span(position, position)

    def look(self) -> Checkpoints:
        """Note the checkpoints that are new. An old one does not count because a file was added to it."""
        files = list_checkpoints(self._folder)
        new = set(files) - self._old_files
        self._has_saved |= any(not _NO_CHECKPOINT.search(file.path[len(self._folder) :]) for file in new)
        numbered = numbered_checkpoints(files, self._folder, self._ranks)
        _widen(self._saved, (checkpoint for checkpoint in numbered if new.issuperset(checkpoint.files)))
        return summary(files)

    @property
    def _main_log(self) -> dict[str, Span]:
        """The series that counts the training's steps, if one seems to: the commonest, of those seen before if any."""
        counts = self._line_counts
        series = max(counts.keys() & self._earlier_logged.keys() or counts, key=counts.__getitem__, default=None)
        if series is None or series in self._disordered or self._logged[series].first == self._logged[series].last:
            return {}
        return {series: self._logged[series]}

    @property
    def started_over(self) -> str | None:
        """The evidence, if it has. Names count before the log, in which a program may count from each start."""
        if self._saved:
            if all(_starts_over(span, self._present.get(series)) for series, span in self._saved.items()):
                series, span = next(iter(self._saved.items()))
                return f"it saved {span.first} again, after {self._present[series].last}"
        elif any(not _NO_CHECKPOINT.search(file.path[len(self._folder) :]) for file in self._old_files):
            for series, span in self._main_log.items():
                if _starts_over(span, earlier := self._earlier_logged.get(series)) and earlier:
                    return f"its log began at {span.first} again, after {earlier.last}"
        return None

    @property
    def has_advanced(self) -> bool:
        """Asked of an attempt that has changed the checkpoint directory."""
        if self._is_first:
            return True
        is_over, earlier = bool(self.started_over), self._earlier_logged
        signs = [_is_further(span, self._earlier_saved.get(name), is_over) for name, span in self._saved.items()]
        signs += [_is_further(span, earlier[name], is_over) for name, span in self._main_log.items() if name in earlier]
        # Beside numbered checkpoints, a change to a file such as TensorBoard's means nothing.
        return any(signs) if signs else self._has_saved or not self._present

    @property
    def steps(self) -> Steps | None:
        """For the next attempt. What an attempt has logged is kept only if it has saved too."""
        saved, logged = dict(self._earlier_saved), dict(self._earlier_logged)
        for series, span in self._saved.items():
            saved[series] = saved[series].to(span.last) if series in saved else span
        if self._is_first:
            logged = {series: Span(span.first, span.first) for series, span in logged.items()}
        if self._has_saved:
            logged = {series: logged.get(series, span).to(span.last) for series, span in self._main_log.items()}

        def stored(spans: dict[str, Span]) -> dict[str, list[list[int]]]:
            return {series: [list(span.first), list(span.last)] for series, span in [*spans.items()][-_MAX_SERIES:]}

        return Steps(saved=stored(saved), logged=stored(logged)) if saved or logged else None
