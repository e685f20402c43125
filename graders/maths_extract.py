"""Finding what a reply gives as its final answer."""

import re

from .maths_notation import FOREIGN, PARTS, SCALE, WORD, closing, normalise, plain_number
from .phrases import DOUBT, FOREIGN_STATEMENT, LATE_NEGATION, NEGATION, TAGGED, is_supposed

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_ENGLISH_STATEMENT = r"\banswer\b\**(?: is\b| would be\b| should be\b| ?[:=\uff1a])"
_STATED = re.compile(rf"(?:{_ENGLISH_STATEMENT}|{FOREIGN_STATEMENT})[:\uff1a*\s]*", re.I)
# What follows "the answer is" may describe the answer without giving it.
_DESCRIPTION = re.compile(
    r"(?:an? )?\$?\d+\$?(?:[ -]digits?\b|位数"
    r"| (?:times|more|less|greater|smaller|larger)(?: \w+)? (?:than|the|as|that)\b)"
    r"|(?:not|an? (?:multiple|divisor|factor|power)|divisible|between|(?:less|more|greater|smaller|larger) than)\b"
)
_LABELLED = re.compile(r"(?:####|^A:)[ \t]*(.*)", re.M)
_SENTENCE_END = re.compile(r"\.\s|[\n\u3002]")
_MATH = re.compile(r"\$\$[^$]+\$\$|\$[^$]+\$|\\\((?:(?!\\\().)+?\\\)|\\\[(?:(?!\\\[).)+?\\\]", re.S)
_DIGITS = (
    r"(?:\d{1,3}(?:\.\d{3})+(?:,\d+|\.\d{3})|\d{1,2}(?:,\d\d)+,\d{3}"
    r"|(?:\d{1,3}(?:(?:[ '\u00a0\u2009\u202f]|\\,)\d{3}(?!\d))+"
    r"|\d+(?:(?:,|\{,\})\d{3}(?!\d))*)(?:(?:\.|,|\{,\})\d+)?|\.\d+)"
)
_VALUE = re.compile(
    rf"(?<![\da-zA-Z_.\u0370-\u03ff])(?:(?<!\))[-\u2212负])?(?:\\?\$)?(?:\\[dt]?frac\{{\d+\}}\{{\d+\}}|{_DIGITS}(?:/\d+|e[-+]?\d+)?)"
    rf"(?:\\?%|分之\d+| {PARTS}|(?: ?{SCALE})*)"
)
_OPERAND = re.compile(
    r"(?:[\d)}] *(?:[-+*/^x\u00d7\u00f7\u2212]|\\times|\\cdot|\\div)|[\^_\u221a\u00b1]|\\sqrt|\\pm|sqrt|根号"
    r"|\b(?:root of|negative of|minus|twice|(?:half|thirds?|quarters?) of)"
    r"|\banswer is (?:at least|at most|\w+ than))[ ({$]*$"
)
_FACTOR = re.compile(r" *(?:\^|\\pi|\u03c0|\\sqrt|\u221a)|[a-z]\b")
_UNIT_POWER = re.compile(
    r"(?<=\d)(?:\\[,; ]|[ ~])*(?:\^ ?\{? ?\\circ ?\}?"
    r"|(?:\\(?:text|mathrm) ?\{[ a-zA-Z/]+\}|[ckm]m|ft|(?<= )(?:m/s|m|in|units?))"
    r"\$?\^(?:[23]|\{[23]\})|\\(?:text|mathrm) ?\{[ a-zA-Z/]+\^[23]\})"
)
_BOLD = re.compile(r"\*\*(?<![\d)]\*\*)([^*\n]+)\*\*|\\(?:textbf|mathbf) ?\{([^{}]+)\}")
_DENIED = re.compile(rf"{NEGATION}(?: be| equal to| equal)?[ $*]*$", re.I)
_DENIED_LATE = re.compile(rf"\w?{LATE_NEGATION}|[*$]* is (?:wrong|incorrect)\b")
_DENIED_BOX = re.compile(rf"{NEGATION}(?: be| equal to| equal)?[ $*]*\\boxed", re.I)
_RESULT = re.compile(r"(?:=|\b(?:is|are|equals|gets?|gives?|ha(?:s|ve)|makes?|so|total of)|[是为得有])[ $\\(]*$")
_CIRCUMSTANCE = re.compile(
    r"\b(?:for|after|in|on|over|from|with|among|across|during|below|above|under|than|all|the|out of|each of)[ $]*$",
    re.I,
)
_EITHER_FORMULA = re.compile(rf"(?:\$|\\\)),? ?{DOUBT} ?(?:\$|\\\()")
_UNSETTLED = re.compile(
    rf"{DOUBT}|{NEGATION}|{LATE_NEGATION}|[大小多少]于|^\W*(?:text\w*\W+)?(?:at most|at least|up to)\b", re.I
)
_OPENS_IN_WORDS = re.compile(rf"\W*(?:\\text\w*\{{)?(?:[A-Za-z']+,? (?:[A-Za-z']+\b|\d+ [a-z]+,? [a-z])|{FOREIGN})")
_LISTING = re.compile(
    rf"(?:[\s,;|*$()\[\]\\?\u3001\uff0c\uff1b和与と-]|\.\s|\band\b)*|\D{{0,20}}{DOUBT}[^\d=]{{0,20}}", re.I
)
_ALTERNATIVE = re.compile(rf"\D{{0,20}}?{DOUBT}[^\d=]{{0,20}}?(?P<value>{_VALUE.pattern})", re.I)
_SECOND_GUESS = re.compile(
    rf"[}}$\s,\uff0c]*{DOUBT}\D{{0,12}}?(?P<value>{_VALUE.pattern})\s*(?:$|[.,\u3002]|{DOUBT})", re.I
)


