"""One two-turn tool episode, as each official client plays it. `forced` demands the call, for an untrained model."""

import json
import os
from unittest import mock

import agents
import anthropic
import openai

agents.set_tracing_disabled(True)
SYSTEM, ABOUT = "Be brief.", "Adds."
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
PARAMETERS = {"type": "object", "properties": {"a": DIGIT, "b": DIGIT}, "required": ["a", "b"]}
PARAMETERS |= {"additionalProperties": False}


def add(a, b):
    return f"Sum: {a + b}"


async def chat(prompt, base_url, api_key, stream=False, forced=False):
    tools = [{"type": "function", "function": {"name": "add", "description": ABOUT, "parameters": PARAMETERS}}]
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": prompt}]
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key, max_retries=0) as client:

        async def ask(**settings):
            settings |= {"model": "x", "messages": messages, "tools": tools}
            if not stream:
                return (await client.chat.completions.create(**settings)).choices[0].message
            async with client.chat.completions.stream(**settings) as events:
                await events.until_done()
                return events.current_completion_snapshot.choices[0].message

        first = await ask(tool_choice="required" if forced else "auto")
        (call,) = first.tool_calls
        result = add(**json.loads(call.function.arguments))
        messages += [first.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": result}]
        return (await ask()).content


async def responses(prompt, base_url, api_key, stream=False, forced=False, by_id=False):
    tools = [{"type": "function", "parameters": PARAMETERS, "name": "add", "description": ABOUT, "strict": True}]
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key, max_retries=0) as client:

        async def ask(**settings):
            settings |= {"model": "x", "instructions": SYSTEM, "tools": tools}
            if not stream:
                return await client.responses.create(**settings)
            async with client.responses.stream(**settings) as events:
                response = [event async for event in events][-1].response
            assert not response.error, response.error.message
            return response

        first = await ask(input=prompt, tool_choice={"type": "function", "name": "add"} if forced else "auto")
        call = first.output[-1]
        result = {"type": "function_call_output", "call_id": call.call_id, "output": add(**json.loads(call.arguments))}
        if by_id:
            return (await ask(input=[result], previous_response_id=first.id)).output_text
        return (await ask(input=[{"role": "user", "content": prompt}, *first.output, result])).output_text


async def responses_by_id(prompt, base_url, api_key, stream=False, forced=False):
    return await responses(prompt, base_url, api_key, stream, forced, by_id=True)


async def messages(prompt, base_url, api_key, stream=False, forced=False):
    tools = [{"name": "add", "description": ABOUT, "input_schema": PARAMETERS}]
    turns = [{"role": "user", "content": prompt}]
    async with anthropic.AsyncAnthropic(base_url=base_url, api_key=api_key, max_retries=0) as client:

        async def ask(**settings):
            settings |= {"model": "x", "system": SYSTEM, "tools": tools, "messages": turns}
            settings |= {"thinking": {"type": "adaptive"}}
            counted = await client.messages.count_tokens(**settings)
            if stream:
                async with client.messages.stream(max_tokens=999, **settings) as events:
                    message = await events.get_final_message()
            else:
                message = await client.messages.create(max_tokens=999, **settings)
            assert message.usage.input_tokens == counted.input_tokens
            return message

        first = await ask(tool_choice={"type": "any" if forced else "auto"})
        call = first.content[-1]
        assert first.stop_reason == "tool_use"
        result = {"type": "tool_result", "tool_use_id": call.id, "content": add(**call.input)}
        turns += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
        return (await ask()).content[-1].text


async def agents_sdk(prompt, base_url, api_key, stream=False, forced=False):
    async def invoke(_, arguments):
        return add(**json.loads(arguments))

    agent = agents.Agent("adder", instructions=SYSTEM, tools=[agents.FunctionTool("add", ABOUT, PARAMETERS, invoke)])
    if forced:
        agent.model_settings.tool_choice = "required"
    # The provider is the default one. It reads these at its first model, so episodes side by side each get theirs.
    provider = agents.MultiProvider()
    with mock.patch.dict(os.environ, OPENAI_BASE_URL=base_url, OPENAI_API_KEY=api_key):
        # It would keep one pool of connections for the process, although each test has a new event loop.
        agents.models.openai_provider._http_client = None
        provider.get_model(None)
    config = agents.RunConfig(model_provider=provider)
    if not stream:
        return (await agents.Runner.run(agent, prompt, run_config=config)).final_output
    result = agents.Runner.run_streamed(agent, prompt, run_config=config)
    async for _ in result.stream_events():
        pass
    return result.final_output


CLIENTS = {play.__name__: play for play in (chat, responses, responses_by_id, messages, agents_sdk)}


async def named_in_prompt(prompt, base_url, api_key):
    name, manner = prompt.split()
    return await CLIENTS[name](prompt, base_url, api_key, manner == "streamed", forced=True)
