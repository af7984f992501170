"""Withhold WEKA's cores and memory from Slurm. HyperPod rewrites slurm.conf, so a timer does this again and again.

Editing an edited file changes nothing, and only a change restarts slurmctld.
"""

import hashlib
import json
import os
import re
import time
from pathlib import Path
from typing import Any

from .node import Node, instance_types
from .slurm import CONFIGURATION, controller_address
from .system import INSTALLED, UNITS, lines_of, log, run, write

_HISTORY = Path("/var/lib/hpslurm/weka-edits.json")
_UNAPPLIED = Path("/var/lib/hpslurm/weka-edit-unapplied")
_MOST_EDITS_ALIKE_IN_AN_HOUR = 3
_LEAST_MEMORY_LEFT_MIB = 10_240
_SERVICE = f"""\
[Unit]
Description=Withhold WEKA's cores and memory from Slurm

[Service]
Type=oneshot
TimeoutStartSec=5min
WorkingDirectory={INSTALLED}
ExecStart=/usr/bin/python3 -B -m provision reserve-for-weka
"""
_TIMER = "[Timer]\nOnActiveSec=1s\nOnUnitInactiveSec=10s\nAccuracySec=1s\n\n[Install]\nWantedBy=timers.target\n"


def _value(line: str, key: str) -> str | None:
    found = re.search(rf"(?:^|\s){key}=(\S+)", line.partition("#")[0], re.IGNORECASE)
    return found[1] if found else None


def _with(line: str, key: str, value: object) -> str:
    text, mark, comment = line.partition("#")
    if _value(line, key) is None:
        return f"{text.rstrip()} {key}={value}" + (f" #{comment}" if mark else "")
    return re.sub(rf"(?i)(^|\s){key}=\S+", rf"\g<1>{key}={value}", text) + mark + comment


def _node_line(line: str, types: dict[str, str], weka: dict[str, Any]) -> str:
    named = re.fullmatch(r"ip-(\d+)-(\d+)-(\d+)-(\d+)", _value(line, "NodeName") or "")
    kind = types.get(_value(line, "NodeAddr") or "") or types.get(".".join(named.groups()) if named else "")
    if kind is None:
        return line
    if cores := weka["dpdk"].get(kind, {}).get("cores"):
        # Slurm numbers a core's threads one after the other, whatever Linux does.
        threads = int(_value(line, "ThreadsPerCore") or 1)
        line = _with(line, "CpuSpecList", ",".join(str(core * threads + at) for core in cores for at in range(threads)))
    reserved = max(weka["memory_mib"], int(_value(line, "MemSpecLimit") or 0))
    is_large = int(_value(line, "RealMemory") or 0) - reserved > _LEAST_MEMORY_LEFT_MIB
    return _with(line, "MemSpecLimit", reserved) if reserved and is_large else line


def _set(lines: list[str], key: str, value: str, *, beside_others: bool = False) -> None:
    at = next((at for at, line in enumerate(lines) if re.match(rf"\s*{key}=", line, re.IGNORECASE)), None)
    if at is None:
        lines.insert(0, f"{key}={value}")
        return
    present = (_value(lines[at], key) or "").split(",") if beside_others else []
    words = [word for word in present if word not in ("", "task/none")]
    words += [word for word in value.split(",") if word.lower() not in ",".join(words).lower().split(",")]
    if ",".join(words) != _value(lines[at], key):
        lines[at] = f"{key}={','.join(words)}"


def edited(text: str, types: dict[str, str], weka: dict[str, Any]) -> str:
    lines = [_node_line(line, types, weka) if _value(line, "NodeName") else line for line in text.splitlines()]
    if any(_value(line, "CpuSpecList") for line in lines):
        _set(lines, "ProctrackType", "proctrack/cgroup")
        _set(lines, "TaskPlugin", "task/affinity,task/cgroup", beside_others=True)
        _set(lines, "TaskPluginParam", "SlurmdOffSpec", beside_others=True)
        if "select/linear" not in text:
            counted = next(filter(None, (_value(line, "SelectTypeParameters") for line in lines)), "CR_Core")
            _set(lines, "SelectTypeParameters", re.sub(r"(?i)\b(CR_(Core|CPU|Socket))\b", r"\1_Memory", counted))
    return "\n".join([*lines, ""]) if lines != text.splitlines() else text


def _is_a_fight(text: str) -> bool:
    """Whether something puts this very text back after each edit."""
    mark, now = hashlib.sha256(text.encode()).hexdigest(), time.time()
    edits = [each for each in json.loads("".join(lines_of(_HISTORY)) or "[]") if 0 <= now - each[1] < 3600]
    if sum(each[0] == mark for each in edits) >= _MOST_EDITS_ALIKE_IN_AN_HOUR:
        return True
    write(_HISTORY, json.dumps([*edits, [mark, now]]))
    return False


def _replace(file: Path, text: str) -> None:
    before = file.stat() if file.exists() else None
    write(file.resolve(), text, before.st_mode & 0o777 if before else 0o644)
    if before:
        os.chown(file, before.st_uid, before.st_gid)


def reapply(node: Node) -> None:
    file = CONFIGURATION / "slurm.conf"
    text = file.read_text() if file.exists() else ""
    wanted = edited(text, instance_types(), node.settings["weka"])
    if wanted != text and _is_a_fight(text):
        print("slurm.conf keeps losing its edits for WEKA, so it is left alone for a while")
    elif wanted != text and file.read_text() == text:  # else HyperPod is writing it
        if "CpuSpecList" in wanted:
            limits = lines_of(CONFIGURATION / "cgroup.conf")
            for key in ("ConstrainCores", "ConstrainRAMSpace"):
                _set(limits, key, "yes")
            _replace(CONFIGURATION / "cgroup.conf", "\n".join([*limits, ""]))
        write(_UNAPPLIED, "")
        _replace(file, wanted)
        log("withheld WEKA's cores and memory in slurm.conf")
    if _UNAPPLIED.exists():
        run("systemctl", "try-restart", "slurmctld")
        _UNAPPLIED.unlink()
        # The nodes fetch their configuration only when told to. One that is not up yet fetches it as it starts.
        run("sh", "-c", "! systemctl is-active --quiet slurmctld || scontrol reconfigure")


def set_up(node: Node) -> None:
    if node.role != "controller":
        return
    controller_address(node)  # waits for slurm.conf
    reapply(node)
    write(UNITS / "hpslurm-weka-reserve.service", _SERVICE)
    write(UNITS / "hpslurm-weka-reserve.timer", _TIMER)
    run("systemctl", "daemon-reload")
    run("systemctl", "enable", "--now", "hpslurm-weka-reserve.timer")
