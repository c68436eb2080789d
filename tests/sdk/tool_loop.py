"""Runs a streamed tool loop with an official SDK, and prints the model's reasoning and answer.

Usage: tool_loop.py chat|messages|responses PROXY_URL MODEL
"""

import json
import sys
from typing import Any

API_KEY = "sk-test-key"
QUESTION = {"role": "user", "content": "What is on shelf 3?"}
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}


def read_file(path: str) -> str:
    return f"Text of {path}."


def run_chat_loop(url: str, model: str) -> str:
    """Sends back only the standard keys, as most programs do, and so drops the reasoning."""
    from openai import OpenAI

    client = OpenAI(base_url=f"{url}/v1", api_key=API_KEY, max_retries=0)
    tools: Any = [{"type": "function", "function": {"name": "read", "parameters": SCHEMA}}]
    history: list[Any] = [QUESTION]
    while True:
        with client.chat.completions.stream(
            model=model, messages=history, tools=tools, reasoning_effort="medium"
        ) as stream:
            message = stream.get_final_completion().choices[0].message
        print("thought:", getattr(message, "reasoning_content", ""))
        if not message.tool_calls:
            return message.content or ""
        standard_keys = {"id": True, "type": True, "function": {"name", "arguments"}}
        calls = [call.model_dump(include=standard_keys) for call in message.tool_calls]
        history.append({"role": "assistant", "content": message.content, "tool_calls": calls})
        for call in message.tool_calls:
            result = read_file(**json.loads(call.function.arguments))
            history.append({"role": "tool", "tool_call_id": call.id, "content": result})


def run_responses_loop(url: str, model: str) -> str:
    from openai import OpenAI

    client = OpenAI(base_url=f"{url}/v1", api_key=API_KEY, max_retries=0)
    tools: Any = [{"type": "function", "name": "read", "parameters": SCHEMA, "strict": False}]
    history: list[Any] = [QUESTION]
    while True:
        with client.responses.stream(
            model=model, input=history, tools=tools, store=False, reasoning={"effort": "medium", "summary": "auto"}
        ) as stream:
            response = stream.get_final_response()
        for item in response.output:
            history.append(item.model_dump(exclude_none=True, exclude={"parsed_arguments"}))
            if item.type == "reasoning":
                print("thought:", *(part.text for part in item.summary))
        calls = [item for item in response.output if item.type == "function_call"]
        if not calls:
            return response.output_text
        for call in calls:
            result = read_file(**json.loads(call.arguments))
            history.append({"type": "function_call_output", "call_id": call.call_id, "output": result})


def run_messages_loop(url: str, model: str) -> str:
    from anthropic import Anthropic

    client = Anthropic(base_url=url, api_key=API_KEY, max_retries=0)
    tools: Any = [{"name": "read", "input_schema": SCHEMA}]
    history: list[Any] = [QUESTION]
    while True:
        with client.messages.stream(
            model=model,
            max_tokens=4096,
            messages=history,
            tools=tools,
            thinking={"type": "adaptive", "display": "summarized"},
        ) as stream:
            message = stream.get_final_message()
        print("thought:", *(block.thinking for block in message.content if block.type == "thinking"))
        if message.stop_reason != "tool_use":
            return "".join(block.text for block in message.content if block.type == "text")
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": read_file(str(block.input["path"]))}
            for block in message.content
            if block.type == "tool_use"
        ]
        history += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]


if __name__ == "__main__":
    dialect, url, model = sys.argv[1:]
    loops = {"chat": run_chat_loop, "messages": run_messages_loop, "responses": run_responses_loop}
    print("answer:", loops[dialect](url, model))
