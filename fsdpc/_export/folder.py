"""Replacing several files of a folder in one step, and leaving the others alone.

The folder itself cannot be swapped: it may be a mount point, or somebody's current directory. So
new files wait in a stage inside it, under names that no loader looks for. For a moment each name
that changes is a symbolic link through the stage's `now`, which leads first to the old files and
then, by one rename, to the new. The links then give way to the files that they lead to.
"""

import contextlib
import errno
import fcntl
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote, unquote

STAGE, LOCK = ".fsdpc-export", ".fsdpc-export.lock"
_UNSUPPORTED = {
    errno.EPERM,
    errno.ENOSYS,
    errno.EOPNOTSUPP,
    errno.EINVAL,
    errno.EXDEV,
    errno.ENOLCK,
}
# Without one of these, a loader finds no model.
_ENTRY = re.compile(r"(.*/)?((adapter_|pytorch_)?model\.(safetensors|bin)|.*\.index\.json)")


@contextlib.contextmanager
def staged(folder: Path) -> Iterator["Stage"]:
    if folder.exists() and not folder.is_dir():
        raise OSError(errno.ENOTDIR, "this is a file, and export needs a folder", str(folder))
    folder = folder.resolve()
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with _locked(folder / LOCK) as has_waited:
            stage = Stage(folder, has_waited)
            stage.settle()  # what a killed export has left
            try:
                for side in "old", "new":
                    (stage.path / side).mkdir(parents=True)
                yield stage
            finally:
                stage.settle()
    except BaseException:
        if is_new:
            with contextlib.suppress(OSError):
                folder.rmdir()
        raise


class Stage:
    """Names are relative to the folder."""

    def __init__(self, folder: Path, has_waited: bool) -> None:
        self.folder, self.path, self._has_waited = folder, folder / STAGE, has_waited

    def _at(self, side: str, name: str) -> Path:
        return self.path / side / f"{quote(name, safe='')}.part"

    def _names(self, side: str) -> list[str]:
        return sorted(unquote(path.stem) for path in (self.path / side).glob("*.part"))

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        if (self.folder / name).is_dir():
            raise OSError(errno.EISDIR, "a folder is in the way", str(self.folder / name))
        file = self._at("new", name).open("wb")
        try:
            yield file
            file.flush()
            os.fsync(file.fileno())
        finally:
            with contextlib.suppress(OSError):  # a full disk would be reported a second time
                file.close()

    def commit(self, texts: dict[str, bytes], replaces: str) -> None:
        """Add `texts`, then show the new files, and drop the old whose names match `replaces`."""
        for name, text in texts.items():
            theirs = self._has_waited and name.endswith(".index.json") and self.folder / name
            if theirs and theirs.exists() and theirs.read_bytes() != text:
                raise ValueError(
                    "other ranks have just exported different tensors there; give each model, or "
                    "each stage of a pipeline, its own folder"
                )
            with self.open(name) as file:
                file.write(text)
        new = self._names("new")
        names = sorted({*new, *self._stale({os.path.dirname(name) for name in new}, replaces)})
        for name in new:
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            self._link(names)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
            self._move(names, new)
            return
        (self.path / "next").symlink_to("new")
        _sync(self.path / "old", self.path / "new", self.path, self.folder)
        (self.path / "next").replace(self.path / "now")
        _sync(self.path)

    def _stale(self, places: set[str], pattern: str) -> Iterator[str]:
        for place in places:
            present = {p.name: p for p in (self.folder / place).glob("*") if not p.is_dir()}
            names = {name for name in present if re.fullmatch(pattern, name)}
            for index in [name for name in names if name.endswith(".index.json")]:
                with contextlib.suppress(
                    OSError, ValueError, LookupError, TypeError, AttributeError
                ):
                    listed = json.loads(present[index].read_bytes())["weight_map"].values()
                    names.update(present.keys() & listed)
            yield from (os.path.join(place, name) for name in names)

    def _link(self, names: list[str]) -> None:
        """Changes nothing that a reader sees."""
        (self.path / "now").symlink_to("old")
        for name in names:
            if (path := self.folder / name).is_symlink():
                self._at("old", name).symlink_to(path.resolve())
            elif path.exists():
                os.link(path, self._at("old", name))
        (self.path / "names").write_text(json.dumps(names))
        for name in names:
            (self.path / "next").symlink_to(self._way(name))
            (self.path / "next").replace(self.folder / name)

    def _way(self, name: str) -> str:
        return os.path.relpath(self._at("now", name), (self.folder / name).parent.resolve())

    def _move(self, names: list[str], new: list[str]) -> None:
        """On a file system without links. Meanwhile the folder has no model, but never a mix."""
        for name in sorted(names, key=lambda name: not _ENTRY.fullmatch(name)):
            (self.folder / name).unlink(missing_ok=True)
        for name in sorted(new, key=lambda name: bool(_ENTRY.fullmatch(name))):
            shutil.move(self._at("new", name), self.folder / name)

    def settle(self) -> None:
        """Put in each link's place what it leads to, and remove the stage."""
        if not self.path.exists():
            return
        names = []
        with contextlib.suppress(FileNotFoundError, ValueError):  # then no link was made
            names = json.loads((self.path / "names").read_text())
        for name in names:
            if (path := self.folder / name).is_symlink() and os.readlink(path) == self._way(name):
                if os.path.lexists(self._at("now", name)):
                    self._at("now", name).replace(path)
                else:
                    path.unlink()
        _sync(self.folder)
        shutil.rmtree(self.path, ignore_errors=True)  # NFS keeps a file that is still mapped


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[bool]:
    """Replicas on separate meshes may export to one folder. Gives whether another came first."""
    has_waited = False
    while True:
        with path.open("ab") as file:
            with _if_supported():
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    has_waited = True
                    fcntl.flock(file, fcntl.LOCK_EX)
            try:
                if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    continue
            except FileNotFoundError:  # the last holder has removed it
                continue
            try:
                yield has_waited
            finally:
                path.unlink(missing_ok=True)
            return


def _sync(*folders: Path) -> None:
    for folder in folders:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            with _if_supported():
                os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def _if_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
