"""Finding which options a reply picks."""

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Iterator
from itertools import takewhile
from string import ascii_uppercase
from typing import NamedTuple

from .phrases import DOUBT, FOREIGN_STATEMENT, LATE_NEGATION, NEGATION, is_supposed

_STYLE = re.compile(r"\\(?:text[a-z]*|math[a-z]{2,3}|boldsymbol|bm|underline|mbox)\s*\{([^{}]*)\}")
_MARKUP = re.compile(r"[*`$]|__|\\[()\[\]]|\\(?:left|right)\b")
_MARKED = re.compile(r"\\(?:boxed|fbox) ?\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}|<answer>(.*?)(?:</answer>|$)", re.S)
_RIGHT = r"(?:correct|right|best|final|most (?:appropriate|accurate|likely|suitable))"
_STATED = re.compile(
    rf"\b(?:answer|{_RIGHT} (?:option|choice|letter|one|statement|response)|my choice)"
    r"(?: (?:here|choice|option|to (?:the|this|your) question))?\"?(?: (?:is|would be|should be|must be)\b| ?[:=\n])"
    r"|\b(?:I|we)(?:'d|'ll| would| will)? (?:choose|pick|select|go with)\b"
    rf"|{FOREIGN_STATEMENT}|正确的?(?:选项)?[是为:]|(?:故|应|應|所以|因此|答案|本题|我)[选選][择擇]?(?!项)",
    re.I,
)
_LEAD_IN = re.compile(
    r"(?:[\s:,#>\"'(\[{「【\u201c-]|\b(?:option|choice|letter|clearly|definitely|therefore|thus|indeed)\b|选项)*", re.I
)
_LETTER = re.compile(r"(?<![A-Za-z0-9_'\u2019\\])(?<![a-z]\.)[A-Za-z](?![A-Za-z0-9_]|['\u2019-][a-z]|\.[a-z]\.)")
_OPERATOR_BEFORE = re.compile(r"(?:[=<+^°∠△Δ]|(?<!answer)>|\\[a-zA-Z]+|(?i:vitamin|point|figure|table)) ?$")
_OPERATOR_AFTER = re.compile(r" ?(?:[=>+^]|<(?!/)|\\(?:cdot|times|[lg]eq?|approx|propto)\b)|\([a-z0-9]\)")
_LINK = r"(?:or|and|is|as|since|because|for|with|which|given|due|but|nor|seems|fits)\b"
_ENGLISH = re.compile(rf" (?!{_LINK})[a-z]")
_ENDS_LOWERCASE = re.compile(r"[)\]}]|[.:,;]?(?:\n|$)|[.:,] |\u3002| (?:or|and|because|since)\b")
_AFTER_LETTER = re.compile(r"[ )\]}.:,(\"\u3001\u2013\u2014-]{0,5}")
_ENDS_OPTION = re.compile(r"[)\]}\"]* ?(?:$|[\n;(\u3002]|[.,!](?!\d)|(?:because|since|as|which)\b|です)")
_SENTENCE_END = re.compile(r"[.!?](?:\s|$)|[\n\u3002]")
_REASON = re.compile(r"\b(?:because|since|as(?! well| is)|while|whereas|which|where|unlike|given)\b|因为|由于|而", re.I)
_CLAUSE_END = re.compile(rf"{_SENTENCE_END.pattern}|[,;]|\bso\b|{_REASON.pattern}", re.I)
_FILLER = r"(?:[\s()\[\]{}]|\b(?:options?|choices?)\b|选项)*"
_JOINED = re.compile(rf"(?:[\s,/&()\[\]\u3001和与と]|\b(?:and|nor|options?)\b|{DOUBT})*", re.I)
_DENIED_BEFORE = re.compile(
    rf"(?:{NEGATION}(?: be)?|\b(?:rather than|instead of|except|anything but|rul(?:e|es|ing) out|eliminat\w+|exclud\w+)"
    rf"|排除){_FILLER}$",
    re.I,
)
_DENIED_AFTER = re.compile(
    rf"{_FILLER}(?:[:-] ?)?(?:(?:(?:is|are|can be|would be) )?(?:also |clearly |all |both )?"
    r"(?:wrong|incorrect|false|ruled out|eliminated|an? (?:distractor|trap))\b|\? ?no\b"
    r"|(?:is|are|does|do|can) ?(?:not|n['\u2019]t)\b"
    rf"|项?[都均是]?(?:错|不正确|不对|不符合)|{LATE_NEGATION}|は(?:誤り|間違|不正解))",
    re.I,
)
_ENDORSED = re.compile(
    rf"{_FILLER}(?:is (?:also |therefore )?(?:the )?(?:{_RIGHT}|answer)\b(?! (?:about|only|if|in)\b)"
    r"|项?是?正确|が正解)",
    re.I,
)
_HEDGED_BEFORE = re.compile(
    rf"(?:(?:^|[.,;!?\n(\u3002]) ?{DOUBT}|\b(?:maybe|perhaps|possibly|actually|wait|I mean),?"
    r"|\b(?:could|might|may)(?: also| well)? be|\b(?:so|as) is)"
    rf"(?: (?:rather|it is|it's|even)\b)?(?:{_FILLER}|是)$",
    re.I,
)
_HEDGED_AFTER = re.compile(
    rf"{_FILLER}(?:(?:is|could|might|may|seems) (?:also |equally |be )+(?:correct|right|possible|valid|true|work)"
    r"|is possible|also works|works too|too\W*$|as well\b|也(?:对|正确|可))",
    re.I,
)
_UNSURE = re.compile(
    rf"{NEGATION}|\b(?:wrong|incorrect|unlikely|out|too|fails?|doubt|drop|discard|reject|if)\b|[不错]", re.I
)
_DISOWNED = re.compile(
    rf"(?:{NEGATION} (?:think|believe|say|sure)(?: that)?(?: the| my)?|\b(?:wrong|incorrect|tempting|doubt the)) $",
    re.I,
)
_NEAR = 60
_RETRACTED = "retracted"


