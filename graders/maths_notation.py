"""Rewriting an answer in one notation, and taking it apart. Nothing here needs SymPy."""

import functools
import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction

from .phrases import CJK, DOUBT, FOREIGN_STATEMENT, LATE_NEGATION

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
        "\N{IDEOGRAPHIC FULL STOP}": ".",
        "\N{IDEOGRAPHIC COMMA}": ", ",
        "\N{ARABIC DECIMAL SEPARATOR}": ".",
        "\N{ARABIC THOUSANDS SEPARATOR}": ",",
        "\N{FOR ALL}": r"\forall ",
        "\N{THERE EXISTS}": r"\exists ",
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
_EMPHASIS = re.compile(
    r"\\(?:boldsymbol|bm|pmb|bold|mathsf|mathtt|textsf|texttt|emph|underline|boxed|(?:text)?color ?\{\w+\}) ?(?=\{)"
)
_LABEL = re.compile(
    rf"^(?:(?:the )?(?:final |correct )?(?:answer|ans)(?: is\b ?:?| ?[:=])|{FOREIGN_STATEMENT}) ?", re.I
)


def _repeating(decimal: re.Match[str]) -> str:
    """A repeating decimal as a fraction. The groups are the whole part, the fixed digits and the period."""
    whole, fixed, *parts = decimal.groups("")
    period = re.sub(r"\D", "", "".join(parts))
    tail = Fraction(int(period), 10 ** len(period) - 1)
    value = (int(whole + fixed or "0") + tail) / 10 ** len(fixed)
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


_RULES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    # An unescaped backslash in JSON turns \t and \f into control characters.
    (r"\t(?=ext|imes|heta)", r"\\t"),
    (r"\f(?=rac)", r"\\f"),
    # Escaping twice doubles them. In a matrix, two backslashes end a row.
    (r"(?s)\A(?!.*\\begin).*\\\\[a-z]{2}.*", lambda text: text[0].replace("\\\\", "\\")),
    (r"<sup>([^<]*)</sup>", r"^{\1}"),
    (r"<sub>([^<]*)</sub>", r"_{\1}"),
    (r"\\(?:color ?\{\w+\}|(?:bf|rm|[lL]arge)\b)", ""),
    (r"(?<![\d.])0\{,\}(?=\d)", "0."),
    (r"(?<![\d.,])\d{1,3}(?:\.\d{3})+(?=\{,\}\d)", lambda whole: whole[0].replace(".", "") + "\\!"),
    (r"(?<=\d)\\!\{,\}", "."),
    (r"(?<=\d)\{,\}(?=\d\d(?:\{,\}\d\d)*\{,\}\d{3})", ""),
    (r"(?<=\d)(?:,\\!|\{,\}|\\[,;]|['\u2019]) ?(?=\d{3}(?!\d))", ""),
    (r"(?<=\d)\{,\}(?=\d)", "."),
    (r"\\\\", r"\\\\ "),
    (r"\\?\$|[€£¥₹₩₽]|(?<!\\)\\[()\[\]!]|\\(?:left|right|[bB]igg?[lr]?|displaystyle)(?![a-zA-Z])\.?", ""),
    (r"(?<!\\)\\[,;: ]|\\q?quad|~|\s+", " "),
    (r" +", " "),
    (r"^[ *`]+|[ *`]+(?=\.?$)", ""),
    (r"(?<![\d.^_/])\d{1,3}(?: \d{3})+(?![\d/])", lambda number: number[0].replace(" ", "")),
    (r"\*\*", "^"),
    (r"[负負](?=\d)", "-"),
    (r"(?<!\d)(\d+)分之(\d+)", r"\2/\1"),
    (r"百分之([\d.]+)", r"\1%"),
    (r"或者?", " or "),
    (r"(?<![\d.])(\d{0,30})\.(\d{0,30}) ?(?:\\(?:overline|bar) ?(?:\{(\d{1,60})\}|(\d))|\((\d{1,60})\))", _repeating),
    (r"(?<![\d.])(\d{0,30})\.(\d{0,30})\\dot ?\{?(\d)\}?(?:(\d{0,60})\\dot ?\{?(\d)\}?)?", _repeating),
    (r"(?<![\d.])(\d{0,30})\.(\d{0,30}?)((?:\d[\u0304\u0305]){1,60})", _repeating),
    (r"(?<![\d.])(\d{0,30})\.(\d{0,6}?)(\d{1,6}?)\3{2,} ?(?:\.\.\.|\\[lc]?dots)$", _repeating),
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
_REWRITES = [(re.compile(pattern), replacement) for pattern, replacement in _RULES]
_POWERS_OF_TEN = {
    **{"hundred": 2, "thousand": 3, "lakh": 5, "million": 6, "crore": 7, "billion": 9, "trillion": 12},
    **{"quadrillion": 15, "tenth": -1, "hundredth": -2, "thousandth": -3, "millionth": -6, "billionth": -9},
    **{"百": 2, "千": 3, "万": 4, "萬": 4, "亿": 8, "億": 8, "천": 3, "만": 4, "억": 8},
}
# A kilogram, a kilometre and their like begin with the sign for a thousand.
SCALE = rf"(?:(?:{'|'.join(sorted(_POWERS_OF_TEN, key=len, reverse=True))})(?:s?(?![a-z克米瓦卡焦帕分])))"
_SCALED = re.compile(
    rf"(?<![\d.,])(\d[\d,]{{0,12}}(?:\.\d+)?) ?(?:({SCALE}(?: ?{SCALE})*)"
    rf"|\\(?:text|mathrm) ?\{{ ?({SCALE}(?: ?{SCALE})*)"
    r"([^{}]*)\})",
    re.I,
)
PARTS = r"(?:halves|thirds|(?:four|fif|six|seven|eigh|nin|twelf)ths)"
# Letters of the scripts that formulas do not use.
FOREIGN = rf"[{CJK}\u0400-\u052f\u0590-\u065f\u0900-\u0963\u0e00-\u0e4f\uac00-\ud7af]"
_SHORT_UNITS = r"[ckm]m|[km]g|m[lL]|ft|in|lbs?|oz|hrs?|min|sec|mph|m/s|km/h|k?Hz|k?Pa|k[JWN]|USD|[dD]ay|rad"
_UNIT = re.compile(
    r"(?:(?<=[\d})])|(?<=\\pi))(?:(?: ?\\(?:text|mathrm|mbox) ?\{[^{}\d]*(?:\^\{-?\d\} ?)?\}(?: ?/| ?\\cdot)?"
    rf"| ?{FOREIGN}++(?:[ /]{FOREIGN}++)*+| ?\({FOREIGN}+\)"
    rf"| ?(?:{_SHORT_UNITS})\b| [a-zA-Z][a-z]{{3,}}\b(?: [a-z]{{2,}}\b)*+)(?:\^\{{-?\d\}})?){{1,4}} ?$"
)
_NOT_UNIT = re.compile(
    r"\b(?:not|[ap]\.?m|squared|cubed|factorial|dozens?|[eiπ]|[a-z]+illion(?:th)?s?|half|"
    rf"{PARTS}|тыс\w*|млн|млрд|миллион\w*|миллиард\w*)\b"
    rf"|(?<![a-z]){SCALE}|{DOUBT}|{LATE_NEGATION}|以上|以下|不|半|[多余]|平方 ?\}}?$|立方 ?\}}?$",
    re.I,
)
_PLAIN = re.compile(r"[-+]?(?:\d{1,3}(?:,\d{3})+|\d+|(?=\.\d))(?:\.\d+)?(?:[eE][-+]?\d{1,3})?")
_FRACTION = re.compile(r"(-?)(?:(\d+) (?=\d)|(\d+) ?(?=\\))?(?:(\d+) ?/ ?(\d+)|\\frac ?\{(\d+)\} ?\{(\d+)\})")
_LONGEST_NUMBER = 1000


