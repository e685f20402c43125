"""Rewriting an answer in one notation, and taking it apart. Nothing here needs SymPy."""

import re
import unicodedata
from decimal import Decimal
from fractions import Fraction

_FUNCTIONS = r"(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|exp|sqrt|pi|max|min|gcd"
WORD = re.compile(
    rf"(?<![\\a-zA-Z])(?<!begin\{{)(?<!end\{{)(?!(?:{_FUNCTIONS})\b)"
    r"(?:[a-zA-Z]{4,}|(?i:the|and|are|for|not|but|per|all|any|get|has|is|or|so|of|to|in|if|it|we|as))(?![a-zA-Z])"
)
_SYMBOLS = str.maketrans(
    {
        "\N{MINUS SIGN}": "-",
        "\N{EN DASH}": "-",
        "\N{FRACTION SLASH}": "/",
        "\N{MULTIPLICATION SIGN}": r"\times ",
        "\N{UNION}": r"\cup ",
        "°": r"^\circ ",
        **{
            symbol: f"\\{name} "
            for symbol, name in zip(
                "·⋅÷±∞π√∩∈≤≥⩽⩾≠≈∅θβλ",
                re.findall(
                    r"\w+",
                    "cdot cdot div pm infty pi sqrt cap in le ge le ge ne approx emptyset theta beta lambda",
                ),
                strict=True,
            )
        },
    }
)
_TEXT = r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox|operatorname)\s*\{([^{}]*)\}"
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        # An unescaped backslash in JSON turns \t and \f into control characters.
        (r"\t(?=ext|imes|heta)", r"\\t"),
        (r"\f(?=rac)", r"\\f"),
        (r"(?<=\d)(?:,\\!|\{,\}|\\,) ?(?=\d{3}(?!\d))", ""),
        (r"\\\\", r"\\\\ "),
        (r"\\?\$|[€£¥]|(?<!\\)\\[()\[\]!]|\\(?:left|right|[bB]igg?[lr]?|displaystyle)(?![a-zA-Z])\.?", ""),
        (r"(?<!\\)\\[,;: ]|\\q?quad|~|\s+", " "),
        (r" +", " "),
        (r"^[ *`]+|[ *`]+(?=\.?$)", ""),
        (r"\*\*", "^"),
        (r"\\[dtc](frac|binom)", r"\\\1"),
        (r"\\([lg]e)q(?:slant)?", r"\\\1 "),
        (r"<=", r"\\le "),
        (r">=", r"\\ge "),
        (r"\\lt\b", "<"),
        (r"\\gt\b", ">"),
        (r"\\varnothing", r"\\emptyset"),
        (r"\+ ?\\infty", r"\\infty"),
        (r"\\?%|\\text\{ ?percent\}|\bpercent\b", r"\\%"),
        (r"(?<=\d) ?(?:\u00b0|\^ ?\{? ?\\circ ?\}?) ?[CF]\b", ""),
        (r"\^ ?\{ ?\\circ ?\}|\^ ?\\circ|\\degree|\\text\{ ?degrees?\}|\bdegrees?\b", r"^\\circ"),
        (r"(?<![\\a-zA-Z])(sqrt|pi|sin|cos|tan|ln|log)\b", r"\\\1"),
        (r"(\^|\\sqrt) ?\(([^()]*)\)", r"\1{\2}"),
        (r"\\frac ?(\d) ?(\d)", r"\\frac{\1}{\2}"),
        (r"(\^|\\sqrt) ?(-?\d+(?:\.\d+)?)", r"\1{\2}"),
        (r"(?<=\d)(?:\^\{?(?:\\text\{)?)?(?:st|nd|rd|th)\b(?:(?<=[a-z])\}{1,2}(?= |$))?", ""),
        (r"\.(?= ?[)\]]|\s*$)", ""),
    ]
]
_SCALES = {"thousand": 3, "million": 6, "billion": 9}
_SHORT_UNITS = r"[ckm]m|[km]g|m[lL]|ft|in|lbs?|oz|hrs?|min|sec|mph|m/s|km/h|k?Hz|k?Pa|k[JWN]|USD|[dD]ay|rad"
_UNIT = re.compile(
    r"(?:(?<=[\d})])|(?<=\\pi))(?:(?: ?\\(?:text|mathrm|mbox) ?\{[^{}\d]*(?:\^\{-?\d\} ?)?\}(?: ?/| ?\\cdot)?"
    rf"| ?(?:{_SHORT_UNITS})\b| [a-zA-Z][a-z]{{3,}}\b(?: [a-z]{{2,}}\b)*+)(?:\^\{{-?\d\}})?){{1,4}} ?$"
)
_NOT_UNIT = re.compile(r"\b(?:or|not|[ap]\.?m|squared|cubed|factorial|hundred|dozen|[eiπ])\b", re.I)
_PLAIN = re.compile(r"[-+]?(?:\d{1,3}(?:,\d{3})+|\d+|(?=\.\d))(?:\.\d+)?(?:[eE][-+]?\d{1,3})?")
_FRACTION = re.compile(r"(-?)(?:(\d+) (?=\d)|(\d+) ?(?=\\))?(?:(\d+) ?/ ?(\d+)|\\frac ?\{(\d+)\} ?\{(\d+)\})")
_LONGEST_NUMBER = 1000


