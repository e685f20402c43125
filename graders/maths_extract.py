"""Finding what a reply gives as its final answer."""

import re

from .maths_notation import WORD, closing, normalise, plain_number

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.S)
_STATED = re.compile(r"\banswer\b\**(?: is\b| would be\b| should be\b| ?[:=])[:*\s]*", re.I)
_LABELLED = re.compile(r"(?:####|^A:)[ \t]*(.*)", re.M)
_SENTENCE_END = re.compile(r"\.\s|\n")
_MATH = re.compile(r"\$\$[^$]+\$\$|\$[^$]+\$|\\\((?:(?!\\\().)+?\\\)|\\\[(?:(?!\\\[).)+?\\\]", re.S)
_DIGITS = r"(?:\d+(?:(?:,|\{,\})\d{3}(?!\d))*(?:\.\d+)?|\.\d+)"
_VALUE = re.compile(
    rf"(?<![\w.])(?:(?<!\))[-\u2212])?(?:\\?\$)?(?:\\[dt]?frac\{{\d+\}}\{{\d+\}}|{_DIGITS}(?:/\d+|e[-+]?\d+)?)"
    r"(?:\\?%| (?:thousand|million|billion)\b)?"
)
_OPERAND = re.compile(
    r"(?:[\d)}] *(?:[-+*/^x\u00d7\u00f7\u2212]|\\times|\\cdot|\\div)|[\^_\u221a\u00b1]|\\sqrt|\\pm|sqrt)[ ({$]*$"
)
_FACTOR = re.compile(r" *(?:\^|\\pi|\u03c0|\\sqrt|\u221a)|[a-z]\b")
_DOUBT = r"\b(?:or|maybe|perhaps|possibly|alternatively)\b"
_LISTING = re.compile(rf"(?:[\s,;|*$()\[\]\\?-]|\.\s|\band\b)*|\D{{0,20}}{_DOUBT}[^\d=]{{0,20}}", re.I)
_ALTERNATIVE = re.compile(rf"\D{{0,20}}?{_DOUBT}[^\d=]{{0,20}}?(?P<value>{_VALUE.pattern})", re.I)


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
    if boxed is None or re.search(r"\\b(?:o(?:xe?)?)?$", reply):
        return []
    if boxed and numeric:  # A box does not settle it if the reply goes on to offer another answer.
        after = reply[reply.rindex(boxed[-1]) + len(boxed[-1]) :]
        doubt = re.match(rf"[}}$\s,]*{_DOUBT}\D{{0,12}}?(?P<value>{_VALUE.pattern})\s*(?:$|[.,]|or\b)", after, re.I)
        boxed += [*([doubt["value"]] if doubt else []), *_statements(after, numeric)]
    if marked := boxed or _TAGGED.findall(reply) or _statements(reply, numeric):
        return marked
    reply = reply.strip()
    if numeric:
        is_formula = re.search(r"[\\^\u03c0\u221a]", reply) and not re.search(r"[=\n]", reply)
        return [reply] if is_formula and not _is_prose(reply) else _last_number(reply)
    return _last_formula(reply)


def _is_prose(text: str) -> bool:
    return bool(WORD.search(normalise(text)))


def _statements(reply: str, numeric: bool) -> list[str]:
    """What follows each "the answer is", "####" and "A:"."""
    found = []
    for rest in _STATED.split(reply)[1:]:
        if re.match(r"1\. \S", rest) and re.search(r"\n2\. ", rest):  # A heading over numbered steps.
            continue
        display = _MATH.match(rest) if rest.startswith(("$$", "\\[")) else None
        sentence = display[0] if display else _SENTENCE_END.split(rest, maxsplit=1)[0]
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
    sentence = re.sub(
        r"(?<=\d) \([\d\s.,$]+[-+*/x\u00d7][-+*/x\u00d7\d\s.,$]+\)\.?$", "", sentence
    )  # As in "18 (9 * 2)".
    if (
        sentence.count("=") == 1
        and re.search(r"\d.* [-+*/x\u00d7] .*\d.*=", sentence)
        and not re.search(_DOUBT, sentence)
    ):
        rest = rest.partition("=")[2].lstrip()
        sentence = sentence.partition("=")[2].lstrip()
    word = WORD.search(
        re.sub(r"\\(?:text|mathrm)\w*\{[^{}]*\}|thousand|[mb]illion", lambda m: "#" * len(m[0]), sentence)
    )
    head = sentence[: word.start()] if word else sentence
    if not re.search(r"\d", head):
        return []
    if word and word[0] == "and" and _VALUE.match(sentence[word.end() :].lstrip()):
        return [sentence]
    alternative = _ALTERNATIVE.match(rest, len(head))
    return [head.rstrip(" ,;(!*"), *([alternative["value"]] if alternative else [])]


def _last_number(reply: str) -> list[str]:
    """The last number, with the one before it if the two are listed as candidates."""
    values = list(_VALUE.finditer(reply))[-2:]

    def is_operand(value: re.Match[str]) -> bool:
        before = reply[max(0, value.start() - 20) : value.start()]
        return bool(_OPERAND.search(before) or _FACTOR.match(reply, value.end()))

    if not values or is_operand(values[-1]):
        return []
    first, last = values[0], values[-1]
    between = reply[first.end() : last.start()]
    if first is not last and between == " " and "/" in last[0]:
        return [reply[first.start() : last.end()]]
    if first is not last and not is_operand(first) and _LISTING.fullmatch(between):
        return [first[0], last[0]]
    return [last[0]]


def _last_formula(text: str) -> list[str]:
    """The text itself if it is a bare answer. In prose, the last run of formulas joined by commas, "and" or "or"."""
    formulas = list(_MATH.finditer(text))
    if not _is_prose(text) or not (formulas or re.search(r"\d", text)):
        return [text] if text.strip() else []
    if not formulas:
        tail = re.split(r"\b(?:is|are|equals|get|be)\b:?|: ", text.strip().rpartition("\n")[2])[-1]
        return [tail]
    start = len(formulas) - 1
    while start and _LISTING.fullmatch(text[formulas[start - 1].end() : formulas[start].start()]):
        start -= 1
    return [text[formulas[start].start() : formulas[-1].end()]]