def boxes(text: str) -> list[str] | None:
    """The contents of each box, or None if one is never closed."""
    found, position = [], 0
    while box := _BOX.search(text, position):
        if text.startswith("{", box.end()):
            end = closing(text, box.end())
            if end is None:
                return None
            found.append(text[box.end() + 1 : end])
        elif bare := re.compile(r"[^\s$]+").match(text, box.end()):
            found.append(bare[0])
            end = bare.end()
        else:
            return None
        position = end
    return [content for content in found if content.strip()]


def final_answers(reply: str, numeric: bool) -> list[str]:
    """Everything that the reply puts forward as final. `numeric` says that a plain number is expected."""
    boxed = boxes(reply)
    if boxed is None or (boxed and _DENIED_BOX.search(reply)) or re.search(r"\\b(?:o(?:xe?)?)?$", reply):
        return []
    if boxed and numeric:  # A box does not settle it if the reply goes on to offer another answer.
        after = reply[reply.rindex(boxed[-1]) + len(boxed[-1]) :]
        doubt = _SECOND_GUESS.match(after)
        boxed += [*([doubt["value"]] if doubt else []), *_statements(after, numeric)]
    if marked := boxed or _tagged(reply) or _statements(reply, numeric):
        return marked
    reply = reply.strip()
    if numeric:
        is_formula = re.search(r"[\\^\u03c0\u221a]", reply) and not re.search(r"[=\n]", reply)
        if (is_formula and not _is_prose(reply)) or re.fullmatch(r"\d+ ?: ?\d+", reply):
            return [reply]
        return _bold_numbers(reply) or _last_number(reply)
    return _last_formula(reply)


def in_sentence(answer: str, numeric: bool) -> list[str]:
    """The values that an answer gives if it is a sentence, such as "She pays $64 in total."."""
    if not _OPENS_IN_WORDS.match(answer) or _UNSETTLED.search(answer):
        return []
    if stated := _statements(answer, numeric):
        return stated
    if not numeric:
        return _last_formula(answer.strip())
    if settled := _bold_numbers(answer) or ("=" in answer and _last_number(answer)):
        return settled
    text = _UNIT_POWER.sub(" ", answer)
    values = list(_VALUE.finditer(text))
    if any(_is_operand(value) for value in values):
        return []
    # In "After 3 days she has 31", the 3 only sets the scene.
    results = [value for value in values if not _CIRCUMSTANCE.search(_before(value))]
    return [value[0] for value in results or values if not _before(value).endswith("than ")]


