"""Replaces the secrets in source with ***, and keeps every line where it was.

It scans tokens and does not parse, so it also reads half a file, another Python's syntax, and the
code that comments and strings hold. The recorder stores source on threads that cannot run Python,
so native/python/masking.cpp has the same scanner. It takes its words from here, and
tests/record/test_masking.py holds the two to the same results.
"""

import functools
import re
from dataclasses import dataclass
from enum import IntEnum

MASK = "***"


class Word(IntEnum):
    SECRET = 0
    SECRET_ENDING = 1  # also at the end of a longer word: PGPASSWORD
    AMBIGUOUS = 2  # a secret, unless it follows a qualifier
    QUALIFIER = 3  # pad_token, sort_key
    DESCRIPTOR = 4  # after a secret, makes the name that of something else: token_file
    LOOKUP = 5  # a function whose first string says what to get, or how
    KEYWORD = 6  # a bracket after one of these is no call or subscript


WORDS = {
    kind: frozenset(words.split())
    for kind, words in {
        Word.SECRET: "accesskeys accesstokens apikeys apitokens auth authorization authtokens "
        "bearer cookie credential credentials creds login passcode passphrase passwords "
        "privatekeys pw pwd secretkeys secrets",
        Word.SECRET_ENDING: "accesskey accesstoken apikey apitoken authkey authtoken hftoken "
        "passwd password privatekey secret secretkey",
        Word.AMBIGUOUS: "key pass token",
        Word.QUALIFIER: "audio backward bos cache cls dict end eos eot first forward image input "
        "label last mask metric next output pad padding past per sep sort special start "
        "state stop target text unk video",
        Word.DESCRIPTOR: "classification column count dim dir embedding field file filename ids "
        "index layer len length mask name names path pattern prefix proj size states suffix to "
        "type",
        Word.LOOKUP: "attrgetter einsum endswith get getattr getenv itemgetter open pop "
        "removeprefix removesuffix replace rsplit split startswith strip to",
        Word.KEYWORD: "and else if in not or return yield",
    }.items()
}

