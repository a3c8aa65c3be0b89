"""Builds an earlier commit, in an environment that has all else of this one."""

import os
import site
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def build(commit: str) -> Path:
    """Return that environment's Python. It is kept within this one, and so is for the same MPI."""
    lookup = ["git", "rev-parse", "--verify", "-q", "--end-of-options", f"{commit}^{{commit}}"]
    found = subprocess.run(lookup, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=False)
    if found.returncode:
        sys.exit(f"{commit!r} is not a commit of this repository")
    whole = found.stdout.strip()
    home = Path(sys.prefix if sys.prefix != sys.base_prefix else ROOT / ".env", "earlier", whole)
    python, stamp = home / "bin/python", home / "installed"
    if stamp.exists():
        return python
    print(f"Building {commit}", file=sys.stderr)
    venv.create(home, clear=True, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": home}))
    (packages / "shared.pth").write_text("\n".join(site.getsitepackages()))
    with tempfile.TemporaryDirectory() as source:
        archive = subprocess.check_output(["git", "archive", whole], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
        install = [python, "-m", "pip", "install", "-q", "--no-deps", "--ignore-installed", source]
        if subprocess.run(install, cwd=os.sep, stdout=sys.stderr, check=False).returncode:
            sys.exit(f"{commit} does not build here")
    stamp.touch()
    return python