def stated_in_solution(solution: str) -> str | None:
    """The answer that a worked solution states last, or gives in a sentence that concludes it."""
    if claims := _claims(solution):
        sentence = _opening_sentence(claims[-1]).strip()
        if not _is_prose(sentence):
            return sentence or None
        # "18 dollars, since ..." gives a number, and "$x + 1$, as claimed" a formula.
        opening = _MATH.match(sentence)
        if opening and not _MATH.search(sentence, opening.end()):
            return opening[0]
        found = _stated(sentence, sentence) if _VALUE.match(sentence) else in_sentence(sentence, "\\" not in sentence)
        return found[0] if len(found) == 1 else sentence
    *working, last = _SENTENCE_END.split(solution.strip().rstrip("\u3002"))
    if not working or not re.match(r"(?:So|Thus|Hence|Therefore)\b|所以|因此|故", last.strip()):
        return None
    has_formula = _MATH.search(last) and re.search(r"[\\^=]|\d[a-z]\b", last)
    found = _last_formula(last) if has_formula else in_sentence(last, numeric=True)
    return found[0] if len(found) == 1 else None


def _is_prose(text: str) -> bool:
    text = normalise(text)
    return bool(WORD.search(text) or re.search(FOREIGN, text))


def _tagged(reply: str) -> list[str]:
    guess = _SECOND_GUESS.match(reply.rpartition("</answer>")[2]) if "</answer>" in reply else None
    found = TAGGED.findall(reply)
    return [*found, guess["value"]] if found and guess else found


def _claims(text: str) -> list[str]:
    """What follows each "the answer is" that is meant, up to the next."""
    statements = list(_STATED.finditer(text))
    ends = [*(statement.start() for statement in statements[1:]), len(text)]
    return [
        text[statement.end() : end]
        for statement, end in zip(statements, ends, strict=False)
        if not is_supposed(text, statement.start()) and not _DESCRIPTION.match(text, statement.end())
    ]


def _opening_sentence(text: str) -> str:
    display = _MATH.match(text) if text.startswith(("$$", "\\[")) else None
    return display[0] if display else _SENTENCE_END.split(text, maxsplit=1)[0]


def _statements(reply: str, numeric: bool) -> list[str]:
    """What follows each "the answer is", "####" and "A:"."""
    found = []
    for rest in _claims(reply):
        if re.match(r"1\. \S", rest) and re.search(r"\n2\. ", rest):  # A heading over numbered steps.
            continue
        sentence = _opening_sentence(rest)
        found += _stated(sentence, rest) if numeric else _last_formula(sentence)
    labelled = list(_LABELLED.finditer(reply))
    ends_labelled = bool(labelled) and not reply[labelled[-1].end() :].strip()
    for label in labelled:
        # Elsewhere "####" is a heading, and "A:" an item of a list.
        is_number = plain_number(normalise(label[1])) is not None and not re.match(r"\d+\. ", label[1])
        if (ends_labelled and label is labelled[-1]) or (is_number and (ends_labelled or label[0][0] == "#")):
            found += _stated(label[1], label[1]) if numeric else _last_formula(label[1])
    return found


def _stated(sentence: str, rest: str) -> list[str]:
    """The number that opens a statement, with any alternative that follows it."""
    if _EITHER_FORMULA.search(sentence):
        return _MATH.findall(sentence)
    sentence = re.sub(
        r"(?<=\d) \([\d\s.,$]+[-+*/x\u00d7][-+*/x\u00d7\d\s.,$]+\)\.?$", "", sentence
    )  # As in "18 (9 * 2)".
    if (
        sentence.count("=") == 1
        and re.search(r"\d.* [-+*/x\u00d7] .*\d.*=", sentence)
        and not re.search(DOUBT, sentence)
    ):
        rest = rest.partition("=")[2].lstrip()
        sentence = sentence.partition("=")[2].lstrip()
    if re.search(FOREIGN, sentence):
        return _stated_abroad(sentence, rest)
    word = WORD.search(
        re.sub(rf"\\(?:text|mathrm)\w*\{{[^{{}}]*\}}|{SCALE}|{PARTS}", lambda m: "#" * len(m[0]), sentence)
    )
    head = sentence[: word.start()] if word else sentence
    if not re.search(r"\d", head):
        return []
    if word and word[0] == "and" and _VALUE.match(sentence[word.end() :].lstrip()):
        return [sentence]
    alternative = _ALTERNATIVE.match(rest, len(head))
    return [head.rstrip(" ,;(!*"), *([alternative["value"]] if alternative else [])]


