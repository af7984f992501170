"""What is refused before a sandbox starts."""

import socket
from pathlib import Path

import pytest
from lab import BIN

from hpslurm import UnreachableError
from hpslurm.sandbox import config


def test_without_slurms_programs_it_says_what_to_install(private):
    private.env["PATH"] = str(BIN)
    assert "apt-get install --no-install-recommends slurmctld slurmd" in private.hpslurm("nodes", status=3).stderr


def test_an_unknown_cluster_is_an_error(private):
    assert "no cluster 'nowhere'" in private.hpslurm("list", "--cluster", "nowhere", status=2).stderr
    assert "Traceback" in private.hpslurm("--cluster", "nowhere", "list", "--debug", status=1).stderr


def test_a_host_name_with_a_network_address_never_becomes_the_sandboxs(monkeypatch):
    monkeypatch.setattr(socket, "gethostbyname", lambda name: "192.0.2.1")
    address, variables = config.loopback()
    assert (address, variables["NSS_WRAPPER_HOSTNAME"]) == ("127.0.0.1", "localhost")
    monkeypatch.setattr(Path, "glob", lambda *_: iter(()))
    with pytest.raises(UnreachableError, match="libnss-wrapper"):
        config.loopback()
