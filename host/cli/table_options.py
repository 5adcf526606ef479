"""The options of the commands that read a table with a row for each sample. `read_table` explains each."""

from __future__ import annotations

from typing import Annotated, Any

from typer import Option


def table_option(help_text: str, **settings: Any) -> Any:
    """Return an option that the help lists among those for tables."""
    return Option(help=help_text, rich_help_panel="Tables", **settings)


Keep = Annotated[list[str] | None, table_option("A column to carry along unread. Repeatable.")]
Use = Annotated[list[str] | None, table_option("A column to use as input, though it looks like an ID. Repeatable.")]
Category = Annotated[list[str] | None, table_option("A column whose numbers are categories. Repeatable.")]
Decimal = Annotated[str | None, table_option("The decimal mark, if the numbers do not show it.")]
Dates = Annotated[str | None, table_option("dmy or mdy, if the dates do not show which comes first.")]
Header = Annotated[bool | None, table_option("Whether the first row names the columns. By default, its cells decide.")]
Encoding = Annotated[str | None, table_option("The text's encoding, if not UTF-8, such as cp1252.")]
Sheet = Annotated[str | None, table_option("The workbook's sheet. Default: the first.")]
