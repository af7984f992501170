"""A Lab whose folders pass for WEKA or Lustre, or that has a registry of images or an S3."""

import json
from pathlib import Path


def mount_as(lab, folder, kind, source):
    folder.mkdir(parents=True, exist_ok=True)
    lab.stand_in("findmnt", "findmnt")
    mounts = json.loads(lab.env.get("STAND_IN_MOUNTS", "[]"))
    lab.env["STAND_IN_MOUNTS"] = json.dumps([*mounts, {"fstype": kind, "source": source, "target": str(folder)}])
    return folder


class Weka:
    def __init__(self, lab, name="weka", **state):
        self.home = lab.folder / name
        lab.env["STAND_IN_MOUNTS"] = "[]"
        self.mount = mount_as(lab, self.home / "fs/default", "wekafs", "10.1.0.5,10.1.0.6/default")
        lab.stand_in("weka", "weka")
        lab.root = self.mount / "hpslurm"
        lab.env |= {"STAND_IN_WEKA": str(self.home), "HPSLURM_ROOT": str(lab.root), "HOME": str(lab.folder / "me")}
        (self.home / "state.json").write_text(json.dumps(state))

    @property
    def state(self):
        return json.loads((self.home / "state.json").read_text())

    def change(self, **state):
        (self.home / "state.json").write_text(json.dumps(self.state | state))

    @property
    def calls(self):
        return [json.loads(line) for line in (self.home / "calls").read_text().splitlines()]


def make_image(lab, name, programs, **variables):
    lab.stand_in("srun", "srun_with_pyxis")
    lab.stand_in("enroot", "enroot")
    lab.env["STAND_IN_IMAGES"] = str(lab.folder / "images")
    image = lab.folder / "images" / name
    if not image.exists():
        (image / "bin").mkdir(parents=True)
        for program in programs:
            (image / "bin" / Path(program).name).symlink_to(program)
    (image / "variables.json").write_text(json.dumps(variables))


def imports(lab):
    return (lab.folder / "images/imports").read_text().split()