def normalise(text: str) -> str:
    """LaTeX without delimiters, spacing, currency, units or styles."""
    text = re.sub("[⁻⁰¹²³⁴-⁹]+", lambda power: f"^{{{power[0]}}}", text.strip(" \n"))
    text = re.sub("(?<=\\d)(?=[¼-¾⅐-⅞])", " ", text)
    text = unicodedata.normalize("NFKC", text).translate(_SYMBOLS)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    for word, power in _SCALES.items():
        scaled = rf"(?<![\d.])(\d{{1,9}}(?:\.\d+)?) ?(?:{word}\b|\\text\{{ ?{word}[a-z ]*\}})"
        for found in re.finditer(scaled, text):
            text = text.replace(found[0], f"{Decimal(found[1]).scaleb(power):f}", 1)
    text = _without_unit(text.strip())
    text = _without_unit(" ".join(re.sub(_TEXT, r" \1 ", text).split()).rstrip(" ."))
    return re.sub(r"^([-+]) ", r"\1", text)


def _without_unit(text: str) -> str:
    unit = _UNIT.search(text, max(0, len(text) - 80))
    return text[: unit.start()] if unit and not _NOT_UNIT.search(unit[0]) else text


def plain_number(text: str) -> Fraction | None:
    """The value of an integer or a decimal."""
    if len(text) > _LONGEST_NUMBER or not _PLAIN.fullmatch(text):
        return None
    return Fraction(Decimal(text.replace(",", "")))


def rational(text: str) -> Fraction | None:
    """The value of an integer, a decimal, a fraction or a mixed number."""
    found = _FRACTION.fullmatch(text) if len(text) <= _LONGEST_NUMBER else None
    if not found:
        return plain_number(text)
    *whole, top, bottom = (int(part) for part in found.groups()[1:] if part)
    return (sum(whole) + Fraction(top, bottom)) * (-1 if found[1] else 1) if bottom else None


def closing(text: str, start: int) -> int | None:
    """Where the brace at `start` closes."""
    depth = 0
    for token in re.compile(r"\\.|[{}]").finditer(text, start):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            return token.start()
    return None


def split(text: str, separator: str) -> list[str]:
    """The parts between matches of `separator` that lie outside all brackets."""
    parts, depth, start = [], 0, 0
    for token in re.finditer(rf"(?P<cut>{separator})|(?P<open>[(\[{{]|\\begin)|[)\]}}]|\\end", text):
        if token["cut"] is None:
            depth += 1 if token["open"] else -1
        elif depth == 0:
            parts.append(text[start : token.start()].strip())
            start = token.end()
    return [*parts, text[start:].strip()]


def inside(text: str, opening: str, close: str) -> str | None:
    """What one pair of brackets around the whole text holds."""
    if not (text.startswith(opening) and text.endswith(close)):
        return None
    content, depth = text[len(opening) : -len(close)], 0
    for bracket in re.findall(r"[()\[\]{}]", content):
        depth += 1 if bracket in "([{" else -1
        if depth < 0:
            return None
    return content.strip()


def items(text: str) -> list[str]:
    """The members of a list or a finite set, with both signs of each plus-or-minus."""
    if plain_number(text) is not None:
        return [text]
    members = inside(text, r"\{", r"\}")
    if members is not None and not re.search(r"[|:]|\\mid", members):
        text = members
    found = []
    for item in filter(None, split(text, r"[,;]|\b(?:and|or)\b")):
        signs = "+-" if item.count(r"\pm") == 1 else [r"\pm"]
        found += [normalise(item.replace(r"\pm", sign)).removeprefix("+") for sign in signs]
    return found