_DEEPEST_TEXT = 3  # a string, in a string, in a comment
_LETTER = r"[^\x00-/:-@\[-^`{-\x7f]"
_SHARED_TOKENS = r"""|(?P<quote>"{3}|'{3}|["'])|(?P<newline>[\r\n])|(?P<sign>[=!<>:+]=|[^ \t\f])"""
_CODE_TOKEN = re.compile(
    r"(?P<blank>\\\r?\n|\\)|(?P<comment>#[^\r\n]*+(?:[ \t\r\n]++#[^\r\n]*+)*+)"
    rf"|(?P<word>{_LETTER}+){_SHARED_TOKENS}"
)
_TEXT_TOKEN = re.compile(
    rf"(?P<blank>\\\r?\n|\\[nrt]?|#)|(?P<word>(?:{_LETTER}|-)++){_SHARED_TOKENS}"
)
_BODIES = {
    **{q: re.compile(rf"(?:[^{q}\\\r\n]++|\\\r\n|\\.?)*+", re.S) for q in "\"'"},
    **{q * 3: re.compile(rf"(?:[^{q}\\]++|\\.?|{q}(?!{q}{q}))*+", re.S) for q in "\"'"},
}
_ESCAPED_BODY = re.compile(r"""[^"'\\\r\n]*""")
_PREFIX = re.compile("[bfrtuBFRTU]{1,2}")
_NAME = re.compile(r"[\w.-]{1,80}", re.ASCII)
_PARTS = re.compile("[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_COMPARED_NAME = re.compile(r"[ \t]*+[=!]=[ \t]*+([\w.]+)", re.ASCII)
_BARE = r"""((?![={])[^ \t\r\n&;,"'\\()\[\]]++)"""
_BARE_SETTING = re.compile(rf"={_BARE}|[ \t]*+[=:][ \t]++{_BARE}(?=[\r\n]|\Z)")
_BARE_ARGUMENT = re.compile(rf"[= ](?!-){_BARE}")
_URL = re.compile(r"""://((?:(?!://)[^ \t\r\n"'])*+)""")
_CREDENTIALS = re.compile(r"[^/]+(?=@)|[^/:]*+:(?![0-9]*+/)[^@]*+(?=@)")
_SECRET_WORD = re.compile(
    "|".join(sorted(WORDS[Word.SECRET] | WORDS[Word.SECRET_ENDING] | WORDS[Word.AMBIGUOUS]))
)
_ENDINGS = tuple(WORDS[Word.SECRET_ENDING])


def mask_source(text: str) -> str:
    return _masked(text, 0)


def mask_text(text: str) -> str:
    """For a message or a setting, where a secret needs no quotes: `--token abc`, `key=abc`."""
    return _masked(text, 1)


@functools.lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    is_secret, previous = False, ""
    for word in map(str.lower, _PARTS.findall(name)):
        if word in WORDS[Word.DESCRIPTOR]:
            is_secret = False
        elif word in WORDS[Word.AMBIGUOUS]:
            is_secret |= previous not in WORDS[Word.QUALIFIER]
        else:
            is_secret |= word.endswith(_ENDINGS) or word in WORDS[Word.SECRET]
            is_secret |= previous + word in WORDS[Word.SECRET]
        previous = word
    return is_secret


def _masked(text: str, depth: int) -> str:
    return _scanned(_URL.sub(_without_credentials, text), depth)


def _without_credentials(url: re.Match[str]) -> str:
    found = _CREDENTIALS.match(url[1])
    return f"://{MASK}{url[1][found.end() :]}" if found else url[0]


def _scanned(text: str, depth: int) -> str:
    if depth > _DEEPEST_TEXT or not _SECRET_WORD.search(text.lower()):
        return text
    return _Scanner(text, depth).run()


def _blanked(body: str) -> str:
    """Keeps what makes each further line a part of the same string, or of the same comment."""

    def blank(line: re.Match[str]) -> str:
        rest = line[0].lstrip(" \t#") if line.start() else line[0]
        is_continued = rest.endswith("\\") and line.end() < len(body)
        return line[0].removesuffix(rest) + MASK + "\\" * is_continued if rest else line[0]

    return re.sub(r"[^\r\n]+", blank, body)


@dataclass(slots=True)
class _Scope:
    """A statement, or the inside of a bracket."""

    is_secret: bool = False  # all of it is given to a secret's name
    is_call: bool = False
    spares_string: bool = False  # the next one
    in_value: bool = False  # of a secret's name
    lists_secret: bool = False  # as in `password, user =` and `("--token", default=`


@dataclass(slots=True)
class _Previous:
    """What the last token means for the next."""

    word: str = ""
    is_operand: bool = False
    secret_name: str = ""
    is_quoted: bool = False
    expects_value: bool = False  # as after `getenv("KEY",`

    @property
    def is_everyday(self) -> bool:
        """Programs loop over these two, and list them."""
        return self.secret_name in ("key", "token")


class _Scanner:
    def __init__(self, text: str, depth: int) -> None:
        self._text, self._depth = text, depth
        self._at = self._copied = 0
        self._pieces: list[str] = []
        self._scopes = [_Scope()]
        self._previous = _Previous()

    def run(self) -> str:
        tokens = _TEXT_TOKEN if self._depth else _CODE_TOKEN
        while token := tokens.search(self._text, self._at):
            self._at = token.end()
            match token.lastgroup:
                case "word":
                    self._word(token[0])
                case "sign":
                    self._sign(token[0])
                case "quote":
                    self._string(token[0])
                case "comment":
                    self._replace(*token.span(), _scanned(token[0], 1))
                case "newline" if len(self._scopes) == 1:
                    self._sign(";")
        return "".join([*self._pieces, self._text[self._copied :]])

    def _replace(self, start: int, end: int, text: str) -> None:
        self._pieces += self._text[self._copied : start], text
        self._copied = self._at = end

    def _word(self, word: str) -> None:
        scope = self._scopes[-1]
        if self._text.startswith(("'", '"'), self._at):
            if _PREFIX.fullmatch(word):
                return
            if self._depth and self._text[self._at] == "'":  # an apostrophe
                self._at += 1
        if self._previous.secret_name:
            scope.in_value |= word == "or" or (word == "in" and not self._previous.is_everyday)
        is_secret = is_secret_name(word) or (scope.lists_secret and word in ("default", "value"))
        self._previous = _Previous(word, word not in WORDS[Word.KEYWORD], word * is_secret)
        if is_secret and self._depth:
            takes_argument = word.startswith("--") or word == "Bearer"
            pattern = _BARE_ARGUMENT if takes_argument else _BARE_SETTING
            if value := pattern.match(self._text, self._at):
                self._replace(*value.span(value.lastindex or 0), MASK)
                scope.in_value = True

    def _sign(self, sign: str) -> None:
        scope, previous, following = self._scopes[-1], self._previous, _Previous()
        is_statement = len(self._scopes) == 1
        if sign in ("(", "[", "{"):
            is_call = sign == "(" and previous.is_operand
            is_secret = scope.is_secret or scope.in_value
            is_secret |= is_call and bool(previous.secret_name)
            is_lookup = is_call and previous.word in WORDS[Word.LOOKUP]
            is_subscript = sign == "[" and previous.is_operand
            self._scopes.append(_Scope(is_secret and not is_subscript, is_call, is_lookup))
        elif sign in (")", "]", "}"):
            if not is_statement:
                self._scopes.pop()
            following = previous if previous.is_quoted else _Previous(is_operand=True)
        elif sign == "," and is_statement:
            scope.lists_secret |= bool(previous.secret_name)
        elif sign == ",":
            following.expects_value = previous.is_quoted and (
                scope.is_call or not previous.is_everyday
            )
            scope.lists_secret |= following.expects_value
            scope.in_value = scope.spares_string = False
        elif sign == ";" and is_statement:
            self._scopes[0] = _Scope()
        elif sign in ("=", ":", "==", "!=", ":=", "+="):
            scope.in_value |= bool(previous.secret_name)
            scope.in_value |= sign == "=" and is_statement and scope.lists_secret
        self._previous = following

    def _string(self, quote: str) -> None:
        text, start, scope = self._text, self._at, self._scopes[-1]
        is_escaped = self._depth > 0 and text.endswith("\\" + quote, 0, start)
        found = (_ESCAPED_BODY if is_escaped else _BODIES[quote]).match(text, start)
        assert found
        body, closing = found[0], "\\" * is_escaped + quote
        end = found.end() + len(closing) * text.startswith(closing, found.end())

        compared = _COMPARED_NAME.match(text, end)
        is_spared = scope.spares_string or (scope.is_call and " -> " in body)  # einops
        is_secret = (
            ((scope.is_secret or scope.in_value) and not is_spared)
            or (self._previous.expects_value and not body.startswith("-"))
            or (compared is not None and is_secret_name(compared[1]))
        )
        shown = _blanked(body) if is_secret else _scanned(body, self._depth + 1)
        self._replace(start, found.end(), shown)
        self._at, scope.spares_string = end, False
        is_name = bool(_NAME.fullmatch(body)) and is_secret_name(body)
        self._previous = _Previous("", True, body * is_name, is_name)