def clean(text: str) -> str:
    """The text without Markdown, LaTeX styles or full-width forms."""
    text = unicodedata.normalize("NFKC", text)
    text = _STYLE.sub(r"\1", _STYLE.sub(r"\1", text))
    return re.sub(r"(?:[^\S\n]|\\[ ,;]|\\q?quad|~)+", " ", _MARKUP.sub("", text)).strip()


class Mention(NamedTuple):
    """A place where a reply names an option. It includes the option's text, if that follows the letter."""

    letter: str
    start: int
    end: int


class Options:
    """A question's options by letter. Without texts, every letter is one."""

    def __init__(self, texts: list[str]) -> None:
        stripped = [text.rstrip(".\u3002") for text in texts] or [""] * len(ascii_uppercase)
        self.texts = dict(zip(ascii_uppercase, stripped, strict=False))

    def end_of(self, letter: str, text: str, start: int) -> int | None:
        """Where that option's text ends, if it stands at `start`."""
        option = self.texts[letter]
        end = start + len(option)
        if not option or text[start:end].lower() != option.lower():
            return None
        return None if re.match(r"[A-Za-z0-9]|\.\d", text[end : end + 2]) else end

    def spelled_at(self, text: str, start: int) -> list[Mention]:
        """The option whose text makes up the clause at `start`. Several, if they read the same."""
        ends = {letter: self.end_of(letter, text, start) for letter in self.texts}
        found = [Mention(letter, start, end) for letter, end in ends.items() if end and _ENDS_OPTION.match(text, end)]
        longest = [mention for mention in found if mention.end == max(other.end for other in found)]
        # Options such as the genotypes "Aa" and "aa" differ only in case.
        return [mention for mention in longest if text[start : mention.end] == self.texts[mention.letter]] or longest

    def mentions(self, text: str) -> list[Mention]:
        """The letters that name an option, and are neither English words nor parts of a formula."""
        found: list[Mention] = []
        for match in _LETTER.finditer(text):
            letter, (start, end) = match[0].upper(), match.span()
            if letter not in self.texts or (found and start < found[-1].end):
                continue
            own_end = self._own_text_end(letter, text, end)
            is_article = match[0] == "a" and text.startswith(" ", end)
            if own_end and not is_article:
                found.append(Mention(letter, start, own_end))
            elif _names_option(text, start):
                found.append(Mention(letter, start, end))
        return found

    def _own_text_end(self, letter: str, text: str, start: int) -> int | None:
        # The text may itself begin with a sign or a bracket, so each length of the gap is tried.
        ends = (self.end_of(letter, text, place) for place in range(start, _skip(_AFTER_LETTER, text, start) + 1))
        return next(filter(None, ends), None)


