"""`lapgan-fast study` and `study-report`"""

from pathlib import Path

from lapgan_fast import terminal
from lapgan_fast.data.arrays import Hints
from lapgan_fast.study import results, stimuli


def serve(runs: list[Path], data: str | None, out: Path, port: int, trials: int, hints: Hints) -> None:
    import waitress

    from lapgan_fast.study.server import application

    store = stimuli.prepare(out, runs, data, hints)
    server = waitress.create_server(application(store, trials), host="127.0.0.1", port=port, threads=8)
    print(
        f"Open http://127.0.0.1:{server.effective_port}/ in a browser. Ctrl-C stops and writes the report.", flush=True
    )
    server.run()
    report(out)


def report(folder: Path) -> None:
    count = results.write(folder)
    terminal.result(
        f"Wrote {folder / 'report.html'} and answers.csv, from {count} answers" if count else "There are no answers yet"
    )
