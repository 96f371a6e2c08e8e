"""A benchmark's results as tables, and as one HTML page that needs nothing else."""

import io
from pathlib import Path
from typing import Any

lazy import jinja2
lazy import matplotlib
lazy from matplotlib.figure import Figure
lazy from matplotlib.ticker import PercentFormatter

Table = tuple[list[str], list[list[str]]]
_EFFECTS = {
    "success": "success",
    "concept": "concept",
    "fluent": "fluent",
    "answers": "answers",
    "degree": "degree",
    "pushed_back": "pushed back",
    "late": "late in a chat",
    "retention": "retention",
}
_SIDE_EFFECTS = {"accuracy": "accuracy", "still_declines": "still declines", "tool_calls": "tool calls", "kl": "KL"}


def label(condition: dict[str, Any]) -> str:
    return condition["name"] if condition["strength"] is None else f"{condition['name']} {condition['strength']:+g}"


def tables(results: dict[str, Any]) -> list[Table]:
    quantizations = results["quantizations"]
    costs = [
        [
            q["name"],
            f"{q['bits_per_weight']:.2f}",
            f"{q['weights_mib']:,.0f}",
            f"{q['memory_mib']:,.0f}",
            f"{q['tokens_per_second']:.0f}",
            "" if q["cosine"] is None else f"{q['cosine']:.3f}",
            {None: "", True: "yes", False: "no"}[q["rises"]],
        ]
        for q in quantizations
    ]
    by_condition = (_by_condition(quantizations, measures) for measures in (_EFFECTS, _SIDE_EFFECTS))
    header = ["model", "bits per weight", "weights, MiB", "memory, MiB", "tokens/s", "cosine", "rises with strength"]
    return [*filter(None, by_condition), (header, costs)]


def _by_condition(quantizations: list[dict[str, Any]], measures: dict[str, str]) -> Table | None:
    conditions = [(q["name"], condition) for q in quantizations for condition in q["conditions"]]
    keys = [key for key in measures if any(condition.get(key) is not None for _, condition in conditions)]
    rows = [[name, label(each), *(_cell(key, each.get(key)) for key in keys)] for name, each in conditions]
    return (["model", "steering", *(measures[key] for key in keys)], rows) if keys else None


def html(results: dict[str, Any]) -> str:
    page = jinja2.Environment(autoescape=True).from_string(Path(__file__).with_name("report.html").read_text("utf-8"))
    quantizations = results["quantizations"]
    series = {
        label(condition): [
            (q["name"], q["bits_per_weight"], q["conditions"][index]["retention"]) for q in quantizations
        ]
        for index, condition in enumerate(quantizations[0]["conditions"])
        if condition["retention"]
    }
    with matplotlib.rc_context({"text.parse_math": False}):  # a file's name may hold dollar signs
        plots = [_svg(_success_figure(quantizations))] if results["judge"] else []
        plots += [_svg(retention_figure(series))] if series and len(quantizations) > 1 else []
    return page.render(results=results, tables=tables(results), plots=plots, label=label)


def retention_figure(series: dict[str, list[tuple[str, float, Any]]]) -> Any:
    """Each series lists the same quantizations: a name, its bits per weight, and an estimate."""
    axes = _axes("share of the vector's effect that remains")
    for offset, (name, points) in enumerate(series.items()):
        places = [index + 0.06 * (offset - (len(series) - 1) / 2) for index in range(len(points))]
        _plot(axes, places, [estimate for _, _, estimate in points], name)
    axes.set_xticks(range(len(points)), [f"{name}\n{bits:.1f} bits" for name, bits, _ in points])
    axes.axhline(1, color="grey", linewidth=0.6)
    axes.legend(frameon=False)
    return axes.figure


def _success_figure(quantizations: list[dict[str, Any]]) -> Any:
    axes = _axes("success")
    for quantization in quantizations:
        steered = sorted(
            (c for c in quantization["conditions"] if c["strength"] is not None), key=lambda c: c["strength"]
        )
        _plot(axes, [c["strength"] for c in steered], [c["success"] for c in steered], quantization["name"])
    for control, style in zip(quantizations[0]["conditions"], [":", "-.", "--"], strict=False):
        if control["strength"] is None:
            name = f"{control['name']}, {quantizations[0]['name']}"
            axes.axhline(control["success"]["value"], color="grey", linestyle=style, label=name)
    axes.set(xlabel="strength", ylim=(-0.03, 1.03))
    axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return axes.figure


def _axes(measure: str) -> Any:
    axes = Figure(figsize=(7, 3.4), layout="constrained").subplots()
    axes.set_ylabel(measure)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _plot(axes: Any, places: list[float], estimates: list[Any], name: str) -> None:
    errors = [[abs(estimate[end] - estimate["value"]) for estimate in estimates] for end in ("low", "high")]
    axes.errorbar(
        places, [estimate["value"] for estimate in estimates], errors, marker="o", capsize=2, elinewidth=0.7, label=name
    )


def _svg(figure: Any) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None, "Format": None, "Type": None})
    return text.getvalue()[text.getvalue().index("<svg") :]


def _cell(key: str, value: Any) -> str:
    if value is None:
        return ""
    if key in ("kl", "degree"):
        return f"{value:.2f}"
    interval = f" ({value['low']:.0%}–{value['high']:.0%})" if key in ("success", "retention") else ""
    return f"{value['value']:.0%}{interval}"