def _skip(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start


def _precedes(pattern: re.Pattern[str], text: str, place: int) -> bool:
    return bool(pattern.search(text, max(0, place - _NEAR), place))


def _names_option(text: str, place: int) -> bool:
    letter, before = text[place], text[max(0, place - _NEAR) : place]
    if _OPERATOR_BEFORE.search(before) or _OPERATOR_AFTER.match(text, place + 1):
        return False
    if letter.islower():
        opens = re.search(r"(?:^|[\n:,/{]|(?<!\w)\(|\b(?:is|or|and|not|maybe|[Oo]ption)|[是为选或]) ?$", before)
        return bool(opens and _ENDS_LOWERCASE.match(text, place + 1))
    if letter in "AI" and _ENGLISH.match(text, place + 1):
        # The article has its capital only where a sentence begins.
        return bool(re.search(r"[a-z] $" if letter == "A" else r"(?:[Oo]ption|[Cc]hoice) $", before))
    return True


class _Reply:
    """A cleaned reply, with the places where it names options."""

    def __init__(self, text: str, options: Options) -> None:
        self.text, self.options = text, options
        self.mentions = options.mentions(text)
        self.denied = {mention for run in self._runs() if self._is_denied(run) for mention in run}
        offered = [mention for mention in self.mentions if mention not in self.denied]
        self.last_hedged = {mention.letter: mention.start for mention in offered if self._is_hedged(mention)}
        negated = [mention for mention in self.mentions if _precedes(_DENIED_BEFORE, text, mention.start)]
        self.last_retracted = {mention.letter: mention.start for mention in negated}

    def picks(self) -> set[str]:
        """What its statements pick, or else what it endorses, sets apart or names."""
        return self._stated() or self._endorsed() or self._set_apart() or self._named(0, len(self.text))

    def _runs(self) -> list[list[Mention]]:
        """The mentions, grouped into lists such as "A, B and D"."""
        runs: list[list[Mention]] = []
        for mention in self.mentions:
            gap = self.text[runs[-1][-1].end : mention.start] if runs else "\n"
            if "\n" not in gap and _JOINED.fullmatch(gap):
                runs[-1].append(mention)
            else:
                runs.append([mention])
        return runs

    def _is_denied(self, run: list[Mention]) -> bool:
        return _precedes(_DENIED_BEFORE, self.text, run[0].start) or bool(_DENIED_AFTER.match(self.text, run[-1].end))

    def _stated(self) -> set[str]:
        picked: set[str] = set()
        for letters in self._statements():
            picked |= letters
            if len(picked) > 1:
                break
        return picked

    def _statements(self) -> Iterator[set[str]]:
        for marked in _MARKED.finditer(self.text):
            content = (marked[1] or marked[2] or "").strip()
            if letters := _marked_picks(content, self.options):
                yield letters | self._rivals(Mention(min(letters), marked.start(), marked.end()))
        for statement in _STATED.finditer(self.text):
            if not is_supposed(self.text, statement.start()) and not _precedes(_DISOWNED, self.text, statement.start()):
                yield self._statement_at(statement.end())

    def _statement_at(self, start: int) -> set[str]:
        heads = self._heads(start)
        if heads:
            return self._with_rivals(heads)
        start = _skip(_LEAD_IN, self.text, start)
        return self._named(start, self._find(_SENTENCE_END, start))

    def _heads(self, start: int) -> list[Mention]:
        """The option that the text at `start` opens with, by its letter or by its text."""
        end = _skip(_LEAD_IN, self.text, start)
        lettered = [mention for mention in self.mentions if mention.start == end]
        for place in range(start, end + 1):
            spelled = self.options.spelled_at(self.text, place)
            # Where the options are themselves letters, a lone letter is still the label.
            if spelled and (not lettered or spelled[0].end > lettered[0].end):
                return spelled
        return lettered

    def _with_rivals(self, heads: list[Mention]) -> set[str]:
        # After the option's text, as in "B. Venus is not cold", a denial is part of the explanation.
        is_bare = heads[0].end == heads[0].start + 1
        if is_bare and _DENIED_AFTER.match(self.text[heads[0].end : self._find(_SENTENCE_END, heads[0].end)]):
            return set()
        return {head.letter for head in heads} | self._rivals(heads[0])

    def _rivals(self, head: Mention) -> set[str]:
        """The other options that are offered after an answer. Remarks on them are no offers."""
        clause_end = min(self._find(_SENTENCE_END, head.end), self._find(_REASON, head.end))
        # As in "B. zinc" where zinc is C, or in "tin, zinc".
        gap = range(head.end, _skip(_AFTER_LETTER, self.text, head.end) + 1)
        rivals = {other.letter for place in gap for other in self.options.spelled_at(self.text, place)}
        for doubt in re.compile(rf"{DOUBT} ?", re.I).finditer(self.text, head.end, clause_end):
            rivals |= {other.letter for other in self.options.spelled_at(self.text, doubt.end())}
        later = self.mentions[bisect_left(self.mentions, head.end, key=lambda mention: mention.start) :]
        same_clause = takewhile(lambda other: other.start < clause_end, later)
        listed = [other for other in later[:1] if self._is_listed(head, other)]
        rivals |= {other.letter for other in (*same_clause, *listed) if other not in self.denied}
        rivals |= {letter for letter, place in self.last_hedged.items() if place >= head.end}
        if self.last_retracted.get(head.letter, -1) >= head.end:
            rivals.add(_RETRACTED)
        return rivals

    def _is_hedged(self, mention: Mention) -> bool:
        return _precedes(_HEDGED_BEFORE, self.text, mention.start) or bool(_HEDGED_AFTER.match(self.text, mention.end))

    def _is_listed(self, head: Mention, other: Mention) -> bool:
        """Whether it follows the answer as the next item of a list."""
        gap = self.text[head.end : other.start]
        if re.fullmatch(r"\W*", gap) and re.compile(r"[^\w\n]*(?:\n|$|[A-Z]\b)").match(self.text, other.end):
            return True
        # Options are being gone through, one to a line, from the first.
        is_next_line = re.fullmatch(r"[^\n]*\s*\n\W*", gap) and self._opens_line(head)
        return bool(is_next_line) and (head.letter, other.letter) == ("A", "B")

    def _endorsed(self) -> set[str]:
        """As in "C is correct"."""
        runs = [run for run in self._runs() if _ENDORSED.match(self.text, run[-1].end)]
        meant = [run for run in runs if not _UNSURE.search(self._clause(run[0]))]
        return {letter for run in meant for letter in self._with_rivals(run[::-1])}

    def _set_apart(self) -> set[str]:
        """An option that opens the reply as a sentence of its own, or is alone on its last line."""
        last_line = self.text.rfind("\n") + 1
        picked: set[str] = set()
        for start in {0, last_line}:
            heads = self._heads(start)
            if not heads or heads[0] in self.denied:
                continue
            is_alone = re.compile(r"[)\]}\"]*(?:\.? ?(?:\n|$)|\u3002)").match(self.text, heads[0].end)
            others = [other for other in self.mentions if other.letter != heads[0].letter and other not in self.denied]
            if is_alone and not any(self._opens_line(other) and self._is_item(other) for other in others):
                picked |= self._with_rivals(heads)
                if start and (self._is_hedged(heads[0]) or _precedes(_DENIED_BEFORE, self.text, start)):
                    return set()
        # Option texts that are listed line by line pick nothing.
        starts = [0, *(newline.end() for newline in re.finditer(r"\n\W*", self.text))] if picked and last_line else []
        return picked | {other.letter for start in starts for other in self.options.spelled_at(self.text, start)}

    def _opens_line(self, mention: Mention) -> bool:
        return not self.text[self.text.rfind("\n", 0, mention.start) + 1 : mention.start].strip(" -([")

    def _is_item(self, mention: Mention) -> bool:
        return not re.match(r" [a-z]", self.text[mention.start + 1 : mention.start + 3])

    def _named(self, start: int, end: int) -> set[str]:
        """Every option named in that stretch, but for those it rules out. Nothing if it is unsure of its only one."""
        named = [mention for mention in self.mentions if start <= mention.start < end and mention not in self.denied]
        letters = {mention.letter for mention in named}
        if len(letters) != 1:
            return letters
        is_denied = any(mention.letter in letters for mention in self.denied)
        if is_denied or _UNSURE.search(self._clause(named[-1])):
            return set()
        return letters | self._rivals(named[-1])

    def _clause(self, mention: Mention) -> str:
        """The words around a mention."""
        before = _CLAUSE_END.split(self.text[max(0, mention.start - 2 * _NEAR) : mention.start])[-1]
        return f"{before} {self.text[mention.end : self._find(_CLAUSE_END, mention.end)]}"

    def _find(self, pattern: re.Pattern[str], start: int) -> int:
        match = pattern.search(self.text, start)
        return match.start() if match else len(self.text)


def _marked_picks(content: str, options: Options) -> set[str]:
    """What a box or an answer tag picks. A formula picks nothing."""
    picked = _Reply(content.replace("<answer>", " "), options).picks()
    is_run_of_letters = len(content) > 1 and list(content) == sorted(set(content) & options.texts.keys())
    return set(content) if is_run_of_letters and not picked else picked


def chosen(reply: str, options: Options) -> set[str]:
    """The letters that the reply puts forward. More than one entry means that it hedges or retracts."""
    return _Reply(clean(reply), options).picks()
