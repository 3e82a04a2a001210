"""Lines of styled text, in which nothing is ever read as markup."""

from collections.abc import Iterable
from typing import IO

from rich.console import Console
from rich.text import Text

from lastbit._text import printable


class Styled(list[Text]):
    """`str` gives the lines without their styles."""

    @classmethod
    def of(cls, lines: Iterable[str]) -> "Styled":
        return cls(Text(printable(line)) for line in lines)

    def add(self, *spans: str | tuple[str, str]) -> None:
        """Append one line. A span is text, or text and a style of rich's."""
        pairs = ((span, "") if isinstance(span, str) else span for span in spans)
        self.append(Text.assemble(*((printable(text), style) for text, style in pairs)))

    def add_table(self, table: str) -> None:
        for i, row in enumerate(table.split("\n")):
            self.add((row, "" if i else "bold"))

    def __str__(self) -> str:
        return "\n".join(map(str, self))

    def show(self, file: IO[str]) -> None:
        """Write to `file`, in colour if it is a terminal."""
        console = Console(file=file, force_jupyter=False, soft_wrap=True)
        with console.capture() as captured:
            console.print(*self, sep="\n")
        encoding = console.encoding
        file.write(captured.get().encode(encoding, "backslashreplace").decode(encoding))
        file.flush()
