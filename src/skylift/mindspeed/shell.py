"""Reads the commands of a shell script, with its variables expanded. The script is never run.

What only running could tell, such as `$(date)`, is kept as one word, with underscores for its spaces.
A condition is True, False, or None if it cannot be decided without running.
"""

import ast
import operator
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from skylift.errors import SkyliftError

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_VARIABLE = re.compile(r"\$(?:([A-Za-z_]\w*|[0-9@*])|\{(\w+|[@*])(\[[@*]\])?(?:(:?[-=])(.*))?\})", re.DOTALL)
_REDIRECT = re.compile(r"(?:\d?>>?|&>>?|<<<|<)(&[\d-])?")
_HEREDOC = re.compile(r"<<-?\s*['\"]?(\w+)['\"]?")
_PLACEHOLDER = re.compile(r"(your|path to) [^$\n]+", re.IGNORECASE)  # the examples' "your data path" is one word
_LINE_COUNT = re.compile(r"\$\(cat (\S+) *\| *wc -l\)")  # the machines in a hostfile
_CLOSERS = {'"': '"', "'": "'", "`": "`", "(": ")", "{": "}"}
_ARITHMETIC: dict[Any, Any] = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}
_ARITHMETIC |= {ast.Div: operator.floordiv, ast.Mod: operator.mod}
_COMPARISONS = {"=": "eq", "==": "eq", "!=": "ne"} | {f"-{x}": x for x in ("eq", "ne", "lt", "le", "gt", "ge")}
_MAX_LENGTH = 1 << 20


@dataclass(frozen=True)
class Word:
    text: str
    line: int = 0  # 0 for a word from the command line or the environment
    path: Path = Path()

    @property
    def location(self) -> str:
        return f"{self.path}, line {self.line}" if self.line else ""


@dataclass
class Script:
    variables: dict[str, list[Word]]  # an array has several words
    commands: list[list[Word]] = field(default_factory=list)
    unset: dict[str, str] = field(default_factory=dict)  # variables that expanded to nothing, and where
    conditional: dict[str, str] = field(default_factory=dict)  # variables whose flags depend on running, and where
    skipped_flags: list[Word] = field(default_factory=list)  # the flags in branches that are not taken
    used: set[str] = field(default_factory=set)

    def unused(self) -> dict[str, str]:
        """The variables that hold flags but are never expanded, and where."""
        first_words = {name: words[0] for name, words in self.variables.items() if words and name not in self.used}
        return {name: word.location for name, word in first_words.items() if word.line and "--" in word.text}


def read(path: Path, environment: Mapping[str, str]) -> Script:
    script = Script({name: [Word(value)] for name, value in environment.items()})
    try:
        _read_file(script, path, (path.resolve(),))
    except RecursionError:
        raise SkyliftError(f"{path}: its quotes or variables nest too deeply to read. Simplify it.") from None
    return script


def _read_file(script: Script, path: Path, open_files: tuple[Path, ...]) -> None:
    """Add the file's variables and commands to `script`. `open_files` keeps a file from sourcing itself."""
    text = path.read_bytes().decode("utf-8-sig", "replace").replace("\r\n", "\n")
    # For each open block: whether this branch is taken and whether an earlier branch was.
    blocks: list[tuple[bool | None, bool | None]] = []
    last: bool | None = None
    for connective, words in _statements(text, path):
        while words and words[0].text in ("then", "else", "do", "{", "time"):
            if words[0].text == "else" and blocks:
                blocks[-1] = (_not(blocks[-1][1]), True)
            words = words[1:]
        first = words[0].text if words else ""
        if first in ("if", "elif"):
            before = blocks.pop()[1] if first == "elif" and blocks else False
            now = _condition(script, words[1:])
            blocks.append((False, True) if before else (None, None) if before is None else (now, now))
        elif first in ("for", "while", "until", "case"):
            never = first == "for" and [word.text.strip('"') for word in words[2:]] in ([], ["in", "$*"], ["in", "$@"])
            blocks.append((False, None) if never and "((" not in words[-1].text else (None, None))
            if first == "for" and words[1:]:
                script.variables[words[1].text] = [Word(f"$({words[1].text})", words[1].line, path)]
        elif first in ("fi", "done", "esac"):
            del blocks[-1:]
        elif first in ("[", "[[", "test"):
            if blocks and connective in ("&&", "||") and last is None:
                blocks[-1] = (None, None)  # the second half of an `if`
            last = _condition(script, words)
            continue
        elif words:
            guards = [taken for taken, _ in blocks] + {"&&": [last], "||": [_not(last)]}.get(connective, [])
            if False not in guards:
                _interpret(script, words, None not in guards, path, open_files)
            else:
                script.skipped_flags += [replace(x, text=y) for x in words for y in re.findall(r"--\w[\w.-]*", x.text)]
        last = None


