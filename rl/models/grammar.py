"""A grammar, in llguidance's Lark, for replies of a given form.

The text around an answer or a call is the model's own. Its chat template writes a sample reply, whose made-up words
are then replaced by rules.
"""

import functools
import json
import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import xxhash
from llguidance import LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer

from rl.core.forms import ReplyForm, UnsupportedForm
from rl.core.tool_calls import Schema, ToolCall
from rl.core.types import Message
from rl.models.chat import samples
from rl.models.chat.samples import ANSWER, REASONING, USER
from rl.models.chat.tool_messages import wrapped

if TYPE_CHECKING:
    from rl.models.rendering import Renderer

_CALL = ToolCall("firsttool", {"keyalpha": "valuealpha"}, "idfirstid")
_JSON_ARGUMENTS = re.compile(r'\{\s*"keyalpha"\s*:\s*"valuealpha"\s*\}')
# The lexer never goes back, so where a call is bare JSON, as in Llama 3, it has to be cut as an answer's JSON is.
_JSON_WORD = re.compile(r'("[^"]*"|[:,] ?|[{}\[\]])')
_ANY_TEXT = "/(?s:.*)/"
_LAST_TAG = re.compile(r"</[^<>]+>\Z")
_COMBINATORS = {"$ref", "allOf", "anyOf", "oneOf"}
# With free white space, a weak model can fill its whole budget with it.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?", "coerce_one_of": True}


def grammar_vocabulary(tokenizer: Any, stop_ids: Iterable[int], logits: int = 0) -> LLTokenizer:
    """A model may have more `logits` than tokens. No grammar allows those."""
    return from_tokenizer(tokenizer, max(logits, len(tokenizer)), sorted(stop_ids))


