"""Environments with deepy installed. They borrow this one's libraries, so nothing is downloaded."""

import os
import shutil
import site
import subprocess
import venv
from pathlib import Path

from filelock import FileLock

from tests.support.harness import ROOT, TIMEOUT


def run(*words, **options):
    command = list(map(str, words))
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def without_checkout():
    """The environment variables, less the one that could lead Python to the checkout."""
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def install(folder, origin):
    """The `bin` of an environment installed from a "wheel" or from "git". The source is deleted."""
    source, environment = folder / "source", folder / "environment"
    for name in run("git", "-C", ROOT, "ls-files", "-co", "--exclude-standard").splitlines():
        if (ROOT / name).is_file():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, source / name)
    venv.create(environment, symlinks=True)
    [packages] = environment.glob("lib/*/site-packages")
    # The .pth files in a folder named here are not read, so an editable install stays unseen.
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))

    def python(*words):
        return run(environment / "bin/python", *words, cwd=folder, env=without_checkout())

    offline = ["--no-deps", "--no-build-isolation"]
    if origin == "wheel":
        python("-m", "pip", "wheel", *offline, source)
        [target] = folder.glob("*.whl")
    else:
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "all"]):
            run(*git, *words)
        target = f"git+{source.as_uri()}"
    python("-m", "pip", "install", "--ignore-installed", *offline, target)
    shutil.rmtree(source)
    where = python("-c", "import megatron; print(megatron.__file__)")
    assert Path(where.strip()).is_relative_to(packages)
    assert not {"configs", "tests", "tools"} & {path.name for path in packages.iterdir()}
    assert list(packages.glob("*.dist-info/licenses/LICENSE"))
    return environment / "bin"


def installed_wheel(tmp_path_factory):
    """The `bin` of the one wheel installation that all tests and xdist workers share."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "wheel"
    with FileLock(folder.with_suffix(".lock")):
        if not (link := folder / "bin").exists():
            shutil.rmtree(folder, ignore_errors=True)
            link.symlink_to(install(folder, "wheel"))
    return link.resolve()
