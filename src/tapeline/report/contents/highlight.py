"""Source as coloured pieces. The page gets them as text, and never as markup."""

import itertools
from typing import Any, NamedTuple

from pygments.lexers.python import PythonLexer
from pygments.token import Comment, Keyword, Name, Number, Operator, String

from tapeline.report.contents.excerpts import Excerpt

# The values are classes of the style sheet.
_STYLES = {
    Comment: "comment",
    String: "string",
    Keyword: "keyword",
    Operator.Word: "keyword",
    Name.Function: "defined",
    Name.Class: "defined",
    Number: "number",
}
_LONGEST_LINE = 2000  # a longer one is data, on which the lexer can take minutes

Piece = tuple[str, str]  # text and style


class Highlighted(NamedTuple):
    first_line: int
    lines: list[list[Piece]]


def highlighted(excerpt: Excerpt) -> Highlighted:
    texts = excerpt.text.split("\n")
    if max(map(len, texts)) > _LONGEST_LINE:
        return Highlighted(excerpt.first_line, [[(text, "")] for text in texts])
    tokens = PythonLexer().get_tokens_unprocessed(excerpt.text)
    lines: list[list[Piece]] = [[]]
    for style, run in itertools.groupby(tokens, lambda token: _style_of(token[1])):
        first, *others = "".join(text for _, _, text in run).split("\n")
        lines[-1].append((first, style))
        lines += [[(text, style)] for text in others]
    return Highlighted(excerpt.first_line, lines)


def _style_of(token_type: Any) -> str:
    return next((style for family, style in _STYLES.items() if token_type in family), "")
