"""What the served pages and the report have in common."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jinja2

from ..analysis.comparison import compare
from ..analysis.error_sources import analyze
from ..analysis.tables import Table
from ..dataset import SceneGraphDataset
from ..datasets.runs import Run, one_mode
from ..metrics.comparison import MetricSet

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
# A heading, and its tables, each with its plot as a data URL if it has one.
Section = tuple[str, list[tuple[Table, str | None]]]


@dataclass
class ViewerData:
    """What is looked at. `models` has each model's files, in the order of MODES."""

    name: str
    metric_set: MetricSet
    models: list[list[Run]]
    train: Sequence[SceneGraphDataset] = ()

    @property
    def truth(self) -> SceneGraphDataset:
        return self.metric_set.truth

    @property
    def runs(self) -> list[Run]:
        return one_mode(self.models)

    def analyses(self) -> list[Section]:
        if not self.models:
            return []
        sections = [("Scores", compare(self.metric_set, self.models))]
        sections += [(x[0].name, analyze(self.metric_set, x, self.train)) for x in self.models]
        return [(title, list(map(_with_plot, own))) for title, own in sections]


def _with_plot(table: Table) -> tuple[Table, str | None]:
    from .plots import PLOTS, plot_table  # Matplotlib is slow to import

    return table, data_url("png", plot_table(table)) if table.key in PLOTS else None


def data_url(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def render(template: str, **values: Any) -> bytes:
    return TEMPLATES.get_template(template).render(values).encode(errors="replace")
