import re
import signal

import compilers
import pytest
from dpm._base import host_lists
from support import DPM, ROOT, wait_for

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SAMPLES = {
    f"{page.stem}-{number}": code
    for page in PAGES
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


def test_the_first_program_prints_what_the_readme_says(launcher):
    (shown,) = re.findall(r"(?s)```text\n(.*?)```", (ROOT / "README.md").read_text())
    assert launcher.python(SAMPLES["README-1"], n=None).stdout == shown


@pytest.mark.slow
def test_the_tutorial(launcher):
    page, script = (ROOT / "docs/tutorial.md").read_text(), "rod.py"
    launcher.write(re.search(r"(?s)```py\n(.*?)```", page)[1], script)
    first, *commands, last = (line.split() for line in re.findall(r"\$ dpm (.*)", page))
    job = launcher.start([*DPM, *first])
    wait_for(lambda: "main" in launcher.dpm("ps"))
    assert "rod: 3 members" in [launcher.dpm(*words) for words in commands][-1]
    job.send_signal(signal.SIGINT)
    launcher.finish(job, 130)
    assert launcher.run([*DPM, *last], n=None).stdout == re.search(r"\n(the middle.*\n)", page)[1]


@pytest.mark.slow
def test_the_c_sample_runs(launcher, run_c):
    sample = re.search(r"(?s)```c\n(.*?)```", (ROOT / "docs/c.md").read_text())[1]
    done = run_c(launcher.write(sample, "sample.c"), n=2)
    assert (len(done.stdout.splitlines()), done.stderr) == (1, "")


@pytest.mark.parametrize(("language", "name"), [("fortran", "rod.f90"), ("c", "rod.c")])
def test_the_first_compiled_program_prints_what_its_page_says(launcher, language, name):
    page = (ROOT / "docs/compiled.md").read_text()
    source = launcher.write(re.search(rf"(?s)```{language}\n(.*?)```", page)[1], name)
    compilers.build(launcher.folder, source)
    command, shown = re.search(r"\$ dpm (run .*)\n(.*\n)", page).groups()
    assert launcher.run([*DPM, *command.split()], n=None).stdout == shown


def test_every_link_leads_somewhere():
    def anchors(page):
        titles = re.findall(r"(?m)^#+ (.*)", page.read_text())
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page, anchor)


def test_the_hostfile_is_read_as_its_comment_says(tmp_path):
    (sample,) = re.findall(r"(?s)```text\n(.*?)```", (ROOT / "docs/clusters.md").read_text())
    (tmp_path / "hosts").write_text(sample)
    assert host_lists.read_file(tmp_path / "hosts") == {"a": 4, "b": 4, "c": 2}
