"""The visible files of a folder or of a zip archive, by their names below it."""

import fnmatch
import os
import unicodedata
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

Name = tuple[str, ...]  # the folders from the root down, then the file

_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")
_MOST_MEMBER_BYTES = 2**30
_UTF8_FLAG = 0x800


def composed(name: str) -> str:
    """macOS stores accents as separate characters, and a name may not be UTF-8 at all."""
    return unicodedata.normalize("NFC", name.encode(errors="surrogateescape").decode(errors="backslashreplace"))


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in _SYSTEM_FOLDERS


class Folder:
    """Links are followed, but no folder is read twice, and no run is read. A single file is a folder of itself."""

    def __init__(self, root: Path) -> None:
        def fail(error: OSError) -> None:
            raise error

        self.root, found, seen = root, dict[Name, Path](), set()
        if root.is_file():
            found[composed(root.name),] = root
        for folder, subfolders, names in os.walk(root, onerror=fail, followlinks=True) if root.is_dir() else ():
            if Path(folder).resolve() in seen or ("run.json" in names and any(fnmatch.filter(names, "level-*"))):
                subfolders.clear()
                continue
            seen.add(Path(folder).resolve())
            subfolders[:] = sorted(filter(_is_visible, subfolders))
            above = tuple(map(composed, Path(folder).relative_to(root).parts))
            for name in sorted(filter(_is_visible, names)):
                key = (*above, composed(name))
                while key in found:  # Linux keeps two spellings of one accent apart.
                    key = (*above, "_" + key[-1])
                found[key] = Path(folder, name)
        self.paths = dict(sorted(found.items()))
        self.names = list(self.paths)

    def watched(self, names: list[Name]) -> list[Path]:
        """The files that change when one of these does."""
        return [self.paths[name] for name in names]

    def contents(self, names: list[Name]) -> Iterator[Path | bytes]:
        return (self.paths[name] for name in names)

    def read(self, name: Name) -> bytes:
        return self.paths[name].read_bytes()


class Zip:
    """Nothing is ever extracted."""

    def __init__(self, root: Path) -> None:
        self.root = root
        with self._opened() as archive:
            members = {_member_name(member): member for member in archive.infolist() if not member.is_dir()}
        self._members = {name: member for name, member in members.items() if name and all(map(_is_visible, name))}
        self.names = sorted(self._members)

    @contextmanager
    def _opened(self) -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(self.root) as archive:
                yield archive
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:  # The last is for a password.
            raise ValueError(f"cannot read {self.root}: {error}") from error

    def watched(self, names: list[Name]) -> list[Path]:
        return [self.root]

    def contents(self, names: list[Name]) -> Iterator[bytes]:
        with self._opened() as archive:
            for name in names:
                if self._members[name].file_size > _MOST_MEMBER_BYTES:
                    raise ValueError(f"{'/'.join(name)} in {self.root} is over the limit of 1 GiB for one file")
                yield archive.read(self._members[name])

    def read(self, name: Name) -> bytes:
        (content,) = self.contents([name])
        return content


def _member_name(member: zipfile.ZipInfo) -> Name:
    name = member.filename
    if not member.flag_bits & _UTF8_FLAG:  # macOS and Info-ZIP write UTF-8 without saying so.
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return name_from_text(name)


def name_from_text(text: str) -> Name:
    """A relative path as an archive or a table of labels writes it, on any system."""
    return tuple(composed(part) for part in text.replace("\\", "/").split("/") if part not in ("", "."))


Tree = Folder | Zip
