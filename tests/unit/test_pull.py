"""Where pull may write."""

import pytest

from hpslurm import HpslurmError
from hpslurm.agent.core.files import Destination


@pytest.mark.parametrize("name", ["../x", "/x", "a/../../x", "link/x"])
def test_nothing_is_written_outside_the_target(tmp_path, name):
    (tmp_path / "link").symlink_to(tmp_path.parent)
    with pytest.raises(HpslurmError):
        Destination(tmp_path).place(name)
