"""Where the search of tune.yaml begins: the question of `short`, asked once."""

import json
import os
import sys
import urllib.request

QUESTION = "Which topic is this message about: delivery, exchange, pin, refund, close, stolen? Answer with one word."


def conversation(text):
    return [{"role": "user", "content": f"Message: {text}\n{QUESTION}"}]


def main():
    body = json.dumps({"messages": conversation(sys.stdin.read())}).encode()
    headers = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
    with urllib.request.urlopen(
        urllib.request.Request(f"{os.environ['OPENAI_BASE_URL']}/chat/completions", body, headers)
    ) as response:
        print(json.load(response)["choices"][0]["message"]["content"])


main()