def _not(truth: bool | None) -> bool | None:
    return None if truth is None else not truth


def _condition(script: Script, raw: list[Word]) -> bool | None:
    if raw and raw[0].text in ("[", "[[", "test"):
        words = [_expand(script, word) for word in raw[1:] if word.text not in ("]", "]]")]
        if any("$(" in word or "`" in word or "$?" in word for word in words):
            return None
        if len(words) == 2 and words[0] in ("-z", "-n"):
            return bool(words[1]) == (words[0] == "-n")
        if len(words) == 3 and words[1] in _COMPARISONS:
            left, compare, right = words[0], getattr(operator, _COMPARISONS[words[1]]), words[2]
            if words[1][0] != "-":
                return None if "*" in right else compare(left, right)
            return compare(int(left), int(right)) if left.isdecimal() and right.isdecimal() else None
    return None


def _interpret(script: Script, words: list[Word], certain: bool, path: Path, open_files: tuple[Path, ...]) -> None:
    if words[0].text in ("export", "local", "readonly", "declare"):
        words = [word for word in words[1:] if "=" in word.text]
    while words and (match := _ASSIGNMENT.fullmatch(words[0].text)):
        (name, appends, value), line, words = match.groups(), words[0].line, words[1:]
        old = script.variables.get(name, []) if appends else []
        if value.startswith("(") and value.endswith(")"):
            items = [word for _, some in _statements(value[1:-1], path, line) for word in some]
            new = old + [word for item in items for word in _expand_and_split(script, item)]
        else:
            text = "".join(word.text for word in old) + _expand(script, Word(value, line, path))
            new = [Word(text.replace(" ", "_") if _PLACEHOLDER.fullmatch(text) else text, line, path)]
        before, after = ([word.text for word in some] for some in (script.variables.get(name, []), new))
        if certain and not appends:
            script.conditional.pop(name, None)
        elif not certain and before != after:
            script.conditional |= {name: new[0].location} if new and "--" in " ".join(before + after) else {}
            new = [Word(f"$({name}-of-line-{line})", line, path)]
        script.variables[name] = new
    command = [word for raw in words for word in _expand_and_split(script, raw)]
    if len(command) > 1 and command[0].text in ("source", "."):
        for file in (Path(command[1].text), path.parent / Path(command[1].text).name):
            if file.name != "set_env.sh" and file.is_file() and file.resolve() not in open_files:
                return _read_file(script, file, (*open_files, file.resolve()))
    elif command:
        script.commands.append(command)


def _statements(text: str, path: Path, line: int = 1) -> Iterator[tuple[str, list[Word]]]:
    """Each statement as the operator before it and its words, with their quotes and without redirections."""
    at, connective, is_redirect_target, heredoc = 0, "", False, ""
    words: list[Word] = []
    while at < len(text):
        end = at + 1
        if text.startswith("\\\n", at):
            end = at + 2
        elif text[at] == "#":
            end = len(text) if (found := text.find("\n", at)) < 0 else found
        elif match := _HEREDOC.match(text, at):
            end, heredoc = match.end(), match[1]
        elif match := _REDIRECT.match(text, at):
            end, is_redirect_target = match.end(), not match[1]
        elif text[at] in "\n;|&":
            end += text[at : at + 2] in ("&&", "||")
            if words:
                yield connective, words
            connective, words = text[at:end] if words or text[at] != "\n" else connective, []
            if heredoc and text[at] == "\n":
                body = re.compile(rf"^\s*{heredoc}$", re.MULTILINE).search(text, at)
                end, heredoc = body.end() if body else len(text), ""
        elif not text[at].isspace():
            end = at
            while end < len(text) and not (text[end].isspace() or text[end] in ";|&>"):
                end = _token_end(text, end)
                if end > len(text) + 1:
                    raise SkyliftError(f"{path}, line {line}: a quote or bracket is never closed. Close it.")
            words += [] if is_redirect_target else [Word(text[at:end], line, path)]
            is_redirect_target = False
        line, at = line + text.count("\n", at, end), end
    if words:
        yield connective, words


def _token_end(text: str, at: int, quoted: bool = False) -> int:
    """The end of the character, the quotation or the bracket at `at`; well past the text if it is never closed."""
    opener = text[at]
    if opener == "\\":
        return at + 2
    if opener == "$" and text[at + 1 : at + 2] in ("(", "{"):
        at, opener = at + 1, text[at + 1]
    elif opener not in ("`" if quoted else "\"'`("):
        return at + 1
    at += 1
    while at < len(text) and text[at] != _CLOSERS[opener]:
        if opener == "(" and text[at] == "#" and text[at - 1].isspace():
            at = max(text.find("\n", at), at + 1)
        else:
            at = at + 1 if opener == "'" else _token_end(text, at, opener in '"`')
    return at + 1 if at < len(text) else len(text) + 2


