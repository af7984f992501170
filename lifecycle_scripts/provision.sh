#!/bin/bash
# HyperPod runs this as root on each new node. The steps are in provision/, and their settings in hpslurm.json.
cd "$(dirname "$0")" || exit 1
if ! /usr/bin/python3 -c 'import sys; sys.exit(sys.version_info < (3, 10))'; then
  mkdir -p /var/log/provision
  echo '[hpslurm] step python failed: /usr/bin/python3 is missing, or older than 3.10' |
    tee -a /var/log/provision/provisioning.log
  exit 1
fi
exec /usr/bin/python3 -B -m provision
