"""A study's images, trials and answers, in one SQLite file."""

import secrets
import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from lapgan_fast.study.schedule import PRACTICE_TRIALS, plan_trials

FORMAT = 2  # It is stored as SQLite's user_version, which is 0 in a file that holds no study yet.
_TOKEN_BYTES = 16  # A token is a participant's only credential, so it must be impossible to guess.
_LOCK_TIMEOUT_SECONDS = 30  # Transactions take turns, and one waits this long for the others.

_FORMAT_1_SCHEMA = (
    "CREATE TABLE study (identity TEXT NOT NULL)",
    "CREATE TABLE images (id INTEGER PRIMARY KEY, source TEXT NOT NULL, png BLOB NOT NULL)",
    "CREATE TABLE participants (id INTEGER PRIMARY KEY, token TEXT UNIQUE NOT NULL, name TEXT NOT NULL)",
    """CREATE TABLE trials (
        participant INTEGER NOT NULL REFERENCES participants, number INTEGER NOT NULL, practice INTEGER NOT NULL,
        image INTEGER NOT NULL REFERENCES images, planned_ms INTEGER NOT NULL,
        judged_real INTEGER, shown_ms REAL, response_ms REAL, PRIMARY KEY (participant, number))""",
)
# These statements update format 1, and a new study gets its columns the same way. A null means nothing was recorded.
_TO_FORMAT_2 = (
    "ALTER TABLE trials ADD COLUMN showings INTEGER",  # how often the page has shown the image
    "ALTER TABLE trials ADD COLUMN last_showing TEXT",  # the page's id of the latest of those showings
    "ALTER TABLE trials ADD COLUMN hidden INTEGER",  # whether the tab was hidden while the image was due
    "PRAGMA user_version = 2",
)
_JOINED_TABLES = "trials JOIN participants ON trials.participant = participants.id JOIN images ON image = images.id"


class Store:
    """The study in a folder. Each method opens its own connection, so any thread may call it."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "study.sqlite"

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        """Run a block as one transaction, whose changes are on disk when the block ends."""
        with closing(sqlite3.connect(self.path, timeout=_LOCK_TIMEOUT_SECONDS, isolation_level=None)) as database:
            database.row_factory = sqlite3.Row
            database.execute("PRAGMA synchronous = EXTRA")
            with database:
                database.execute("BEGIN IMMEDIATE")
                yield database

    def identity(self) -> str | None:
        """Return what the images were made from, or None if there is no study yet. An older format is updated."""
        if not self.path.exists():
            return None
        try:
            with self._transaction() as database:
                (version,) = database.execute("PRAGMA user_version").fetchone()
                if not 0 <= version <= FORMAT:
                    raise ValueError(f"{self.path} has format {version}, and this version reads up to {FORMAT}")
                if version == 0:
                    return None
                if version == 1:
                    for statement in _TO_FORMAT_2:
                        database.execute(statement)
                return database.execute("SELECT identity FROM study").fetchone()["identity"]
        except sqlite3.DatabaseError as error:
            raise ValueError(f"cannot read {self.path}: {error}") from error

    def create(self, identity: str, pngs_by_source: Mapping[str, Sequence[bytes]]) -> None:
        with self._transaction() as database:
            for statement in (*_FORMAT_1_SCHEMA, *_TO_FORMAT_2):
                database.execute(statement)
            database.execute("INSERT INTO study VALUES (?)", [identity])
            rows = [(source, png) for source, pngs in pngs_by_source.items() for png in pngs]
            database.executemany("INSERT INTO images (source, png) VALUES (?, ?)", rows)

    def most_trials(self) -> int:
        """Return how many scored trials a participant can have, with equally many per source and no image twice."""
        with self._transaction() as database:
            image_counts = [count for (count,) in database.execute("SELECT count(*) FROM images GROUP BY source")]
        # Any one source may have to supply half of the practice.
        return len(image_counts) * (min(image_counts) - PRACTICE_TRIALS // 2)

    def enrol(self, name: str, trials: int) -> str:
        """Add a participant and plan their trials, in which no image comes twice. Return their secret token."""
        token = secrets.token_urlsafe(_TOKEN_BYTES)
        trials = min(trials, self.most_trials())
        with self._transaction() as database:
            inserted = database.execute("INSERT INTO participants (token, name) VALUES (?, ?)", [token, name])
            participant = inserted.lastrowid
            unused_images = defaultdict(list)
            for image, source in database.execute("SELECT id, source FROM images ORDER BY random()"):
                unused_images[source].append(image)
            for number, trial in enumerate(plan_trials(list(unused_images), trials)):
                is_practice = number < PRACTICE_TRIALS
                database.execute(
                    "INSERT INTO trials (participant, number, practice, image, planned_ms) VALUES (?, ?, ?, ?, ?)",
                    [participant, number, is_practice, unused_images[trial.source].pop(), trial.planned_ms],
                )
        return token

    def trials(self, token: str) -> list[sqlite3.Row]:
        """Return a participant's trials in order, or none for an unknown token."""
        query = f"SELECT trials.*, source, name FROM {_JOINED_TABLES} WHERE token = ? ORDER BY number"
        with self._transaction() as database:
            return database.execute(query, [token]).fetchall()

    def png(self, image: int) -> bytes:
        with self._transaction() as database:
            return database.execute("SELECT png FROM images WHERE id = ?", [image]).fetchone()["png"]

    def note_showing(self, trial: sqlite3.Row, showing: str) -> None:
        """Count that the page is about to show an unanswered trial. A retry has the same id, and is not counted."""
        with self._transaction() as database:
            database.execute(
                "UPDATE trials SET showings = coalesce(showings, 0) + 1, last_showing = :showing "
                "WHERE participant = :participant AND number = :number "
                "AND judged_real IS NULL AND last_showing IS NOT :showing",
                {"showing": showing, "participant": trial["participant"], "number": trial["number"]},
            )

    def answer(
        self, trial: sqlite3.Row, judged_real: bool, shown_ms: float, response_ms: float, hidden: bool = False
    ) -> None:
        """Record a trial's answer. The first one stands, so sending an answer again is harmless."""
        with self._transaction() as database:
            database.execute(
                "UPDATE trials SET judged_real = ?, shown_ms = ?, response_ms = ?, hidden = ? "
                "WHERE participant = ? AND number = ? AND judged_real IS NULL",
                [judged_real, shown_ms, response_ms, hidden, trial["participant"], trial["number"]],
            )

    def answers(self) -> list[dict[str, Any]]:
        """Return every answer to a scored trial. Its `trials` is how many scored trials its participant was given."""
        trial_counts = "SELECT participant, count(*) AS trials FROM trials WHERE NOT practice GROUP BY participant"
        query = f"""
            SELECT participant, name, number, source, planned_ms, shown_ms, response_ms, judged_real, image, showings,
                hidden, trial_counts.trials
            FROM {_JOINED_TABLES} JOIN ({trial_counts}) AS trial_counts USING (participant)
            WHERE judged_real IS NOT NULL AND NOT practice
            ORDER BY participant, number"""
        with self._transaction() as database:
            return [dict(row) for row in database.execute(query)]
