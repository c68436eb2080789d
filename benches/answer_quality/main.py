#!/usr/bin/env python3
"""Measures whether relocation changes a model's answers. It needs only the standard library.

    main.py run http://127.0.0.1:8080/v1 --model MODEL > direct.jsonl
    main.py run http://127.0.0.1:8484/v1 --model MODEL > proxied.jsonl
    main.py compare direct.jsonl proxied.jsonl

`run` sends the API key in OPENAI_API_KEY, if that is set.
"""

import argparse
import json
import math
import os
import re
import sys
import urllib.request
from dataclasses import asdict, dataclass
from pathlib import Path

sys.dont_write_bytecode = True
from tasks import Task, generate_tasks

MAX_ANSWER_TOKENS = 20
TIMEOUT_SECONDS = 300


@dataclass(frozen=True)
class TaskResult:
    kind: str
    subject: str
    question: str
    answer: str
    is_correct: bool
    prompt_tokens: int
    cached_tokens: int


def run_task(task: Task, base_url: str, model: str) -> TaskResult:
    body = {
        "model": model,
        "temperature": 0,
        "max_tokens": 1 if task.subject == "warm-up" else MAX_ANSWER_TOKENS,
        "messages": [{"role": "system", "content": task.system_prompt}, {"role": "user", "content": task.question}],
    }
    headers = {"content-type": "application/json"}
    if api_key := os.environ.get("OPENAI_API_KEY"):
        headers["authorization"] = f"Bearer {api_key}"
    request = urllib.request.Request(f"{base_url.rstrip('/')}/chat/completions", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as response:
        completion = json.load(response)
    answer, usage = completion["choices"][0]["message"]["content"] or "", completion["usage"]
    is_correct = re.search(task.expected_pattern, answer, re.IGNORECASE) is not None
    cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    return TaskResult(task.kind, task.subject, task.question, answer, is_correct, usage["prompt_tokens"], cached_tokens)


def compute_sign_test(loss_count: int, gain_count: int) -> float:
    """Returns the probability of at least `loss_count` losses if a loss and a gain are equally likely."""
    total = loss_count + gain_count
    return sum(math.comb(total, count) for count in range(loss_count, total + 1)) / (1 << total)


def read_results(path: Path) -> list[TaskResult]:
    return [TaskResult(**json.loads(line)) for line in path.read_text().splitlines()]


def print_comparison(direct: list[TaskResult], proxied: list[TaskResult]) -> None:
    groups: dict[str, list[tuple[bool, bool]]] = {}
    for before, after in zip(direct, proxied, strict=True):
        for name in (f"kind: {before.kind}", f"subject: {before.subject}", "total"):
            groups.setdefault(name, []).append((before.is_correct, after.is_correct))
    print("| Tasks | Count | Correct, direct | Correct, proxied | Lost | Gained | p |\n|---|---|---|---|---|---|---|")
    for name, pairs in sorted(groups.items()):
        both, lost, gained = (pairs.count(pair) for pair in [(True, True), (True, False), (False, True)])
        p_value = compute_sign_test(lost, gained)
        print(f"| {name} | {len(pairs)} | {both + lost} | {both + gained} | {lost} | {gained} | {p_value:.2f} |")
    for name, results in (("direct", direct), ("proxied", proxied)):
        reuse = sum(result.cached_tokens for result in results) / sum(result.prompt_tokens for result in results)
        print(f"Cached share of prompt tokens, {name}: {reuse:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    run_parser = commands.add_parser("run", help="send every task, and print one JSON line for each")
    run_parser.add_argument("base_url")
    run_parser.add_argument("--model", required=True)
    compare_parser = commands.add_parser("compare", help="compare the output of two runs")
    compare_parser.add_argument("direct", type=Path)
    compare_parser.add_argument("proxied", type=Path)
    arguments = parser.parse_args()
    if arguments.command == "compare":
        print_comparison(read_results(arguments.direct), read_results(arguments.proxied))
        return
    for task in generate_tasks():
        result = run_task(task, arguments.base_url, arguments.model)
        if task.subject != "warm-up":
            print(json.dumps(asdict(result)), flush=True)


if __name__ == "__main__":
    main()
