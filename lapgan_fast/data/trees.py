"""The visible files of a folder or of a zip archive, behind one interface."""

import fnmatch
import os
import unicodedata
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

Name = tuple[str, ...]  # a file's path below the root: its folders from the top down, and then the file

# macOS, Synology and Windows leave these folders, whose files may look like pictures.
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")
# A file in a zip is unpacked into memory, and a small archive can hold a huge one.
_MOST_MEMBER_BYTES = 2**30
_ZIP_UTF8_FLAG = 0x800


class Folder:
    """The files below a folder. A single file counts as a folder that holds only itself."""

    def __init__(self, root: Path) -> None:
        self.root = root
        paths: dict[Name, Path] = {}
        if root.is_file():
            paths[(_normalised(root.name),)] = root
        elif root.is_dir():
            paths = _walk(root)
        self.paths = dict(sorted(paths.items()))
        self.names = list(self.paths)

    def watched(self, names: list[Name]) -> list[Path]:
        """Return the files on disk that change when one of these does."""
        return [self.paths[name] for name in names]

    def contents(self, names: list[Name]) -> Iterator[Path | bytes]:
        """Yield the path of each file, so that the thread that decodes it can also read it."""
        return (self.paths[name] for name in names)

    def read(self, name: Name) -> bytes:
        return self.paths[name].read_bytes()


class Zip:
    """The files in a zip archive. They are read into memory, and never extracted."""

    def __init__(self, root: Path) -> None:
        self.root = root
        with self._open_archive() as archive:
            members = {_member_name(member): member for member in archive.infolist() if not member.is_dir()}
        self._members = {name: member for name, member in members.items() if name and all(map(_is_visible, name))}
        self.names = sorted(self._members)

    @contextmanager
    def _open_archive(self) -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(self.root) as archive:
                yield archive
        # zipfile raises a RuntimeError for an archive that needs a password.
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise ValueError(f"cannot read {self.root}: {error}") from error

    def watched(self, names: list[Name]) -> list[Path]:
        """Return the files on disk that change when one of these does."""
        return [self.root]

    def contents(self, names: list[Name]) -> Iterator[bytes]:
        """Yield the bytes of each file."""
        with self._open_archive() as archive:
            for name in names:
                member = self._members[name]
                if member.file_size > _MOST_MEMBER_BYTES:
                    raise ValueError(f"{'/'.join(name)} in {self.root} is over the limit of 1 GiB for one file")
                yield archive.read(member)

    def read(self, name: Name) -> bytes:
        (content,) = self.contents([name])
        return content


Tree = Folder | Zip


def name_from_text(text: str) -> Name:
    """Return the name for a relative path, as an archive or a table of labels writes it on any system."""
    parts = text.replace("\\", "/").split("/")
    return tuple(_normalised(part) for part in parts if part not in ("", "."))


def _normalised(name: str) -> str:
    """Return one spelling for a name. macOS stores accents as separate characters, and a name need not be UTF-8."""
    valid_text = name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return unicodedata.normalize("NFC", valid_text)


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in _SYSTEM_FOLDERS


def _walk(root: Path) -> dict[Name, Path]:
    """Return the visible files below a folder.

    Links are followed, but no folder is read twice. Run folders are skipped, since their grids are not data.
    """

    def fail(error: OSError) -> None:
        raise error  # By default, os.walk would skip a folder that it cannot read.

    paths: dict[Name, Path] = {}
    visited = set()
    for folder_text, subfolders, file_names in os.walk(root, onerror=fail, followlinks=True):
        folder = Path(folder_text)
        real_folder = folder.resolve()
        is_run = "run.json" in file_names and bool(fnmatch.filter(file_names, "level-*"))
        if real_folder in visited or is_run:
            subfolders.clear()
            continue
        visited.add(real_folder)
        subfolders[:] = sorted(filter(_is_visible, subfolders))
        parents = tuple(map(_normalised, folder.relative_to(root).parts))
        for file_name in sorted(filter(_is_visible, file_names)):
            name = (*parents, _normalised(file_name))
            while name in paths:  # On Linux, two spellings of one accent are two files, and both must be kept.
                name = (*parents, "_" + name[-1])
            paths[name] = folder / file_name
    return paths


def _member_name(member: zipfile.ZipInfo) -> Name:
    name = member.filename
    # Without the flag, zipfile decodes a name as code page 437. But macOS and Info-ZIP write UTF-8 without setting it.
    if not member.flag_bits & _ZIP_UTF8_FLAG:
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return name_from_text(name)
