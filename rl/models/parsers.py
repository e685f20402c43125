"""The parsers that might read a model's replies, best first."""

import dataclasses
import inspect
import logging

from rl.config.chat import ParserConfig
from rl.core.errors import UserError
from rl.models.chat import samples
from rl.models.chat.replies import ReplyWriter
from rl.models.chat.template import ChatTemplate
from rl.models.parsing.builtin import BuiltinParser
from rl.models.parsing.calls import KNOWN_FORMATS, CallFormat
from rl.models.parsing.external import ExternalParser, MessageParser, response_template_parser, with_second_opinion
from rl.models.parsing.learned import learn_format
from rl.models.parsing.reasoning import split_reasoning
from rl.models.round_trip import Parser

log = logging.getLogger(__name__)


def candidate_parsers(choice: str | ParserConfig, template: ChatTemplate, writer: ReplyWriter) -> dict[str, Parser]:
    """By name. Unless `choice` is `auto`, there is only one."""
    builtin = BuiltinParser(template.dialect.markers, template.dialect.answer_tags)
    if isinstance(choice, ParserConfig):
        return {str(choice.use): ExternalParser(_plugin(choice), builtin)}

    parsers: dict[str, Parser] = {}
    if getattr(template.tokenizer, "response_template", None):
        own = ExternalParser(response_template_parser(template.tokenizer, builtin), builtin)
        parsers["tokenizer"] = with_second_opinion(own, builtin)
    parsers["builtin"] = builtin
    if learned := _learned_format(template, writer):
        parsers["derived"] = dataclasses.replace(builtin, formats=(learned, *KNOWN_FORMATS))

    if choice == "auto":
        return parsers
    if choice not in parsers:
        lacks = "a response template" if choice == "tokenizer" else "a format of tool calls that can be derived"
        raise UserError(f"The parser is set to {choice}, but the model lacks {lacks}.\nSet it to auto.")
    return {choice: parsers[choice]}


def _plugin(choice: ParserConfig) -> MessageParser:
    parse = choice.plugin.build()
    try:
        inspect.signature(parse).bind("", "", None)
    except TypeError as error:
        raise UserError(
            f"The parser {choice.use} cannot be called: {error}.\nMake it take (text, context, tools)."
        ) from error
    return parse


def _learned_format(template: ChatTemplate, writer: ReplyWriter) -> CallFormat | None:
    dialect = template.dialect
    if not dialect.native_calls:
        return None
    message = samples.reply(calls=samples.CALLS if dialect.parallel_calls else samples.CALLS[:1])
    try:
        (exchange,) = writer.exchanges([samples.USER, message], samples.TOOLS)
    except Exception:  # The round trip meets the same error, and reports it.
        log.debug("The chat template refused a probe", exc_info=True)
        return None
    opened = dialect.inline_markers.is_left_open(exchange.context)
    _, calls = split_reasoning(writer.until_end(exchange.reply, message), opened, dialect.markers)
    return learn_format(calls)