@functools.lru_cache(maxsize=1024)
def normalise(text: str) -> str:
    """LaTeX without delimiters, spacing, currency, units, styles or a label."""
    if text.isascii() and text.strip().isdigit():
        return text.strip()
    text = re.sub("[₀-₉]+", lambda index: f"_{{{index[0]}}}", _without_emphasis(text))
    text = re.sub("[⁻⁰¹²³⁴-⁹]+", lambda power: f"^{{{power[0]}}}", text.strip(" \n"))
    text = re.sub("(?<=\\d)(?=[¼-¾⅐-⅞])", " ", text)
    text = unicodedata.normalize("NFKC", text).translate(_SYMBOLS)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    text = _without_unit(_SCALED.sub(_scaled, text).strip())
    text = _without_unit(" ".join(re.sub(_TEXT, r" \1 ", text).split()).rstrip(" ."))
    return re.sub(r"^([-+]) ", r"\1", _LABEL.sub("", text))


def _without_emphasis(text: str) -> str:
    while command := _EMPHASIS.search(text):
        end = closing(text, command.end())
        if end is None:
            break
        text = text[: command.start()] + text[command.end() + 1 : end] + text[end + 1 :]
    return text


def _scaled(number: re.Match[str]) -> str:
    """A number with its scale words multiplied in."""
    if number.string[number.end() : number.end() + 1].isdigit():  # Such as 3万5千, which is a sum.
        return number[0]
    words = re.findall(SCALE, (number[2] or number[3]).lower())
    power = sum(_POWERS_OF_TEN[word.removesuffix("s")] for word in words)
    value = Decimal(number[1].replace(",", "")).scaleb(power)
    return f"{value:f}" + (rf"\text{{{number[4]}}}" if number[4] else "")


def _without_unit(text: str) -> str:
    if re.match(
        r"(?:\\text\w*\{ ?)?\([A-E]\)", text
    ):  # What follows an option's letter is its value, or another option.
        return text
    unit = _UNIT.search(text, max(0, len(text) - 80))
    return text[: unit.start()] if unit and not _NOT_UNIT.search(unit[0]) else text


def plain_number(text: str) -> Fraction | None:
    """The value of an integer or a decimal."""
    if len(text) > _LONGEST_NUMBER or not _PLAIN.fullmatch(text):
        return None
    return Fraction(Decimal(text.replace(",", "")))


def local_number(text: str) -> str:
    """A number with a decimal comma, or grouped as in Germany or India, in English notation. Other text is kept."""
    if re.fullmatch(r"-?\d{1,2}(?:,\d\d)+,\d{3}(?:\.\d+)?", text):
        return text.replace(",", "")
    if re.fullmatch(r"-?(?:0,\d+|\d+,(?:\d\d?|\d{4,})|\d{1,3}(?:\.\d{3})+(?:,\d+|\.\d{3}))(?: ?\\%)?", text):
        return text.replace(".", "").replace(",", ".")
    return text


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
