"""A run's record of its training data: enough to say which images have changed, and which it has learnt from."""

import itertools
import json
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lapgan_fast import files, terminal
from lapgan_fast.data.splits import NO_HASHES, Splits

FORMAT = 1
# If over this share of the recorded images are found again, bit for bit, the data is the same data with some edits.
# With fewer, it may be the same images scaled or encoded anew, which hashes cannot show.
_LEAST_RECOGNISED_SHARE = 0.5


class _Entry(NamedTuple):
    hash: int
    label: str


@dataclass(frozen=True)
class Manifest:
    """A description of the source's training split, before any images are held out of it."""

    hashes: np.ndarray  # [N], of each image's pixels
    labels: list[str] | None  # the name of each image's class
    file_names: list[str] | None
    trained_on: np.ndarray  # the hashes of all images that the run has learnt from, in this data or any before it
    complete: bool = True  # False if the run has also learnt from images whose hashes are not known

    @staticmethod
    def of(found: Splits, trained_on: np.ndarray, complete: bool = True) -> "Manifest":
        """Return the manifest of a source's training split."""
        images = found.by_name["train"]
        positions = images.label_tensor()
        return Manifest(
            hashes=images.hashes,
            labels=None if positions is None else [found.classes[position] for position in positions.tolist()],
            file_names=None if images.file_names is None else images.names(),
            trained_on=np.unique(trained_on),
            complete=complete,
        )

    def save(self, path: Path) -> None:
        about = {"format": FORMAT, "labels": self.labels, "file_names": self.file_names, "complete": self.complete}
        about_bytes = np.frombuffer(json.dumps(about).encode(), np.uint8)
        with files.replacing(path) as partial:
            np.savez_compressed(partial, about=about_bytes, hashes=self.hashes, trained_on=self.trained_on)

    @staticmethod
    def load(path: Path) -> "Manifest":
        try:
            with np.load(path, allow_pickle=False) as stored:
                about = json.loads(stored["about"].tobytes())
                version = about["format"]
                if version == FORMAT:
                    return Manifest(
                        hashes=stored["hashes"],
                        labels=about["labels"],
                        file_names=about["file_names"],
                        trained_on=stored["trained_on"],
                        complete=about["complete"],
                    )
        except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise ValueError(f"{path} is damaged; delete it, and the data is checked by a sample instead") from error
        raise ValueError(f"{path} has format {version}, and this version of lapgan_fast reads format {FORMAT}")

    def changes(self, new: "Manifest") -> str:
        """Return in words what differs in `new`, or "" if it has the same images with the same labels."""
        compare_labels = self.labels is not None and new.labels is not None
        same_labels = not compare_labels or self.labels == new.labels
        if same_labels and np.array_equal(self.hashes, new.hashes):
            return ""
        by_name = self.file_names is not None and new.file_names is not None
        if not by_name and len(self.hashes) != len(new.hashes):
            return f"there were {len(self.hashes):,} images and are now {len(new.hashes):,}"
        before = self._entries(by_name, compare_labels)
        after = new._entries(by_name, compare_labels)
        in_both = [name for name in after if name in before]
        names_by_change = {
            "added": [name for name in after if name not in before],
            "removed": [name for name in before if name not in after],
            "changed": [name for name in in_both if before[name].hash != after[name].hash],
            "relabelled": [name for name in in_both if before[name].label != after[name].label],
        }
        return "; ".join(f"{change}: {terminal.some_of(names)}" for change, names in names_by_change.items() if names)

    def _entries(self, by_name: bool, with_labels: bool) -> dict[str, _Entry]:
        """Return each image's hash and label, under its file's name or else its position."""
        names = self.file_names if by_name and self.file_names else [f"image {row}" for row in range(len(self.hashes))]
        labels = self.labels if with_labels and self.labels else [""] * len(names)
        return dict(zip(names, map(_Entry, self.hashes.tolist(), labels)))

    def edited_since(self, new: "Manifest") -> np.ndarray:
        """Return the hashes in `new` of the files that the run has learnt from, whatever those files hold now."""
        if self.file_names is None or new.file_names is None:
            return NO_HASHES
        was_trained_on = np.isin(self.hashes, self.trained_on)
        trained_names = set(itertools.compress(self.file_names, was_trained_on))
        return new.hashes[[name in trained_names for name in new.file_names]]

    def recognises(self, new: "Manifest") -> bool:
        """Return whether we can tell which images of `new` the run has learnt from, by file names or by hashes."""
        if not self.complete:
            return False
        if self.file_names is not None and self.file_names == new.file_names:
            return True
        return bool(np.isin(self.hashes, new.hashes).mean() > _LEAST_RECOGNISED_SHARE)
