"""One of the paper's TSV files: rows of tab-separated columns, the first being the image key."""

from functools import cached_property
from pathlib import Path

from ...utils.errors import InputError, brief, located
from ...utils.files import decode_text
from ..text.lines import LineFile


class Table:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lines = LineFile(path)
        self._last_key = (-1, "")  # reading one image asks for it several times

    def __len__(self) -> int:
        return len(self._lines)

    def place(self, row: int) -> str:
        return self._lines.place(row)

    def key(self, row: int) -> str:
        last = self._last_key
        if last[0] == row:
            return last[1]
        head = self._lines.head(row, 256)  # an image row is long, and its key is not
        return self._remember(
            row, (head if b"\t" in head else self._lines[row]).partition(b"\t")[0]
        )

    def _remember(self, row: int, key: bytes) -> str:
        try:
            text = key.decode().strip()
        except UnicodeDecodeError:
            raise InputError(f"{self.place(row)}: save the file as UTF-8") from None
        self._last_key = row, text
        return text

    def columns(self, row: int) -> list[bytes]:
        """The columns after the key; at least one."""
        key, tab, rest = self._lines[row].partition(b"\t")
        self._remember(row, key)
        if not tab:
            raise InputError(f"{self.place(row)}: expected a key, a tab and a value")
        # split() walks a long row byte by byte, where `in` leaps.
        return [column.strip() for column in (rest.split(b"\t") if b"\t" in rest else [rest])]

    def starts_with_json(self) -> bool:
        return self._lines[0].rpartition(b"\t")[2].lstrip().startswith((b"[", b"{"))

    @cached_property
    def _rows(self) -> dict[str, int]:
        return {self.key(row): row for row in reversed(range(len(self)))}

    def row_matching(self, lead: "Table", row: int) -> int:
        """Our row for the image in `row` of another file of the dataset.

        The format aligns files by row number, but a file that was sorted or filtered on its own
        would then pair labels with the wrong image. So keys decide wherever the two share any.
        """
        if lead is self:
            return row
        key = lead.key(row)
        if row < len(self) and self.key(row) == key:
            return row
        if key in self._rows:
            return self._rows[key]
        if len(self) == len(lead) and self._shares_no_key(lead):
            return row
        raise InputError(f"{self.path} has no row for the key {key!r} of {lead.place(row)}")

    def _shares_no_key(self, lead: "Table") -> bool:
        if lead.path not in self._foreign:
            self._foreign[lead.path] = self._rows.keys().isdisjoint(lead._rows)
        return self._foreign[lead.path]

    @cached_property
    def _foreign(self) -> dict[Path, bool]:
        return {}


class CompositeTable(Table):
    """Rows picked from several TSVs: `files` lists them, and `sequence` picks from them."""

    def __init__(self, files: Path, sequence: Path, root: Path) -> None:
        self.path = sequence
        listed = LineFile(files)
        with located(files):
            self._names = [decode_text(listed[row]).strip() for row in range(len(listed))]
        self._sources = [Table(root / name) for name in self._names]
        picks = LineFile(sequence)
        self._picks = []
        for index in range(len(picks)):
            with located(picks.place(index)):
                source, _, row = picks[index].partition(b"\t")
                number = row_number(source, len(self._sources), "files")
                self._picks.append((number, row_number(row, len(self._sources[number]), "rows")))

    def __len__(self) -> int:
        return len(self._picks)

    def place(self, row: int) -> str:
        source, row = self._picks[row]
        return self._sources[source].place(row)

    def key(self, row: int) -> str:
        source, row = self._picks[row]
        return f"{self._names[source]}_{self._sources[source].key(row)}"

    def columns(self, row: int) -> list[bytes]:
        source, row = self._picks[row]
        return self._sources[source].columns(row)


def check_same_length(a: Table, b: Table) -> None:
    if len(a) != len(b):
        raise InputError(f"{a.path} has {len(a)} rows and {b.path} {len(b)}; one was cut short")


def row_number(text: bytes, count: int, of_what: str) -> int:
    """A 0-based number from a linelist or a sequence file, below `count`."""
    text = text.partition(b"\t")[0].strip()
    if not (text.isdigit() and len(text) < 19 and int(text) < count):
        found = brief(text.decode(errors="replace"))
        raise InputError(f"{found} is not a number from 0 to {count - 1} ({count} {of_what})")
    return int(text)
