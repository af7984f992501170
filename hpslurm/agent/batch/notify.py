"""Tell a webhook, an SNS topic or a command what has happened. A notice that fails or hangs harms nothing."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable

from ..core.store import RunDir
from ..core.wire import Json

_PATIENCE_SECONDS = 15


class Notifier:
    def __init__(self, run: RunDir, hide_secrets: Callable[[bytes], bytes]) -> None:
        self._run, self._hide_secrets = run, hide_secrets
        self._settings = run.record.get("notify") or {}
        self._threads: list[threading.Thread] = []

    def tell(self, event: str, text: str, attempt: Json) -> None:
        if event not in (self._settings.get("events") or [event]):
            return
        state = attempt["state"] if event == "ended" else "running"
        notice = {"text": f"{self._run.id} {text}", "event": event, "run": self._run.id, "state": state}
        notice |= {"job_id": attempt["job_id"], "attempt": attempt["number"]}
        for way in (way for way in _WAYS if self._settings.get(way)):
            self._threads.append(threading.Thread(target=self._send, args=(way, notice), daemon=True))
            self._threads[-1].start()

    def finish(self) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS + 1
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _send(self, way: str, notice: Json) -> None:
        try:
            _WAYS[way](self._settings[way], notice, self._run)
        except Exception as error:  # whatever it is, the training matters more
            line = f"hpslurm: the {way} notice '{notice['event']}' was not sent: {error}\n"
            os.write(sys.stderr.fileno(), self._hide_secrets(line.encode(errors="replace")))


def _post(url: str, notice: Json, _: RunDir) -> None:
    import urllib.error
    import urllib.request

    url = os.environ[url.strip("${}")] if url.startswith("$") else url
    # Slack reads <...> as a link or a mention, and a log's text must stay text.
    text = notice["text"].replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    body = json.dumps(notice | {"text": text}).encode()
    for delay in (1, 3, None):
        try:
            request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
            with urllib.request.urlopen(request, timeout=_PATIENCE_SECONDS / 4):
                return
        except urllib.error.HTTPError as error:
            if delay is None or (error.code < 500 and error.code != 429):
                raise
        except OSError:
            if delay is None:
                raise
        except Exception:
            raise ValueError("the webhook is not a usable URL") from None  # its own words would show the URL
        time.sleep(delay)


def _publish(topic: str, notice: Json, run: RunDir) -> None:
    message = {"TopicArn": topic, "Subject": f"{notice['run']} {notice['event']}", "Message": notice["text"]}
    _call(
        ["aws", "sns", "publish", "--region", topic.split(":")[3], "--cli-input-json", json.dumps(message)], notice, run
    )


def _run_command(text: str, notice: Json, run: RunDir) -> None:
    _call(["bash", "-c", text], notice, run)


def _call(command: list[str], notice: Json, run: RunDir) -> None:
    variables = {"HPSLURM_EVENT": notice["event"], "HPSLURM_STATE": notice["state"], "HPSLURM_MESSAGE": notice["text"]}
    # Its own output goes to slurm.log.
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        env=os.environ | variables,
        cwd=run.workdir,
        start_new_session=True,
    ) as process:
        try:
            process.communicate(json.dumps(notice).encode() + b"\n", _PATIENCE_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    if process.returncode:
        raise OSError(f"{command[0]} exited with status {process.returncode}")


_WAYS = {"webhook": _post, "sns": _publish, "command": _run_command}
