"""A study's images, trials and answers, in one SQLite file."""

import itertools
import random
import secrets
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

FORMAT = 2
REAL = "real"
DURATIONS_MS = (50, 100, 200, 400, 700, 1000, 2000)
PRACTICE_TRIALS = 4

_SCHEMA = (
    "CREATE TABLE study (identity TEXT NOT NULL)",
    "CREATE TABLE images (id INTEGER PRIMARY KEY, source TEXT NOT NULL, png BLOB NOT NULL)",
    "CREATE TABLE participants (id INTEGER PRIMARY KEY, token TEXT UNIQUE NOT NULL, name TEXT NOT NULL)",
    """CREATE TABLE trials (
        participant INTEGER NOT NULL REFERENCES participants, number INTEGER NOT NULL, practice INTEGER NOT NULL,
        image INTEGER NOT NULL REFERENCES images, planned_ms INTEGER NOT NULL,
        judged_real INTEGER, shown_ms REAL, response_ms REAL, PRIMARY KEY (participant, number))""",
)
# From format 1, which is also how a new study gets these columns. A null means that nothing was recorded.
_TO_FORMAT_2 = (
    "ALTER TABLE trials ADD COLUMN showings INTEGER",
    "ALTER TABLE trials ADD COLUMN last_showing TEXT",  # the page's name for it, so that a retry does not count twice
    "ALTER TABLE trials ADD COLUMN hidden INTEGER",  # whether the tab was hidden while the image was due
    "PRAGMA user_version = 2",
)
_TRIALS = "trials JOIN participants ON trials.participant = participants.id JOIN images ON image = images.id"


class Store:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "study.sqlite"

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        """On disk by the time that the block ends."""
        with closing(sqlite3.connect(self.path, timeout=30, isolation_level=None)) as database:
            database.row_factory = sqlite3.Row
            database.execute("PRAGMA synchronous = EXTRA")
            with database:
                database.execute("BEGIN IMMEDIATE")
                yield database

    def identity(self) -> str | None:
        """What the images were made from, or None if there is no study yet. It updates an older format."""
        if not self.path.exists():
            return None
        try:
            with self._transaction() as database:
                version = database.execute("PRAGMA user_version").fetchone()[0]
                if version not in range(FORMAT + 1):
                    raise ValueError(f"{self.path} has format {version}, and this version reads up to {FORMAT}")
                for statement in _TO_FORMAT_2 if version == 1 else ():
                    database.execute(statement)
                return database.execute("SELECT identity FROM study").fetchone()[0] if version else None
        except sqlite3.DatabaseError as error:
            raise ValueError(f"cannot read {self.path}: {error}") from error

    def create(self, identity: str, images: Mapping[str, Sequence[bytes]]) -> None:
        with self._transaction() as database:
            for statement in (*_SCHEMA, *_TO_FORMAT_2):
                database.execute(statement)
            database.execute("INSERT INTO study VALUES (?)", [identity])
            rows = [(source, png) for source, pngs in images.items() for png in pngs]
            database.executemany("INSERT INTO images (source, png) VALUES (?, ?)", rows)

    def most_trials(self) -> int:
        """The scored trials that a participant can have, with equally many from each source and no image twice."""
        with self._transaction() as database:
            counts = [count for (count,) in database.execute("SELECT count(*) FROM images GROUP BY source")]
        return len(counts) * (min(counts) - PRACTICE_TRIALS // 2)

    def enrol(self, name: str, trials: int) -> str:
        """Plan a participant's trials, in which no image comes twice, and return their secret token."""
        token, chance, trials = secrets.token_urlsafe(16), random.SystemRandom(), min(trials, self.most_trials())
        with self._transaction() as database:
            participant = database.execute(
                "INSERT INTO participants (token, name) VALUES (?, ?)", [token, name]
            ).lastrowid
            pools: dict[str, list[int]] = {}
            for image, source in database.execute("SELECT id, source FROM images ORDER BY random()"):
                pools.setdefault(source, []).append(image)
            generated = [source for source in pools if source != REAL]
            practice = [(REAL if i % 2 else chance.choice(generated), 1000) for i in range(PRACTICE_TRIALS)]
            # Dealt in turn, so that no source, and no duration within a source, has two more trials than another.
            sources = chance.sample([*pools], len(pools))
            durations = {source: itertools.cycle(chance.sample(DURATIONS_MS, len(DURATIONS_MS))) for source in pools}
            scored = [
                (source, next(durations[source])) for source in itertools.islice(itertools.cycle(sources), trials)
            ]
            shuffled = chance.sample(practice, len(practice)) + chance.sample(scored, trials)
            for number, (source, duration) in enumerate(shuffled):
                row = [participant, number, number < PRACTICE_TRIALS, pools[source].pop(), duration]
                database.execute(
                    "INSERT INTO trials (participant, number, practice, image, planned_ms) VALUES (?, ?, ?, ?, ?)", row
                )
        return token

    def trials(self, token: str) -> list[sqlite3.Row]:
        with self._transaction() as database:
            return database.execute(
                f"SELECT trials.*, source, name FROM {_TRIALS} WHERE token = ? ORDER BY number", [token]
            ).fetchall()

    def png(self, image: int) -> bytes:
        with self._transaction() as database:
            return database.execute("SELECT png FROM images WHERE id = ?", [image]).fetchone()[0]

    def note_showing(self, trial: sqlite3.Row, showing: str) -> None:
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
        """The first answer stands, so sending one again is harmless."""
        with self._transaction() as database:
            database.execute(
                "UPDATE trials SET judged_real = ?, shown_ms = ?, response_ms = ?, hidden = ? "
                "WHERE participant = ? AND number = ? AND judged_real IS NULL",
                [judged_real, shown_ms, response_ms, hidden, trial["participant"], trial["number"]],
            )

    def answers(self) -> list[dict[str, Any]]:
        """Without the practice. `trials` is how many scored ones their participant was given."""
        columns = (
            "participant, name, number, source, planned_ms, shown_ms, response_ms, judged_real, image, showings, hidden"
        )
        given = "SELECT participant, count(*) AS trials FROM trials WHERE NOT practice GROUP BY participant"
        query = (
            f"SELECT {columns}, given.trials FROM {_TRIALS} JOIN ({given}) AS given USING (participant) "
            "WHERE judged_real IS NOT NULL AND NOT practice ORDER BY 1, 3"
        )
        with self._transaction() as database:
            return [dict(row) for row in database.execute(query)]