def _stated_abroad(sentence: str, rest: str) -> list[str]:
    """As `_stated`, where no English word marks the end of the number."""
    clause = re.split(r"[,\uff0c\uff1b](?! ?\d)", sentence)[0]
    alternative = _ALTERNATIVE.match(rest, len(clause))
    found = in_sentence(clause, numeric=True) or ([clause] if re.search(r"\d", clause) else [])
    return [*found, alternative["value"]] if found and alternative else found


def _before(value: re.Match[str]) -> str:
    return value.string[max(0, value.start() - 20) : value.start()]


def _is_operand(value: re.Match[str]) -> bool:
    return bool(_OPERAND.search(_before(value)) or _FACTOR.match(value.string, value.end()))


def _is_denied(value: re.Match[str]) -> bool:
    return bool(_DENIED.search(_before(value)) or _DENIED_LATE.match(value.string, value.end()))


def _bold_numbers(reply: str) -> list[str]:
    """The bold numbers of the last sentence with a number, unless it goes on to another result."""
    if "**" not in reply and "bf" not in reply:
        return []
    sentences = _SENTENCE_END.split(_UNIT_POWER.sub(" ", reply))
    sentence = next((text for text in reversed(sentences) if _VALUE.search(text)), "")
    headings = re.compile(r"\*\*(?:(?:Step|Case|Part|Method) \d|\d+\. )|.*:\*\*$")
    spans = [bold.span() for bold in _BOLD.finditer(sentence) if not headings.match(bold[0])]
    values = list(_VALUE.finditer(sentence))
    places = {place for span in spans for place in range(*span)}
    bold = [value for value in values if value.start() in places]
    if not bold or any(_is_denied(value) or _is_operand(value) for value in bold):
        return []
    if len(bold) > 1 and ("=" in sentence or len(bold) > len(spans)):
        return []
    later = [value for value in values if value.start() > bold[-1].start()]
    if any(_RESULT.search(_before(value)) for value in later):
        return []
    earlier = [value for value in values if value.start() < bold[0].start()]
    pairs = [*((value, bold[0]) for value in earlier[-1:]), *((bold[-1], value) for value in later[:1])]
    listed = [value for a, b in pairs if _LISTING.fullmatch(sentence[a.end() : b.start()]) for value in (a, b)]
    return [value[0] for value in [*bold, *listed] if not _is_operand(value)]


def _last_number(reply: str) -> list[str]:
    """The last number, with the one before it if the two are listed as candidates."""
    if "^" in reply:
        reply = _UNIT_POWER.sub(" ", reply)
    values = list(_VALUE.finditer(reply))
    if values and _is_denied(values[-1]):
        # "6, not 5" gives 6. An earlier number in any other place is only working.
        denied = values.pop()
        if not values or not re.fullmatch(rf"[^\d.\n]{{0,15}}{NEGATION}\W*", reply[values[-1].end() : denied.start()]):
            return []
    values = values[-2:]
    if not values or _is_operand(values[-1]) or _is_denied(values[-1]):
        return []
    first, last = values[0], values[-1]
    between = reply[first.end() : last.start()]
    if first is not last and between == " " and "/" in last[0]:
        return [reply[first.start() : last.end()]]
    if first is not last and not _is_operand(first) and _LISTING.fullmatch(between):
        return [first[0], last[0]]
    return [last[0]]


def _last_formula(text: str) -> list[str]:
    """The text itself if it is a bare answer. In prose, the last run of formulas joined by commas, "and" or "or"."""
    formulas = list(_MATH.finditer(text))
    if not _is_prose(text) or not (formulas or re.search(r"\d", text)):
        return [text] if text.strip() else []
    if not formulas:
        tail = re.split(r"\b(?:is|are|equals|get|be)\b:?|: |(?<!不)[是为為は\uff1a]", text.strip().rpartition("\n")[2])[
            -1
        ]
        return [tail]
    start = len(formulas) - 1
    while start and _LISTING.fullmatch(text[formulas[start - 1].end() : formulas[start].start()]):
        start -= 1
    return [text[formulas[start].start() : formulas[-1].end()]]
