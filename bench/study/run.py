"""Softmax against MC dropout on five text sets and two models, and six regression sets.

python bench/study/run.py DATA

Run it again to go on from where it stopped. docs/dev/study.md describes it.
"""

import argparse
import json
import warnings
from pathlib import Path

import regression
from text import SMOKE, Caps, study_pair
from text_data import DATA_SETS
from text_plots import draw_plots
from text_tables import tables

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, default=Path("build/study"), help="models and steps")
    parser.add_argument("--results", type=Path, default=Path("bench/results/study"))
    parser.add_argument("--only", nargs="+", choices=[*DATA_SETS, "regression"])
    parser.add_argument("--models", nargs="+", choices=["cnn", "transformer"])
    parser.add_argument("--transformer", default=MINILM, help="a hub id or a folder")
    parser.add_argument("--untimed", action="store_true", help="leave the latency for a later run")
    parser.add_argument("--smoke", action="store_true", help="a few rows, to check the scripts")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", ".* texts were cut")  # on purpose: see the caps
    parts = arguments.only or [*DATA_SETS, "regression"]
    work = arguments.work / "smoke" if arguments.smoke else arguments.work
    results = work / "results" if arguments.smoke else arguments.results
    results.mkdir(parents=True, exist_ok=True)

    caps, pairs = SMOKE if arguments.smoke else Caps(), {}
    for name in (name for name in DATA_SETS if name in parts):
        for kind in arguments.models or ["cnn", "transformer"]:
            transformer = arguments.transformer if kind == "transformer" else None
            model = Path(transformer).name if transformer else "CNN"
            pairs[f"{name}, {model}"] = study_pair(
                arguments.data,
                name,
                transformer,
                work / f"{name}-{model}",
                caps,
                not arguments.untimed,
            )
    if pairs:
        rounded = json.loads(json.dumps(pairs), parse_float=lambda text: round(float(text), 5))
        lines = [f"{json.dumps(name)}: {json.dumps(each)}" for name, each in rounded.items()]
        (results / "text.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
        (results / "text.md").write_text(tables(rounded))
        draw_plots(rounded, results)
        print(f"Wrote the text tables and plots to {results}")
    if "regression" in parts:
        regression.run(arguments.data, work, results, arguments.smoke)


if __name__ == "__main__":
    main()
