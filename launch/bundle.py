"""What a pod's hosts are sent: the code, the user's files, and a script that installs and runs.

The bundle mirrors the working directory, so relative paths mean the same on both sides.
"""

import dataclasses
import glob
import importlib.metadata
import itertools
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from packaging.requirements import Requirement

import mhr
from mhr.errors import UserError
from mhr.launch import shell
from mhr.launch.job import Job

FOLDER = ".mhr"  # The launcher's own files, in a bundle and in a Slurm job's working directory.
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
OUTPUT_FLAGS = ("--workdir", "--output")
MAX_FILES = 10_000
MAX_BYTES = 2**30


@dataclasses.dataclass
class Bundle:
    files: list[Path]  # The user's, relative to the working directory.
    scripts: dict[str, str]

    def stage(self, folder: Path) -> None:
        for file in self.files:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, folder / file)
        copy_package(folder)
        shell.write(folder / FOLDER, self.scripts)

    def describe(self) -> dict[str, object]:
        return {"code": str(package()), "files": list(map(str, self.files)), **self.scripts}


def collect(job: Job) -> Bundle:
    """Lists the bundle, and refuses a command that could not work on a pod or would lose output."""
    options = job.options
    _check_outputs(job)
    for path in options.include:
        if not os.path.exists(path):
            raise UserError(f"--include={path} does not exist")
    named = [*options.include, *(path for path in _named_paths(job) if not _is_shared(path, job))]
    worker = shell.script(
        "worker.sh",
        command=job.command,
        variables=["MHR_DISTRIBUTED=auto", *options.env],
        setup=options.setup,
        python=PYTHON,
        requirements=[*requirements(), *options.pip],
    )
    return Bundle(_user_files(named), {"worker.sh": worker})


def package() -> Path:
    """The code that `python -m mhr` runs here: this folder's checkout, or the installed one."""
    checkout = Path("mhr").absolute()
    return checkout if (checkout / "__main__.py").exists() else Path(mhr.__file__).parent


def copy_package(folder: Path) -> None:
    ignore = shutil.ignore_patterns("__pycache__", ".*")
    shutil.copytree(package(), folder / "mhr", ignore=ignore, dirs_exist_ok=True)


def requirements() -> list[str]:
    """mhr's dependencies at the versions installed here, so that no restart changes them."""
    try:
        declared = [Requirement(line) for line in importlib.metadata.requires("mhr") or ()]
    except importlib.metadata.PackageNotFoundError:
        raise UserError("install mhr first (`pip install -e .`): pods need its versions") from None
    lines = ["gcsfs"]  # How epath reaches a bucket.
    for requirement in declared:
        marker, requirement.marker = requirement.marker, None
        needed = not marker or marker.evaluate({"extra": "tpu"})
        if not needed and marker and not marker.evaluate({"extra": "tfds"}):
            continue
        try:
            requirement.specifier &= f"=={importlib.metadata.version(requirement.name)}"
        except importlib.metadata.PackageNotFoundError:
            if not needed:
                continue
        lines.append(str(requirement))
    return lines


def _is_shared(path: str, job: Job) -> bool:
    normal = Path(os.path.normpath(path))
    mounted = normal.is_absolute() and any(map(normal.is_relative_to, job.options.shared))
    return mounted or path.startswith("gs://")


def _check_outputs(job: Job) -> None:
    for word, following in itertools.pairwise([*job.command, ""]):
        flag, equals, value = word.partition("=")
        path = value if equals else following
        if flag in OUTPUT_FLAGS and not _is_shared(path, job):
            raise UserError(
                f"{flag}={path} would be on one host's disk, and be deleted with it: "
                "give a gs:// path, or name a folder that every host mounts with --shared"
            )


def _named_paths(job: Job) -> Iterator[str]:
    """Local paths in the command: a value, a list's item, a pattern, or `config.py:argument`."""
    for word in job.command[1:]:
        value = word.partition("=")[2] if word.startswith("-") else word
        sources = (part for part in value.split(":") if part.endswith(".py"))
        for part in {value, *value.split(","), *sources}:
            yield from [part] if os.path.exists(part) else glob.glob(part)


def _user_files(named: list[str]) -> list[Path]:
    """The named files and folders, and all Python source below the working directory."""
    roots = [Path(os.path.normpath(path)) for path in named]
    for root in roots:
        if root.is_absolute() or ".." in root.parts:
            raise UserError(
                f"the hosts cannot see {root}: give a relative path inside the working directory "
                "(a link will do), a gs:// path, or a path under --shared"
            )
    sources = (file for file in _walk(Path(), links=False) if file.suffix == ".py")
    found = itertools.chain(
        (file for file in sources if file.parts[0] != "mhr"),
        *(_walk(root, links=True) if root.is_dir() else [root] for root in roots),
    )
    sizes: dict[Path, int] = {}
    for file in found:
        sizes[file] = file.stat().st_size
        if len(sizes) > MAX_FILES:
            raise UserError(f"over {MAX_FILES:,} files to send: launch from a smaller folder")
    if sum(sizes.values()) > MAX_BYTES:
        largest = max(sizes, key=sizes.__getitem__)
        raise UserError(f"over 1 GiB to send: put {largest} and other large files in a bucket")
    return sorted(sizes)


def _walk(root: Path, *, links: bool) -> Iterator[Path]:
    """Files below `root`, without hidden ones, virtual environments and conda environments."""
    for folder, folders, names in os.walk(root, followlinks=links):
        if "pyvenv.cfg" in names or "conda-meta" in folders:
            folders.clear()
            continue
        folders[:] = [name for name in folders if not name.startswith((".", "__pycache__"))]
        files = (Path(folder, name) for name in names if not name.startswith("."))
        yield from filter(Path.is_file, files)
