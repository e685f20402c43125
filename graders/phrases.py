"""Patterns for how replies state, doubt and deny an answer, shared by the graders that read prose."""

import re

# Chinese and Japanese, which have no spaces, so that `\b` finds no edge between them and a digit or a Latin letter.
CJK = r"\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"
DOUBT = (
    r"(?:\b(?:or|maybe|perhaps|possibly|alternatively|oder|ou|или)\b"
    r"|或者|或许|或|还是|還是|也许|也可能|または|あるいは|もしくは|か(?= ?[\dA-Z])|또는|혹은|아니면)"
)
NEGATION = r"(?:\b(?:not|never|cannot|neither|nor)\b|n['\u2019]t\b|不是|不为|不选|不等于|不可能是|并非|\u2260|\\neq?\b)"
# These follow what they deny.
LATE_NEGATION = r"(?:では(?:ない|ありません)|じゃない|[이가] 아[니닙])"
FOREIGN_STATEMENT = (
    r"(?:答案?|答え|正解|解答|정답|답)[*\u3011 ]*(?:应该|应当|应|就)?(?:是|为|為|は|은|[:\uff1a])|\u3010答案\u3011"
    r"|\b(?:antwort|respuesta|resposta|réponse|risposta|ответ)(?: (?:correcta|correcte|correta|finale?))?"
    r"\**(?: (?:ist|lautet|es|est|é|è)\b| ?:)"
)
TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.S)

_SUPPOSITION = re.compile(
    r"(?:\b(?:if|whether|unless|suppos(?:e|ing)|assum(?:e|ing))(?: that)?(?: [a-z]+){0,2} "
    r"|(?:如果|假设|假如|若|もし)\w{0,2})$",
    re.I,
)


def is_supposed(text: str, start: int) -> bool:
    """Whether the statement at `start` is only tried out, as in "If the answer is 8, ..."."""
    return bool(_SUPPOSITION.search(text, max(0, start - 40), start))