def _pieces(script: Script, word: Word, quoted: bool = False) -> Iterator[tuple[Word | None, bool]]:
    """Expand a word into pieces, each with whether word splitting applies. None separates the items of an array."""
    text, at = word.text, 0
    while at < len(text):
        here, end = replace(word, line=word.line + text.count("\n", 0, at)), _token_end(text, at, quoted)
        if end == at + 1 and (name := _VARIABLE.match(text, at)):
            end = name.end()
        piece = text[at:end]
        if piece[0] == "\\":
            kept = piece if quoted and piece[1:] not in '$`"\\' else piece[1:]
            yield replace(here, text="\v" if piece == "\\\n" else kept), not piece[1:].strip("\n")
        elif piece[0] == "'" and not quoted:
            yield replace(here, text=piece[1:-1]), False
        elif piece[0] == '"' and not quoted:
            if not re.fullmatch(r'"\$(@|\{@\}|\{\w+\[@\]\})"', piece):
                yield replace(here, text=""), False
            yield from _pieces(script, replace(here, text=piece[1:-1]), True)
        elif match := _VARIABLE.fullmatch(piece):
            for index, item in enumerate(_lookup(script, match, here)):
                yield from [(None, False)] * bool(index) + [(item, not quoted)]
        elif piece.startswith("$(("):
            yield replace(here, text=_arithmetic(script, replace(here, text=piece[3:-2])) or piece), False
        elif piece in ("$(pwd)", "`pwd`"):
            yield replace(here, text="."), False
        elif (match := _LINE_COUNT.fullmatch(piece)) and (file := Path(_expand(script, Word(match[1])))).is_file():
            yield replace(here, text=str(file.read_bytes().count(b"\n"))), False
        elif not piece.startswith("${@:"):  # a script is read as if it were given no arguments
            yield replace(here, text=re.sub(r"\s+", "_", piece) if piece[0] in "$`" else piece), False
        at = end


def _lookup(script: Script, match: re.Match[str], here: Word) -> list[Word]:
    name, whole_array, operation, default = match[1] or match[2], match[3], match[4], match[5]
    value = script.variables.get(name)
    if operation and (value is None or (operation[0] == ":" and not (value and value[0].text))):
        value = [replace(here, text=_expand(script, replace(here, text=default)))]
        script.variables |= {name: value} if operation[-1] == "=" else {}
    script.used.add(name)
    if location := script.conditional.get(name):
        fix = "Take it out of its condition."
        raise SkyliftError(f"{location}: only running could tell whether {name} gets these flags. {fix}")
    if value is None and name not in "@*":
        script.unset.setdefault(name, here.location)
    items = (value or [])[: None if whole_array else 1]
    return [word if word.line else replace(here, text=word.text) for word in items]


def _expand(script: Script, word: Word) -> str:
    """Expand without word splitting. A continued line leaves a vertical tab, so that later words know their line."""
    text = "".join(piece.text if piece else " " for piece, _ in _pieces(script, word))
    if len(text) > _MAX_LENGTH:
        raise SkyliftError(f"{word.location}: this expands to over {_MAX_LENGTH} characters. Shorten it.")
    return text


def _expand_and_split(script: Script, raw: Word) -> list[Word]:
    words: list[Word] = []
    in_word = False
    for piece, splits in _pieces(script, raw):
        if piece is None:
            in_word = False
        elif piece.text != "\v":
            line = piece.line
            for text in filter(None, re.split(r"(\s+)", piece.text)) if splits else [piece.text]:
                if splits and text.isspace():
                    in_word, line = False, line + text.count("\n") + text.count("\v")
                elif in_word:
                    words[-1] = replace(words[-1], text=words[-1].text + text.replace("\v", ""))
                else:
                    words, in_word = [*words, Word(text.replace("\v", ""), line, piece.path)], True
    return words


def _arithmetic(script: Script, expression: Word) -> str:
    def value(node: ast.AST) -> int:
        if isinstance(node, ast.BinOp):
            return int(_ARITHMETIC[type(node.op)](value(node.left), value(node.right)))
        return int(script.variables[node.id][0].text if isinstance(node, ast.Name) else ast.unparse(node))

    try:
        return str(value(ast.parse(_expand(script, expression).strip(), mode="eval").body))
    except (ArithmeticError, LookupError, SyntaxError, ValueError):
        return ""
