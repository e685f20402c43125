"""Made-up messages, whose words can be found again in whatever a chat template makes of them."""

from rl.core.tool_calls import Schema, ToolCall
from rl.core.types import Message
from rl.models.parsing.learned import EXAMPLE

INSTRUCTION, QUESTION, NEXT_QUESTION = "Sampleinstruction", "Samplequestion", "Samplefollowup"
REASONING, ANSWER, RESULT = "Samplereasoning", "Sampleanswer", "Sampleresult"
DESCRIPTION = "Sampledescription"
CALLS = list(EXAMPLE)


def said(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def reply(text: str = "", reasoning: str = "", calls: list[ToolCall] | None = None) -> Message:
    return said("assistant", text) | {
        "reasoning_content": reasoning,
        "tool_calls": [call.to_json() for call in calls or ()],
    }


def results(calls: list[ToolCall]) -> list[Message]:
    return [said("tool", f"{RESULT}{at}") | {"tool_call_id": call.id} for at, call in enumerate(calls)]


def schemas(calls: list[ToolCall]) -> list[Schema]:
    kinds = {str: "string", int: "integer", bool: "boolean", list: "array", dict: "object"}
    tools = []
    for call in calls:
        properties = {key: {"type": kinds[type(value)], "description": key} for key, value in call.arguments.items()}
        parameters = {"type": "object", "properties": properties, "required": list(properties)}
        function = {"name": call.name, "description": DESCRIPTION, "parameters": parameters}
        tools.append({"type": "function", "function": function})
    return tools


USER = said("user", QUESTION)
TOOLS = schemas(CALLS)
