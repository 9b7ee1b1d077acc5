"""The viewer's web application. A page reads only the rows that it shows."""

import ipaddress
import threading
from collections.abc import Callable, Collection
from typing import Any, Generic, TypeVar
from urllib.parse import urlencode, urlsplit

import numpy as np
from flask import Flask, Response, abort, request
from werkzeug.exceptions import HTTPException

from ..analysis.misses import judge
from ..graph import SceneGraph
from ..utils.errors import InputError
from .index import FIELDS, Index
from .layout import canvas_size
from .pages import ViewerData, render
from .palette import colour_of
from .panels import jpeg, panels, scaled

PAGE, MOST_K = 24, 100
_CARD_BOXES, _SUGGESTIONS = 30, 2000
_SEARCH = (*FIELDS, "id")
_POLICY = (
    "default-src 'none'; img-src 'self' data:; style-src 'self'; script-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
T = TypeVar("T")


class _NotYet(Exception):
    def __init__(self, share: float | None) -> None:
        self.share = share


class _Background(Generic[T]):
    """Work that starts when its result is first asked for, and is then kept."""

    def __init__(self, work: Callable[[Callable[[float], None]], T]) -> None:
        self._work, self._starting = work, threading.Lock()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._share: float | None = None
        self._outcome: T | Exception

    def _run(self) -> None:
        try:
            self._outcome = self._work(lambda share: setattr(self, "_share", share))
        except Exception as error:  # raised again in each request that waits for it
            self._outcome = error

    def get(self) -> T:
        with self._starting:
            if self._thread.ident is None:
                self._thread.start()
        self._thread.join(1)
        if self._thread.is_alive():
            raise _NotYet(self._share)
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome


def _is_ours(host: str, names: Collection[str]) -> bool:
    """A stranger's page can point a name of its own at this machine, but not an address."""
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name in names or bool(ipaddress.ip_address(name))
    except ValueError:
        return False


def _number(key: str, default: float, low: float, high: float) -> float:
    value = request.args.get(key, default, type=float)
    return float(np.clip(value, low, high)) if np.isfinite(value) else default


def _link(path: str, **changes: Any) -> str:
    """With the present search and settings."""
    values = {key: request.args.get(key) for key in (*_SEARCH, "sort", "k", "score")} | changes
    query = urlencode({key: value for key, value in values.items() if value})
    return f"{path}?{query}" if query else path


class _Viewer:
    def __init__(self, subject: ViewerData) -> None:
        self._subject, self._truth, self._runs = subject, subject.truth, subject.runs
        self._index = _Background(lambda report: Index(self._truth, self._runs, report))
        self._analyses = _Background(lambda report: subject.analyses())
        self._most_k = max(MOST_K, subject.metric_set.k)

    def page(self, template: str, status: int = 200, **values: Any) -> Response:
        about = {"name": self._subject.name, "runs": self._runs, "path": request.path}
        return Response(
            render(template, link=_link, **about, **values), status, mimetype="text/html"
        )

    def _k(self) -> int:
        return int(_number("k", self._subject.metric_set.k, 1, self._most_k))

    def _rows(self) -> np.ndarray:
        """Those that the request's search finds, in its order."""
        query = {key: request.args.get(key, "").strip() for key in _SEARCH}
        rows = (
            self._index.get().search(query) if any(query.values()) else np.arange(len(self._truth))
        )
        for key, _, run, worst in self._orders():
            if request.args.get("sort") == key:
                return self._index.get().by_recall(rows, run, self._k(), worst)
        return rows

    def _orders(self) -> list[tuple[str, str, int, bool]]:
        return [
            (f"{end}{number + 1}", f"{end} recall: {run.name}", number, end == "worst")
            for end in ("worst", "best")
            for number, run in enumerate(self._runs)
        ]

    def _graph(self, row: int) -> SceneGraph:
        return self._truth[row] if row < len(self._truth) else abort(404)

    def _card(self, row: int) -> dict[str, Any]:
        try:
            graph = self._truth[row]
            ranks = [judge(graph, run.of(graph), run.limit).ranks for run in self._runs]
        except InputError as error:
            return {"row": row, "problem": str(error)}
        boxes, size = scaled(graph, canvas_size(graph))
        shown = [(box, colour_of(index)) for index, box in enumerate(boxes[:_CARD_BOXES])]
        hits = [int((own < self._k()).sum()) for own in ranks]
        return {"row": row, "graph": graph, "size": size, "boxes": shown, "hits": hits}

    def grid(self) -> Response:
        rows = self._rows()
        pages = max(-(-len(rows) // PAGE), 1)
        page = int(_number("page", 1, 1, pages))
        names = self._truth.vocabulary
        return self.page(
            "grid.html",
            cards=list(map(self._card, rows[(page - 1) * PAGE :][:PAGE].tolist())),
            count=len(rows),
            page=page,
            pages=pages,
            k=self._k(),
            query=request.args,
            orders=self._orders(),
            fields={x: getattr(names, kind)[:_SUGGESTIONS] for x, kind in FIELDS.items()},
        )

    def image(self, row: int) -> Response:
        graph, rows, score = self._graph(row), self._rows(), _number("score", 0, 0, 1)
        if row not in rows:
            rows = np.arange(len(self._truth))
        place = int(np.flatnonzero(rows == row)[0])
        return self.page(
            "image.html",
            image_id=graph.image_id,
            panels=panels(graph, self._runs, self._k(), score),
            picture=f"/picture/{row}" if graph.has_picture else None,
            scored=bool(self._runs) or graph.scores is not None,
            k=self._k(),
            most_k=self._most_k,
            score=score,
            position=f"{place + 1:,} of {len(rows):,}",
            previous=place > 0 and _link(f"/image/{rows[place - 1]}"),
            next=place + 1 < len(rows) and _link(f"/image/{rows[place + 1]}"),
            back=_link("/", page=place // PAGE + 1),
        )

    def picture(self, row: int) -> Response:
        side = 360 if "small" in request.args else 1400
        return Response(jpeg(self._graph(row), side), mimetype="image/jpeg")

    def statistics(self) -> Response:
        return self.page("statistics.html", statistics=self._index.get().statistics())

    def analysis(self) -> Response:
        return self.page("analysis.html", sections=self._analyses.get())


def create_app(subject: ViewerData, host_names: Collection[str] = ()) -> Flask:
    """It answers to localhost, to any address, and to `host_names`."""
    app, viewer = Flask(__name__), _Viewer(subject)
    names = {"localhost", *(name.lower() for name in host_names)}
    for rule, view in {
        "/": viewer.grid,
        "/image/<int:row>": viewer.image,
        "/picture/<int:row>": viewer.picture,
        "/statistics": viewer.statistics,
        "/analysis": viewer.analysis,
    }.items():
        app.add_url_rule(rule, view_func=view)  # type: ignore[arg-type]

    @app.before_request
    def check_host() -> Response | None:
        if _is_ours(request.headers.get("Host", ""), names):
            return None
        return Response("Unknown host name; see --allow-host.\n", 403, mimetype="text/plain")

    @app.after_request
    def confine(response: Response) -> Response:
        response.headers["Content-Security-Policy"] = _POLICY
        response.headers["Cross-Origin-Resource-Policy"] = "same-origin"
        response.headers["X-Content-Type-Options"] = "nosniff"
        return response

    def message(text: object, status: int, **more: Any) -> Response:
        return viewer.page("message.html", status, text=text, **more)

    @app.errorhandler(_NotYet)
    def not_yet(error: _NotYet) -> Response:
        return message("Reading the whole dataset, once…", 202, share=error.share)

    app.register_error_handler(InputError, lambda error: message(error, 422))
    app.register_error_handler(HTTPException, lambda error: message(error.name, error.code))
    return app
