import re

import pytest
from support import ROOT

SAMPLES = {
    f"{page.stem}-{number}": code
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    for number, code in enumerate(re.findall(r"(?s)```python\n(.*?)```", page.read_text()), 1)
}


@pytest.mark.parametrize("name", SAMPLES)
def test_each_python_sample_runs(launcher, name):
    ranks = None if "dpm.Cluster(" in SAMPLES[name] else 2
    assert launcher.python(SAMPLES[name], n=ranks).stderr == ""
