"""Text with styles beside it, so that nothing in it is ever read as markup."""

from typing import IO

from lastbit._text import printable

Span = tuple[str, str]  # text, and a style of rich's


class Styled:
    """Lines of spans. `str` gives them plain."""

    def __init__(self) -> None:
        self._lines: list[list[Span]] = []

    def add(self, *spans: str | Span) -> None:
        """Append one line."""
        pairs = [(span, "") if isinstance(span, str) else span for span in spans]
        self._lines.append([(printable(text), style) for text, style in pairs])

    def add_table(self, table: str) -> None:
        header, *rows = table.split("\n")
        self.add((header, "bold"))
        for row in rows:
            self.add(row)

    def extend(self, other: "Styled") -> None:
        self._lines += other._lines

    def __str__(self) -> str:
        return "\n".join("".join(text for text, _ in line) for line in self._lines)

    def show(self, file: IO[str]) -> None:
        """Write to `file`, in colour if it is a terminal."""
        from rich.console import Console
        from rich.segment import Segment, Segments
        from rich.style import Style

        segments = [
            Segment(text, Style.parse(style))
            for line in self._lines
            for text, style in (*line, ("\n", ""))
        ]
        console = Console(file=file, force_jupyter=False)
        with console.capture() as captured:
            console.print(Segments(segments), crop=False)
        encoding = console.encoding
        file.write(captured.get().encode(encoding, "backslashreplace").decode(encoding))
        file.flush()
