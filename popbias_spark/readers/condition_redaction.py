"""Redact the user ids in a SQL condition.

`selection_id` hashes the result, so any change to it for a valid condition disconnects stored histories.
"""

import re
from collections.abc import Iterator
from functools import lru_cache

import sqlglot
from sqlglot import exp
from sqlglot.errors import SqlglotError
from sqlglot.tokens import Token, TokenType

from popbias_spark.readers.condition_parser import (
    SQL_DIALECT,
    ColumnPath,
    get_column_path,
    get_column_span,
    get_function_name,
    is_column_reference,
)
from popbias_spark.redaction import EMAIL_ADDRESS, MASK, USER_LIKE_NAME_PATTERN, mask_possible_user_id

_COMMENT = re.compile(r"--[^\n]*|/\*.*?\*/", re.DOTALL)
_STRING_TOKENS = (TokenType.STRING, TokenType.RAW_STRING, TokenType.HEX_STRING)


@lru_cache(maxsize=4)
def redact_user_ids_in_sql(condition: str, user_column: str) -> str:
    """Mask the email addresses in `condition`, and the literals in each predicate on a column that identifies users.

    Those columns are `user_column`, and any with a name such as `anonymous_id`. If the condition mentions one, its
    comments are removed too.

    Returns:
        The redacted condition, or only the mask if it mentions such a column and does not parse.
    """
    other_columns = [name for name in re.findall(r"[\w.]+", condition) if re.fullmatch(USER_LIKE_NAME_PATTERN, name)]
    for column in dict.fromkeys(name.lower() for name in [user_column, *other_columns]):
        condition = mask_predicate_literals(condition, column)
    return EMAIL_ADDRESS.sub(MASK, condition)


def mask_predicate_literals(condition: str, user_column: str) -> str:
    """Mask the literals in each predicate on `user_column`, and remove the comments if `condition` mentions it."""
    user_name = user_column.partition(".")[0].replace("`", "``")
    if not re.search(rf"(?i)(?<!\w){re.escape(user_name)}(?!\w)", condition):
        return condition
    try:
        text = _remove_comments(condition)
        tree = sqlglot.parse_one(text, read=SQL_DIALECT, into=exp.Condition)
    except SqlglotError:
        return MASK
    user_offsets = [
        get_column_span(node)[0]
        for node in tree.walk()
        if is_column_reference(node)
        and is_user_path(get_column_path(node), user_column)
        and not _is_anonymous_use(node, text)
    ]
    literal_spans = [
        (start, stop)
        for tokens in _split_predicates(text)
        if any(tokens[0].start <= offset <= tokens[-1].end for offset in user_offsets)
        for start, stop, _ in _iter_literals(tokens, text)
    ]
    fragments = []
    offset = 0
    for start, stop in sorted(set(literal_spans)):
        fragments += [text[offset:start], MASK]
        offset = stop
    return "".join([*fragments, text[offset:]])


def list_predicate_literals(condition: str, offset: int) -> list[str]:
    """Return the values that `mask_predicate_literals` would mask in the predicate that contains `offset`."""
    predicates = (tokens for tokens in _split_predicates(condition) if tokens[0].start <= offset <= tokens[-1].end)
    return [value for tokens in predicates for _, _, value in _iter_literals(tokens, condition)]


def is_user_path(path: ColumnPath, user_column: str) -> bool:
    """Return whether `path` is `user_column`, optionally qualified by a table name, or a struct that contains it."""
    user_name = f"{user_column.lower()}."
    names = (".".join(path[index:]) for index in range(len(path)))
    return any(user_name.startswith(f"{name}.") for name in names)


def _remove_comments(condition: str) -> str:
    """Replace each comment, which can only lie between two tokens, with a space."""
    fragments = []
    offset = 0
    spans = [(token.start, token.end + 1) for token in sqlglot.tokenize(condition, SQL_DIALECT)]
    for start, stop in [*spans, (len(condition), len(condition))]:
        gap = _COMMENT.sub(" ", condition[offset:start])
        if gap.strip():
            raise SqlglotError("the condition has a nested comment")
        fragments += [gap, condition[max(start, offset) : stop]]
        offset = stop
    return "".join(fragments)


def _split_predicates(text: str) -> Iterator[list[Token]]:
    """Yield the tokens between the top-level AND and OR operators. The tree does not record their offsets."""
    predicate: list[Token] = []
    depth = 0
    in_between = False
    for token in sqlglot.tokenize(text, SQL_DIALECT):
        keyword = text[token.start : token.end + 1].lower()
        is_field_name = bool(predicate) and predicate[-1].token_type is TokenType.DOT
        if not is_field_name:
            depth += (keyword in ("(", "[", "case")) - (keyword in (")", "]", "end"))
        if depth == 0 and keyword in ("and", "or", "between") and not is_field_name:
            is_separator = keyword != "between" and not in_between
            in_between = keyword == "between"
            if is_separator and predicate:
                yield predicate
                predicate = []
                continue
        predicate.append(token)
    if predicate:
        yield predicate


def _is_anonymous_use(column: exp.Expr, text: str) -> bool:
    """Return whether `column` is only checked for null, measured by length, or reduced modulo a number below 1,000."""
    start, stop = get_column_span(column)
    node = column
    is_only_argument = True
    while node.parent:
        parent = node.parent
        if isinstance(parent, exp.Is) and isinstance(parent.expression, exp.Null):
            return text[stop:].lstrip().lower().startswith("is")
        if isinstance(parent, exp.Predicate):
            return False
        name = get_function_name(parent, text)
        if name.endswith("length") and text[:start].rstrip().removesuffix("(").rstrip().lower().endswith(name):
            return True
        arguments = list(parent.iter_expressions())
        is_modulo = isinstance(parent, exp.Mod) or (name == "pmod" and is_only_argument)
        if is_modulo and "start" in arguments[-1].meta:
            operator = "," if name == "pmod" else "%"
            if re.fullmatch(rf"[\s)]*{operator}\s*\d{{1,3}}", text[stop : arguments[-1].meta["end"] + 1]):
                return True
        is_only_argument &= isinstance(parent, exp.Func) and next(iter(arguments)) is node
        node = parent
    return False


def _iter_literals(tokens: list[Token], text: str) -> Iterator[tuple[int, int, str]]:
    """Yield the offsets and the value of each literal in `tokens`, except for placeholders such as -1 and 'guest'."""
    for token in tokens:
        start = token.start
        stop = token.end + 1
        if token.token_type in _STRING_TOKENS:
            start += text[start] in "xX"  # the prefix of a binary literal is not masked
            values = [(start, stop, text[start + 1 : stop - 1])]
        elif text[start].isdigit():
            start -= text[start - 1 : start] == "."
            # The mantissa and a signed exponent are masked separately.
            values = [
                (*match.span(), f"-{match[0]}" if text[: match.start()].endswith("-") else match[0])
                for match in re.compile(r"[\w.]+").finditer(text, start, stop)
            ]
        else:
            values = []
        yield from ((first, last, value) for first, last, value in values if mask_possible_user_id(value) != value)
