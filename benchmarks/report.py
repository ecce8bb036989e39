"""The race's results as a table and a chart."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.models import HUB_MODELS
from benchmarks.runners import WORKS
from benchmarks.shapes import SHAPES

DOCS = Path(__file__).parent.parent / "docs"
PEERS = {"ik_llama.cpp": "ik_llama.cpp", "llama.cpp": "llama.cpp", "openvino": "OpenVINO GenAI"}
ENGINES = {"tokenloom": "Tokenloom"} | PEERS
_COLOURS = ("#0b6e99", "#c2452d", "#e69f00", "#999999")
_MODELS = ("1.7B", "1B", "360M", "135M", *SHAPES)


@dataclass(frozen=True)
class Row:
    work: str
    model: str
    kind: str
    rates: dict[str, float]
    share: float | None


def _rows(results: dict[str, Any]) -> list[Row]:
    runs, limits, rows = results["runs"], results["runs"]["limits"]["rates"], []
    files = dict.fromkeys(tuple(key.split("/")[1:]) for key in runs if "/" in key)
    for work in WORKS:
        for model, kind in sorted(files, key=lambda file: (_MODELS.index(file[0]), file[1] == "BF16", file[1])):
            each = {engine: runs.get(f"{engine}/{model}/{kind}", {"rates": {}}) for engine in ENGINES}
            rates = {engine: run["rates"][work] for engine, run in each.items() if work in run["rates"]}
            share = None
            if "tokenloom" in rates and work == "prefill":
                limit = limits["floats" if kind in ("BF16", "FP8") else "integers"]
                share = rates["tokenloom"] * results["work"][model] / limit
            elif "tokenloom" in rates and work == "decode":
                share = rates["tokenloom"] * each["tokenloom"]["decode_bytes"] / limits["bandwidth"]
            if rates:
                rows.append(Row(work, model, kind, rates, share))
    return rows


def _first(results: dict[str, Any], field: str, engine: str = "") -> str | None:
    return next((run[field] for key, run in results["runs"].items() if key.startswith(engine) and run.get(field)), None)


def _machine(results: dict[str, Any]) -> str:
    return ", ".join(filter(None, [_first(results, "cpu"), f"{results['threads']} threads"]))


def _line(row: Row) -> str:
    def rate(engine: str) -> str:
        value = row.rates.get(engine)
        return "" if value is None else f"{value:.{1 if value < 100 else 0}f}"

    fastest = max(row.rates.get(peer, 0) for peer in PEERS)
    ratio = f"**{row.rates['tokenloom'] / fastest:.2f}**" if fastest and "tokenloom" in row.rates else ""
    share = "" if row.share is None else f"{row.share:.0%}"
    return f"| {' | '.join([f'{row.model} {row.kind}', rate('tokenloom'), share, *map(rate, PEERS), ratio])} |"


def _step_lines(key: str, rates: dict[str, float]) -> list[str]:
    seconds = [int(count) / rate for count, rate in rates.items()]
    return [
        "",
        f"| Tokens in a step of {' '.join(key.split('/')[1:])} | {' | '.join(rates)} |",
        "| --- |" + " ---: |" * len(rates),
        f"| Milliseconds | {' | '.join(f'{each * 1e3:.1f}' for each in seconds)} |",
        f"| Over a step of 1 | {' | '.join(f'{each / seconds[0]:.2f}' for each in seconds)} |",
    ]


def table(results: dict[str, Any]) -> str:
    limits, rows = results["runs"]["limits"]["rates"], _rows(results)
    versions = [
        f"{name} {version}" for engine, name in ENGINES.items() if (version := _first(results, "version", engine))
    ]
    lines = [
        f"{_machine(results)}: {limits['bandwidth'] / 1e9:.1f} GB/s, "
        f"and {limits['integers'] / 1e9:.0f} G int8 or {limits['floats'] / 1e9:.0f} G float32 multiply-adds a second."
    ]
    if rows:
        lines += [
            f"{', '.join(versions)}.",
            "",
            "| Tokens a second | Tokenloom | Of the limit | ik_llama.cpp | llama.cpp | OpenVINO | Over the fastest |",
            "| --- |" + " ---: |" * 6,
        ]
    for work in dict.fromkeys(row.work for row in rows):
        lines += [f"| **{WORKS[work].title}** |" + " |" * 6, *(_line(row) for row in rows if row.work == work)]
    for key, run in results["runs"].items():
        if key.startswith("steps/") and run["rates"]:
            lines += _step_lines(key, run["rates"])
    return "\n".join(lines)


def chart(results: dict[str, Any], path: Path) -> None:
    """Draws the largest model that ran."""
    import matplotlib
    from matplotlib.figure import Figure

    rows = _rows(results)
    rows = [row for row in rows if row.model == min((row.model for row in rows), key=_MODELS.index)]
    if not rows:
        return
    works = list(dict.fromkeys(row.work for row in rows))
    groups = [[row for row in rows if row.work == work] for work in works]
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    panels = figure.subplots(1, len(works), width_ratios=[len(group) + 0.2 for group in groups], squeeze=False)[0]
    for axes, work, group in zip(panels, works, groups, strict=True):
        for index, (engine, colour) in enumerate(zip(ENGINES, _COLOURS, strict=True)):
            places = {
                at + 0.22 * (index - 1.5): row.rates[engine] for at, row in enumerate(group) if engine in row.rates
            }
            bars = axes.bar(list(places), list(places.values()), 0.2, color=colour, label=ENGINES[engine])
            axes.bar_label(bars, fmt="%.0f", fontsize=7)
        axes.set_xticks(range(len(group)), [row.kind for row in group])
        axes.set_title(WORKS[work].title, fontsize=11)
        axes.set_yticks([])
        axes.spines[["top", "left", "right"]].set_visible(False)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    name = HUB_MODELS.get(rows[0].model, rows[0].model).rpartition("/")[2]
    figure.suptitle(f"Tokens a second: {name}, {_machine(results)}")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tokenloom"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def publish(races: list[dict[str, Any]], write: bool) -> None:
    text = "\n\nWith every engine capped at AVX2:\n\n".join(map(table, races))
    print(text)
    if write:
        page = DOCS / "performance.md"
        marked = f"<!-- race -->\n{text}\n<!-- end -->"
        page.write_text(re.sub("<!-- race -->.*?<!-- end -->", lambda _: marked, page.read_text(), flags=re.DOTALL))
        chart(races[0], DOCS / "speed.svg")
