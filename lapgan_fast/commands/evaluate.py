"""`lapgan-fast evaluate`: score runs and sets of samples, and print or write the report."""

import json
from pathlib import Path
from typing import Any

from lapgan_fast import files, outputs
from lapgan_fast.evaluation import comparison, lineup, report
from lapgan_fast.evaluation.explanation import explain


def evaluate(sources: list[str], data: str | None, as_json: bool, html: Path | None, **options: Any) -> None:
    """Print the report or the scores, and write the page `html` if given. The `options` are those of `lf.evaluate`."""
    if html is not None:
        run_folders = [folder for folder in map(lineup.run_folder, sources) if folder]
        outputs.check(html, inputs=[data, options["encoder"], *sources], run_folders=run_folders)
        html.parent.mkdir(parents=True, exist_ok=True)
    result = comparison.evaluate(sources, data, all_ranks=True, **options)
    if result is None:  # Under torchrun, only the first rank reports.
        return
    parts = explain(result)
    if as_json:
        print(json.dumps(result.scores, indent=1))
    else:
        report.print_parts(parts)
    if html is not None:
        files.write_text(html, report.page("Evaluation", parts))
