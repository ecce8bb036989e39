"""The race's results as a table and a chart."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.runners import WORKS

DOCS = Path(__file__).parent.parent / "docs"
ENGINES = {"tokenloom": "Tokenloom", "llama.cpp": "llama.cpp", "openvino": "OpenVINO GenAI"}


@dataclass(frozen=True)
class Row:
    work: str
    model: str
    kind: str
    variant: str | None  # what Tokenloom ran, if not the peers' file
    rates: dict[str, float]
    share: float | None


def _rows(results: dict[str, Any]) -> list[Row]:
    runs, limits, rows = results["runs"], results["runs"]["limits"]["rates"], []
    for work in WORKS:
        for key, run in runs.items():
            if not key.startswith("tokenloom/") or work not in run["rates"]:
                continue
            _, model, kind, *variant = key.split("/")
            keys = {engine: f"{engine}/{model}/{kind}" for engine in ENGINES}
            keys |= {"tokenloom": key, "transformers": f"transformers/{model}"}
            rates = {
                name: runs[at]["rates"][work] for name, at in keys.items() if at in runs and work in runs[at]["rates"]
            }
            shares = {
                "prefill": results["work"][model] / limits["floats" if kind == "BF16" else "integers"],
                "decode": run["decode_bytes"] / limits["bandwidth"],
            }
            share = shares[work] * rates["tokenloom"] if work in shares else None
            rows.append(Row(work, model, kind, variant[0] if variant else None, rates, share))
    return rows


def _first(results: dict[str, Any], engine: str, field: str) -> str | None:
    return next((run[field] for key, run in results["runs"].items() if key.startswith(f"{engine}/")), None)


def _line(row: Row) -> str:
    def rate(engine: str) -> str:
        value = row.rates.get(engine)
        return "" if value is None else f"{value:.{1 if value < 100 else 0}f}"

    def ratio(engine: str) -> str:
        return f"**{row.rates['tokenloom'] / row.rates[engine]:.2f}**" if engine in row.rates else ""

    name = f"{row.model} {f'`{row.variant}` against ' if row.variant else ''}{row.kind}"
    cells = [name, rate("tokenloom"), "" if row.share is None else f"{row.share:.0%}"]
    cells += [rate("llama.cpp"), ratio("llama.cpp"), rate("openvino"), ratio("openvino"), rate("transformers")]
    return f"| {' | '.join(cells)} |"


def table(results: dict[str, Any]) -> str:
    limits, rows = results["runs"]["limits"]["rates"], _rows(results)
    names = ENGINES | {"transformers": "transformers"}
    versions = [
        f"{name} {version}" for engine, name in names.items() if (version := _first(results, engine, "version"))
    ]
    lines = [
        f"{_first(results, 'llama.cpp', 'cpu')}, {results['threads']} threads: {limits['bandwidth'] / 1e9:.1f} GB/s, "
        f"and {limits['integers'] / 1e9:.0f} G int8 or {limits['floats'] / 1e9:.0f} G float32 multiply-adds a second.",
        f"{', '.join(versions)}.",
        "",
        "| Tokens a second | Tokenloom | Of the limit | llama.cpp | Ratio | OpenVINO | Ratio | transformers |",
        "| --- |" + " ---: |" * 7,
    ]
    for work in dict.fromkeys(row.work for row in rows):
        lines += [f"| **{WORKS[work]}** |" + " |" * 7, *(_line(row) for row in rows if row.work == work)]
    return "\n".join(lines)


def chart(results: dict[str, Any], path: Path) -> None:
    """The 1B model's GGUF files, or the largest model's that ran."""
    import matplotlib
    from matplotlib.figure import Figure

    rows = [row for row in _rows(results) if not row.variant and "deep" not in row.work]
    rows = [row for row in rows if row.model == rows[0].model]
    works = list(dict.fromkeys(row.work for row in rows))
    groups = [[row for row in rows if row.work == work] for work in works]
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    panels = figure.subplots(1, len(works), width_ratios=[len(group) + 0.2 for group in groups], squeeze=False)[0]
    for axes, work, group in zip(panels, works, groups, strict=True):
        for index, (engine, colour) in enumerate(zip(ENGINES, ("#0b6e99", "#e69f00", "#999999"), strict=True)):
            places = {at + 0.28 * (index - 1): row.rates[engine] for at, row in enumerate(group) if engine in row.rates}
            bars = axes.bar(list(places), list(places.values()), 0.26, color=colour, label=ENGINES[engine])
            axes.bar_label(bars, fmt="%.0f", fontsize=7)
        axes.set_xticks(range(len(group)), [row.kind for row in group])
        axes.set_title(WORKS[work], fontsize=11)
        axes.set_yticks([])
        axes.spines[["top", "left", "right"]].set_visible(False)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(
        f"Tokens a second: {rows[0].model}, {results['threads']} threads, {_first(results, 'llama.cpp', 'cpu')}"
    )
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
