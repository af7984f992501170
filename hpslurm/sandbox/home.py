"""Where hpslurm keeps its own files on this machine. HPSLURM_HOME moves them all."""

import os
from pathlib import Path


def own_folder() -> Path:
    if home := os.environ.get("HPSLURM_HOME"):
        return Path(os.path.abspath(os.path.expanduser(home)))
    import platformdirs

    return platformdirs.user_data_path("hpslurm", appauthor=False)