class GrammarWriter:
    """Writes the grammars for one model."""

    def __init__(self, renderer: "Renderer") -> None:
        self._renderer, self._template = renderer, renderer.template
        try:
            self.vocabulary = grammar_vocabulary(renderer.tokenizer, renderer.stop_ids)
        except ValueError as error:
            raise UnsupportedForm(f"grammars cannot use this model's tokenizer: {error}") from error
        added = {token.content: number for number, token in renderer.tokenizer.added_tokens_decoder.items()}
        # No text matches these, so a grammar names them by their ids.
        self._special = {text: number for text, number in added.items() if self.vocabulary.is_special_token(number)}
        self._fault = functools.lru_cache(64)(functools.partial(LLMatcher.validate_grammar, tokenizer=self.vocabulary))
        self._samples = functools.cache(self._write_samples)

    def grammar(self, form: ReplyForm, tools: list[Schema] | None, context: str) -> str:
        rules: list[str] = []
        choices = list(self._answers(form.schema, context, rules)) if form.schema is not None else []
        for function in (wrapped(tool)["function"] for tool in tools or ()):
            if function["name"] in form.tools:
                choices += self._calls(function, context, rules)
        grammar = "\n".join([f"start: {' | '.join(choices)}", *rules])
        if fault := self._fault(grammar):
            raise UnsupportedForm(_cause(fault))
        return grammar

    def _answers(self, schema: Schema, context: str, rules: list[str]) -> Iterator[str]:
        answer = _rule(rules, _json(schema))
        for sample in self._samples(self._prefill(context), is_call=False):
            before, _, after = sample.partition(ANSWER)
            yield f"{self._opening(before, rules)} {answer} {self._literal(after)}"

    def _calls(self, function: Schema, context: str, rules: list[str]) -> Iterator[str]:
        # Some formats spell out an id, which must differ from those of earlier calls.
        own_id = xxhash.xxh64_hexdigest(context.encode(errors="replace"))[:9]

        def named(text: str) -> str:
            return text.replace(_CALL.id, own_id).replace(_CALL.name, function["name"])

        for sample in self._samples(self._prefill(context), is_call=True):
            if arguments := _JSON_ARGUMENTS.search(sample):
                before, after = sample[: arguments.start()], sample[arguments.end() :]
                rest = f"{_rule(rules, self._arguments(function['parameters']))} {self._literal(named(after))}"
            else:
                # In a format of its own, only the call and the name are forced. The next character ends the name.
                before = sample[: sample.index(_CALL.name) + len(_CALL.name)]
                ending = self._template.special.match(sample, len(before))
                before += ending[0] if ending else sample[len(before)]
                rest = self._until_closed(sample[len(before) :], rules)
            yield f"{self._opening(named(before), rules)} {rest}"

    def _prefill(self, context: str) -> str:
        """Reasoning that the template has opened, or has closed so that there is none."""
        return context[len(self._template.without_prefill(context)) :].strip()

    def _write_samples(self, prefill: str, is_call: bool) -> list[str]:
        """A reply without reasoning and, if the model may reason after this `prefill`, one with it."""
        dialect, writer = self._template.dialect, self._renderer.writer
        reasonings = ["", REASONING] if dialect.markers or dialect.reasoning_field else [""]
        written = []
        for reasoning in reasonings:
            message: Message = samples.reply("", reasoning, [_CALL]) if is_call else samples.reply(ANSWER, reasoning)
            (exchange,) = writer.exchanges([USER, message], samples.schemas([_CALL]) if is_call else None)
            if not reasoning or self._prefill(exchange.context) == prefill:
                written.append(writer.until_end(exchange.reply, message))
        return written

    def _opening(self, text: str, rules: list[str]) -> str:
        """What comes before an answer or the arguments, with any text in place of the sample's reasoning."""
        before, has_reasoning, after = text.partition(REASONING)
        if not has_reasoning:
            return self._literal(text)
        closing, *rest = self._pieces(after.lstrip())
        if closing in self._special:
            return f"{self._literal(before)} {_ANY_TEXT} {self._literal(after.lstrip())}"
        # The marker is plain text, so the reasoning has to end at its first occurrence.
        marker = self._template.dialect.inline_markers.close
        marker = marker if closing.startswith(marker) else closing
        reasoning = _rule(rules, f"{_ANY_TEXT} {json.dumps(marker, ensure_ascii=False)}", "[lazy]")
        return f"{self._literal(before)} {reasoning} {self._literal(closing.removeprefix(marker) + ''.join(rest))}"

    def _pieces(self, text: str) -> list[str]:
        """Its special tokens, and the text between them."""
        pieces, start = [], 0
        for token in self._template.special.finditer(text):
            if token[0] in self._special:
                pieces += [text[start : token.start()], token[0]]
                start = token.end()
        return [piece for piece in (*pieces, text[start:]) if piece]

    def _literal(self, text: str) -> str:
        terms = []
        for piece in self._pieces(text):
            if piece in self._special:
                terms.append(f"<[{self._special[piece]}]>")
            else:
                terms += [json.dumps(word, ensure_ascii=False) for word in _JSON_WORD.split(piece) if word]
        return " ".join(terms)

    def _arguments(self, parameters: Schema) -> str:
        """Tools' schemas are written for a model to read, so what no grammar can enforce is passed over."""
        # Where a schema lists its arguments itself, a model must not invent others.
        is_closed = "properties" in parameters and not _COMBINATORS & parameters.keys()
        defaults: Schema = {"type": "object", "additionalProperties": False} if is_closed else {"type": "object"}
        exact = _json(defaults | parameters, lenient=True)
        return _json({"type": "object"}) if self._fault(f"start: {exact}") else exact

    def _until_closed(self, sample_rest: str, rules: list[str]) -> str:
        """Any text, up to the marker that ends the sample's call."""
        call = sample_rest.rstrip()
        *earlier, closing = self._pieces(call)
        space = self._literal(sample_rest[len(call) :])
        if closing in self._special:
            return f"{self._anything(but=closing)} {self._literal(closing)} {space}"
        tag = _LAST_TAG.search(closing)
        if tag and not earlier:  # A lazy rule cannot hold special tokens.
            until_tag = _rule(rules, f"{_ANY_TEXT} {json.dumps(tag[0], ensure_ascii=False)}", "[lazy]")
            return f"{until_tag} {space}"
        return self._anything()

    def _anything(self, but: str = "") -> str:
        excluded = {*self._renderer.stop_ids, self._special.get(but)}
        ids = ",".join(str(number) for number in self._special.values() if number not in excluded)
        return f"{_ANY_TEXT} (<[{ids}]> {_ANY_TEXT})*" if ids else _ANY_TEXT


def _rule(rules: list[str], body: str, options: str = "") -> str:
    """Adds a rule unless it is there, and returns its name."""
    name = f"rule_{xxhash.xxh64_hexdigest(body.encode())}"
    if f"{name}{options}: {body}" not in rules:
        rules.append(f"{name}{options}: {body}")
    return name


def _json(schema: Schema, lenient: bool = False) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _JSON_STYLE | {'lenient': lenient}})}"


def _cause(fault: str) -> str:
    """Without the place in the grammar and the quotation of it, which the caller has never seen."""
    return re.sub(r"^at \d+\(\d+\): ", "", fault.splitlines()[0])[:300]
