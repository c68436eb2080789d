"""The `openai` SDK checkpoints a tool loop, forks there, and continues both sessions.

    checkpoint_and_fork.py begin  PROXY_URL ADMIN_URL
    checkpoint_and_fork.py resume PROXY_URL ADMIN_URL STATE

`begin` prints the STATE that `resume` takes, so the proxy can be restarted between them.
The admin token is read from REFRAIN_ADMIN_TOKEN.
"""

import json
import os
import sys
import urllib.request
from typing import Any

from openai import OpenAI
from openai.types.chat import ChatCompletionMessage

MODEL = "deepseek-reasoner"
TOOLS: list[Any] = [{"type": "function", "function": {"name": "stock", "parameters": {"type": "object"}}}]


def post_json(url: str, body: dict[str, str]) -> Any:
    headers = {"content-type": "application/json", "authorization": f"Bearer {os.environ['REFRAIN_ADMIN_TOKEN']}"}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request) as response:
        return json.load(response)


def build_tool_result(call_id: str, text: str) -> Any:
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def to_history_message(message: ChatCompletionMessage) -> Any:
    """Returns `message` without its reasoning, as many agents send it back."""
    return message.model_dump(include={"role", "content", "tool_calls"})


def begin(client: OpenAI, admin: str) -> dict[str, str]:
    messages: list[Any] = [
        {"role": "system", "content": "You keep the stock of a ship's chandler."},
        {"role": "user", "content": "How many brass cleats are left?"},
    ]
    state: dict[str, str] = {}
    while True:
        raw = client.chat.completions.with_raw_response.create(model=MODEL, messages=messages, tools=TOOLS)
        message = raw.parse().choices[0].message
        if not message.tool_calls:
            break
        call = message.tool_calls[0].id
        if not state:
            session = raw.headers["x-refrain-session"]
            checkpoint_body = {"at": raw.headers["x-refrain-message"], "label": "before-counting"}
            checkpoint = post_json(f"{admin}/api/sessions/{session}/checkpoints", checkpoint_body)
            state = {"source": session, "checkpoint": checkpoint["id"], "call": call}
        messages += [to_history_message(message), build_tool_result(call, "shelf A holds 12")]
    fork = post_json(f"{admin}/api/sessions/{state['source']}/fork", {"at": state["checkpoint"]})
    return state | {"fork": fork["id"]}


def continue_session(client: OpenAI, session: str, new_message: Any, tool_output: str) -> str:
    """Runs the tool loop of `session` to completion, sending only the newest message in each request."""
    while True:
        raw = client.chat.completions.with_raw_response.create(
            model=MODEL, messages=[new_message], extra_headers={"x-refrain-continue": session}
        )
        assert raw.headers["x-refrain-session"] == session
        message = raw.parse().choices[0].message
        if not message.tool_calls:
            return message.content or ""
        new_message = build_tool_result(message.tool_calls[0].id, tool_output)


def resume(client: OpenAI, state: dict[str, str]) -> dict[str, str]:
    question = {"role": "user", "content": "And shackles?"}
    fork_result = build_tool_result(state["call"], "shelf A is empty")
    return {
        "source": continue_session(client, state["source"], question, "shelf B holds 40"),
        "fork": continue_session(client, state["fork"], fork_result, "the cellar holds 3"),
    }


def main() -> None:
    step, proxy, admin, *state = sys.argv[1:]
    client = OpenAI(base_url=f"{proxy}/v1", api_key="sk-test-key", max_retries=0)
    print(json.dumps(begin(client, admin) if step == "begin" else resume(client, json.loads(state[0]))))


if __name__ == "__main__":
    main()
