"""A run's record of its training data: enough to say which images have changed, and which it has learnt from."""

import itertools
import json
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lapgan_fast import files, terminal
from lapgan_fast.data.splits import NO_HASHES, Found

FORMAT = 1


@dataclass(frozen=True)
class Manifest:
    """Of the source's training split, before any images are held out of it."""

    hashes: np.ndarray  # [N], of the pixels
    labels: list[str] | None  # the name of each image's class
    file_names: list[str] | None
    trained_on: np.ndarray  # the hashes of all that the run has learnt from, on this data and on any before it
    complete: bool = True  # False if it has also learnt from images that are not known

    @staticmethod
    def of(found: Found, trained_on: np.ndarray, complete: bool = True) -> "Manifest":
        images = found.splits["train"]
        numbers = images.label_tensor()
        labels = None if numbers is None else [found.classes[number] for number in numbers.tolist()]
        file_names = None if images.file_names is None else images.names()
        return Manifest(images.hashes, labels, file_names, np.unique(trained_on), complete)

    def save(self, path: Path) -> None:
        about = {"format": FORMAT, "labels": self.labels, "file_names": self.file_names, "complete": self.complete}
        text = np.frombuffer(json.dumps(about).encode(), np.uint8)
        with files.replacing(path) as partial:
            np.savez_compressed(partial, about=text, hashes=self.hashes, trained_on=self.trained_on)

    @staticmethod
    def load(path: Path) -> "Manifest":
        try:
            with np.load(path, allow_pickle=False) as stored:
                about = json.loads(stored["about"].tobytes())
                if (version := about["format"]) == FORMAT:
                    fields = about["labels"], about["file_names"], stored["trained_on"], about["complete"]
                    return Manifest(stored["hashes"], *fields)
        except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise ValueError(f"{path} is damaged; delete it, and the data is checked by a sample instead") from error
        raise ValueError(f"{path} has format {version}, and this version of lapgan_fast reads format {FORMAT}")

    def changes(self, new: "Manifest") -> str:
        """What differs in `new`, in words, or nothing if it is the same images with the same labels."""
        compare_labels = self.labels is not None and new.labels is not None
        if np.array_equal(self.hashes, new.hashes) and (not compare_labels or self.labels == new.labels):
            return ""
        by_name = self.file_names is not None and new.file_names is not None
        if not by_name and len(self.hashes) != len(new.hashes):
            return f"there were {len(self.hashes):,} images and are now {len(new.hashes):,}"
        before, after = (manifest._entries(by_name, compare_labels) for manifest in (self, new))
        kept = [name for name in after if name in before]
        kinds = {
            "added": [name for name in after if name not in before],
            "removed": [name for name in before if name not in after],
            "changed": [name for name in kept if before[name][0] != after[name][0]],
            "relabelled": [name for name in kept if before[name][1] != after[name][1]],
        }
        return "; ".join(f"{kind}: {terminal.some_of(names)}" for kind, names in kinds.items() if names)

    def _entries(self, by_name: bool, with_labels: bool) -> dict[str, tuple[int, str]]:
        names = self.file_names if by_name and self.file_names else [f"image {i}" for i in range(len(self.hashes))]
        labels = self.labels if with_labels and self.labels else [""] * len(names)
        return dict(zip(names, zip(self.hashes.tolist(), labels)))

    def edited_since(self, new: "Manifest") -> np.ndarray:
        """The hashes in `new` of files that were learnt from, whatever they hold now."""
        if self.file_names is None or new.file_names is None:
            return NO_HASHES
        learnt = set(itertools.compress(self.file_names, np.isin(self.hashes, self.trained_on)))
        return new.hashes[[name in learnt for name in new.file_names]]

    def recognises(self, new: "Manifest") -> bool:
        """Whether we can tell which of its images were learnt from. Ours in another encoding would look like others."""
        same_files = self.file_names is not None and self.file_names == new.file_names
        return self.complete and (same_files or bool(np.isin(self.hashes, new.hashes).mean() > 0.5))
