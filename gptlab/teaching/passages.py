"""Cut a document into facts that can each stand as an answer, and gather neighbouring facts into passages.

A fact is a sentence, a short list with its lead-in, an item of a longer list, or a table's row. The readers
give every kind of document as plain text, whose lists are written as in Markdown and whose cells have `|`
between them. So all are parsed as Markdown, and a heading is also known by its look.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import Literal, NamedTuple

from markdown_it import MarkdownIt
from markdown_it.token import Token

PASSAGE_WORDS = 120
_FACT_WORDS = 45  # what would make a fact longer is a fact of its own, if it can be
_MOST_WORDS = 120  # a text with no sentences is cut at this many
_HEADING_WORDS = 8
_UNMARKED = 7  # the level of a heading that is known by its look, below Markdown's six

_PARSER = MarkdownIt("commonmark", {"html": False}).disable("code")  # in a plain text, an indent is no code
_FRONT_MATTER = re.compile(r"\A---\n(\w[\w-]*:.*\n|\s+.*\n)+---\n")
_BULLET = re.compile(r"(?m)^(\s*)[•◦▪‣●–]\s+")
_SENTENCE_END = re.compile(r"""[.!?]["'”’)]*\s+(?=["'“‘(¿¡]?[^\W_])|[。！？]""")
_ABBREVIATION = re.compile(
    r"(?i)(^|[\s(])(\w|(\w\.)+\w|mrs?|ms|dr|prof|st|no|nr|vs|approx|ca|fig|sec|ext|tel|incl|max|min)\.\W*$"
)
# A sentence that opens so leans on the one before it.
_LEANING = re.compile(
    r"(It|Its|They|Their|He|She|His|Her|This|That|These|Those|Such|Both|Otherwise|However|But|Then|"
    r"After that|If so|If not|In that case|In this case|The same|The latter|The former)\b"
)
_NAMED_VALUE = re.compile(r"[^:.]{1,40}: \S")
_TABLE_RULE = re.compile(r"[\s|:+-]+")


class Passage(NamedTuple):
    source: str  # the file and the heading
    topic: str  # the headings that it stands under
    facts: tuple[str, ...]
    question: str | None = None  # its heading, if the first fact answers that

    @property
    def text(self) -> str:
        return "\n".join(filter(None, [self.topic, " ".join(self.facts)]))


class _Block(NamedTuple):
    kind: Literal["heading", "prose", "item", "row", "code"]
    text: str
    level: int = 0  # of a heading, or of an item's nesting


@dataclass
class _Section:
    headings: list[_Block]
    facts: list[str] = field(default_factory=list)


def passages_in(name: str, text: str) -> Iterator[Passage]:
    for section in _sections(list(_blocks(text))):
        titles = [heading.text for heading in section.headings]
        source = f"{name}, {titles[-1]}" if titles else name
        question = titles[-1] if titles and titles[-1].endswith(("?", "？")) else None
        if question and section.facts and sum(map(_word_count, section.facts)) <= _FACT_WORDS:
            section.facts = [" ".join(section.facts)]  # its first sentence may be no more than "Yes."
        for number, facts in enumerate(_filled(section.facts, PASSAGE_WORDS)):
            yield Passage(source, ": ".join(titles), tuple(facts), None if number else question)


def _word_count(text: str) -> int:
    """In a script with no spaces, about three characters count as a word."""
    return max(len(text.split()), len(text.encode()) // 9)


def _filled(texts: Sequence[str], most_words: int) -> Iterator[list[str]]:
    """Runs of the texts, each as long as fits."""
    run, words = list[str](), 0
    for text in texts:
        if run and words + _word_count(text) > most_words:
            yield run
            run, words = [], 0
        run.append(text)
        words += _word_count(text)
    if run:
        yield run


# From text to blocks


def _blocks(text: str) -> Iterator[_Block]:
    tokens = _PARSER.parse(_BULLET.sub(r"\1- ", _FRONT_MATTER.sub("", text)))
    depth, number = 0, ""
    for before, token in zip([None, *tokens], tokens, strict=False):
        if token.type in ("list_item_open", "list_item_close"):
            depth, number = depth + token.nesting, f"{token.info}. " if token.info else ""
        elif token.type == "fence" and token.content.strip():
            yield _Block("code", token.content.strip())
        elif token.type == "inline" and (plain := _plain(token)):
            if before and before.type == "heading_open" and _word_count(plain) <= 2 * _HEADING_WORDS:
                yield _Block("heading", " ".join(plain.split()), int(before.tag[1]))
            elif depth:
                yield _Block("item", number + " ".join(plain.split()), depth)
                number = ""
            else:
                yield from _paragraph_blocks(plain.split("\n"))


def _plain(inline: Token) -> str:
    """The text without its markup. A link keeps its address, which may be the very fact."""
    parts, address = list[str](), ""
    for child in inline.children or ():
        if child.type == "link_open":
            address = str(child.attrs["href"])
        elif child.type == "link_close" and "://" in address and parts[-1:] != [address]:
            parts.append(f" ({address})")
        parts.append("\n" if child.type in ("softbreak", "hardbreak") else child.content)
    return "".join(parts).strip()


def _paragraph_blocks(lines: list[str]) -> Iterator[_Block]:
    for is_table, run in groupby(lines, lambda line: "|" in line or "\t" in line.strip()):
        if is_table:
            yield from _table_rows(list(run))
            continue
        for text in _unwrapped(list(run)):
            yield _Block("heading", text, _UNMARKED) if _looks_like_a_heading(text) else _Block("prose", text)


def _unwrapped(lines: list[str]) -> Iterator[str]:
    """Join the lines that were broken only for their width."""
    width, text = max(60, *map(len, lines)), lines[0].strip()
    for above, line in pairwise(lines):
        line = line.strip()
        stopped_short = len(above) + len(line.partition(" ")[0]) < 0.7 * width
        are_values = _NAMED_VALUE.match(above) and _NAMED_VALUE.match(line)
        if are_values or (stopped_short and not line[:1].islower()):
            yield text
            text = line
        else:
            text = f"{text} {line}"
    yield text


def _looks_like_a_heading(text: str) -> bool:
    """A question that stands alone is one, as in a page of questions and answers."""
    if text.endswith(("?", "？")):
        return len(_sentences(text)) == 1 and _word_count(text) <= 3 * _HEADING_WORDS
    has_a_figure = any(character.isdigit() for character in text.lstrip("0123456789. "))
    is_a_statement = text.endswith((*".!:;,。！", '."', ".”")) or _NAMED_VALUE.match(text) or has_a_figure
    return _word_count(text) <= _HEADING_WORDS and not is_a_statement


def _table_rows(lines: list[str]) -> Iterator[_Block]:
    """Each row names its cells by the header. Two columns with a figure on top are names and values."""
    is_ruled = len(lines) > 1 and _TABLE_RULE.fullmatch(lines[1])
    rows = [
        [cell.strip() for cell in re.split(r"\||\t", line.strip().removeprefix("|").removesuffix("|"))]
        for line in lines
        if not _TABLE_RULE.fullmatch(line)
    ]
    if not rows:
        return
    header = rows[0]
    if len(rows) == 1 or (not is_ruled and len(header) == 2 and any(map(str.isdigit, header[1]))):
        yield from (_Block("row", _ended(": ".join(filter(None, row)))) for row in rows if any(row))
        return
    for row in filter(any, rows[1:]):
        names = [*header, *[""] * len(row)]
        cells = (f"{name}: {cell}" if name else cell for name, cell in zip(names, row, strict=False) if cell)
        yield _Block("row", _ended("; ".join(cells)))


def _ended(text: str) -> str:
    return text if text.endswith((*".!?。！？",)) else f"{text.rstrip(',;:')}."


# From blocks to facts


def _sections(blocks: list[_Block]) -> Iterator[_Section]:
    section = _Section([])
    for kind, run in groupby(_with_headings_settled(blocks), lambda block: block.kind):
        group = list(run)
        if kind == "heading":
            for heading in group:
                yield section
                above = [earlier for earlier in section.headings if earlier.level < heading.level]
                section = _Section([*above, heading])
        elif kind == "prose":
            section.facts += [fact for block in group for fact in _facts_of_prose(block.text)]
        else:
            lead_in = section.facts.pop() if section.facts and section.facts[-1].endswith(":") else ""
            section.facts += _facts_of_list(lead_in, group)
    yield section


def _with_headings_settled(blocks: list[_Block]) -> Iterator[_Block]:
    """Of lines in a row that look like headings, the last two head what follows. The rest are facts."""
    if len(blocks) > 1 and blocks[0].level == _UNMARKED and not blocks[0].text.endswith("?"):
        yield blocks[0]._replace(level=0)  # the document's title
        blocks = blocks[1:]
    waiting: list[_Block] = []
    for block in blocks:
        if block.kind == "heading" and block.level == _UNMARKED:
            waiting.append(block)
            continue
        heading = [] if block.kind == "heading" else waiting[-2:]
        yield from (_Block("prose", _ended(line.text)) for line in waiting[: len(waiting) - len(heading)])
        if heading:
            yield _Block("heading", ": ".join(line.text for line in heading), _UNMARKED)
        yield block
        waiting = []
    yield from (_Block("prose", _ended(line.text)) for line in waiting)


def _sentences(text: str) -> list[str]:
    sentences, start = [], 0
    for end in _SENTENCE_END.finditer(text):
        sentence, following = text[start : end.end()], text[end.end() : end.end() + 1]
        is_a_list_number = sentence.strip(". ").isdigit()
        if not (following.islower() or is_a_list_number or _ABBREVIATION.search(sentence[-24:])):
            sentences.append(sentence.strip())
            start = end.end()
    return [*sentences, text[start:].strip()] if text[start:].strip() else sentences


def _facts_of_prose(text: str) -> list[str]:
    facts: list[str] = []
    for sentence in _sentences(text):
        leans = facts and (_LEANING.match(sentence) or facts[-1].endswith("?"))
        if leans and _word_count(facts[-1]) + _word_count(sentence) <= _FACT_WORDS + _FACT_WORDS // 2:
            facts[-1] += f" {sentence}"
        else:
            facts += _within_limit(sentence)
    return facts


def _within_limit(sentence: str) -> list[str]:
    """A long sentence is cut only where that is safe: a comma may come before a condition."""
    parts = [" ".join(run) for run in _filled(re.split(r"(?<=;) ", sentence), _FACT_WORDS)]
    pieces = (re.findall(r"\S{1,200}", part) for part in parts)
    return [" ".join(run) for words in pieces for run in _filled(words, _MOST_WORDS)]


def _facts_of_list(lead_in: str, blocks: Sequence[_Block]) -> list[str]:
    """A short list is one fact. Otherwise each entry is one, behind the lead-in and the items above it."""
    if blocks[0].kind == "code":
        return [
            "\n".join([lead_in, *run]).strip()
            for block in blocks
            for run in _filled(block.text.split("\n"), _MOST_WORDS)
        ]
    texts = [block.text for block in blocks]
    are_sentences = all(text.endswith(".") and _word_count(text) > 5 for text in texts) and not lead_in
    if (
        blocks[0].kind == "item"
        and not are_sentences
        and sum(map(_word_count, [lead_in, *texts])) <= _FACT_WORDS
    ):
        joined = " ".join(text if text.endswith(tuple(".:;,!?")) else f"{text};" for text in texts)
        return [_ended(f"{lead_in} {joined}".strip())]
    facts, parents = [], list[_Block]()
    for block, following in zip(blocks, [*blocks[1:], None], strict=True):
        parents = [parent for parent in parents if parent.level < block.level]
        if following and following.level > block.level:
            parents.append(block)
            continue
        opening = " ".join([lead_in, *(f"{parent.text.rstrip(':.')}:" for parent in parents)])
        entries = [block.text] if block.kind == "row" else _facts_of_prose(block.text)
        facts += [_ended(f"{opening} {entry}".strip()) for entry in entries]
    return facts
