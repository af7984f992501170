"""A program written against a release keeps working: nothing that it could name is gone, and nothing new is needed."""

import pytest
from lab import Lab
from releases import sessions
from releases.stored import RELEASES, each_release


@pytest.fixture(scope="module")
def today(tmp_path_factory):
    folder = tmp_path_factory.mktemp("names")
    lab = Lab(folder, folder / "home")
    return lab, sessions.names(lab)


def test_the_first_release_is_still_stored():
    assert "format-1" in [release.name for release in RELEASES]


@each_release
@pytest.mark.parametrize("kind", ["commands", "job keys", "cluster keys", "python", "json"])
def test_no_name_has_disappeared(today, release, kind):
    lab, names = today
    then, now = release.json("names.json", lab)[kind], names[kind]
    broken = [f"{owner} is gone" for owner in then if owner not in now]
    for owner in sorted(then.keys() & now.keys()):
        lost, gained = set(then[owner]) - set(now[owner]), set(now[owner]) - set(then[owner])
        broken += [f"{owner} has lost {word!r}" for word in sorted(lost) if not word.startswith("needs ")]
        broken += [f"{owner} now {word}" for word in sorted(gained) if word.startswith("needs ")]
    assert not broken, "\n".join(broken)
