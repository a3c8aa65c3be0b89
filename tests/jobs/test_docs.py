import re

import pytest
from dpm._base import host_lists
from support import ROOT

SAMPLES = {
    f"{page.stem}-{number}": code
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    for number, code in enumerate(re.findall(r"(?s)```python\n(.*?)```", page.read_text()), 1)
}


@pytest.mark.parametrize("name", SAMPLES)
def test_each_python_sample_runs(launcher, name):
    ranks = None if re.search(r"dpm\.(Cluster|Executor)\(", SAMPLES[name]) else 2
    env = None if "import dpm" in SAMPLES[name] else launcher.library_path()
    assert launcher.python(SAMPLES[name], n=ranks, env=env).stderr == ""


def test_the_ported_program_prints_what_the_plain_one_does(launcher):
    plain = launcher.python(SAMPLES["porting-1"], env=launcher.library_path()).stdout
    assert launcher.python(SAMPLES["porting-2"]).stdout == plain != ""


def test_the_hostfile_is_read_as_its_comment_says(tmp_path):
    (sample,) = re.findall(r"(?s)```text\n(.*?)```", (ROOT / "docs/clusters.md").read_text())
    (tmp_path / "hosts").write_text(sample)
    assert host_lists.read_file(tmp_path / "hosts") == {"a": 4, "b": 4, "c": 2}
