"""Seeded requests, made from the server's own OpenAPI schema and then damaged."""

import json
import random
from collections import Counter

import pytest

NUM_REQUESTS = 400
ODD = [
    None,
    True,
    0,
    -1,
    1.5,
    10**30,
    -(10**400),
    float("inf"),
    float("nan"),
    "",
    "\ud800",
    "\0",
    "{",
    [],
    [[]],
    [None],
]
ODD += [{}, {"": {}}, [{}], {"type": "text"}, [{"type": "prompt_embeds"}], "<think>", [[1.0, "a"]], {"$ref": "#"}]
PLAIN = {
    "integer": [0, 1, 1, 2, 3, 5, -1],
    "number": [0, 0.5, 1, 2],
    "boolean": [True, False],
    "string": ["a", "Hello", "f", "{}", '{"type": "integer"}', "[ab]+", "user"],
}
TOOL = {"name": "f", "parameters": {"type": "object"}}
MESSAGES = [{"role": "user", "content": "Hi"}]
# Each route's smallest good request, so that the other fields are reached.
STARTS = {
    "/v1/completions": {"prompt": "Hi"},
    "/generate": {"prompt": "Hi"},
    "/v1/chat/completions": {"messages": MESSAGES, "tools": [{"function": TOOL}]},
    "/inference/v1/generate": {"token_ids": [5, 6], "sampling_params": {"max_tokens": 2}},
    "/v1/completions/render": {"prompt": "Hi"},
    "/v1/chat/completions/render": {"messages": MESSAGES, "tools": [{"function": TOOL}]},
    "/v1/responses": {"input": "Hi", "tools": [{"type": "function", **TOOL}]},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 3},
    "/v1/messages/count_tokens": {"messages": MESSAGES},
    "/v1/embeddings": {"input": "Hi"},
    "/pooling": {"input": "Hi"},
    "/classify": {"input": "Hi"},
    "/v2/embed": {"texts": ["Hi"]},
    **{path: {"queries": "Hi", "documents": ["a"]} for path in ("/score", "/v1/score")},
    **{path: {"query": "Hi", "documents": ["a"]} for path in ("/rerank", "/v1/rerank", "/v2/rerank")},
    "/tokenize": {"messages": MESSAGES},
    "/detokenize": {"tokens": [5]},
}


def draw(rng, schema, components):
    if rng.random() < 0.12:
        return rng.choice(ODD)
    if "$ref" in schema:
        return draw(rng, components[schema["$ref"].rpartition("/")[2]], components)
    if "anyOf" in schema:
        return draw(rng, rng.choice([each for each in schema["anyOf"] if each.get("type") != "null"]), components)
    if "enum" in schema or "const" in schema:
        return rng.choice(schema.get("enum") or [schema["const"]])
    if schema.get("type") == "array":
        return [draw(rng, schema["items"], components) for _ in range(rng.randint(1, 2))]
    if "properties" in schema:
        names = [name for name in schema["properties"] if name in schema.get("required", ()) or rng.random() < 0.4]
        return {name: draw(rng, schema["properties"][name], components) for name in names}
    if schema.get("type") == "object":
        keys = ["role", "content", "type", "text", "tool_calls", "data", "5", "tokenize", "messages"]
        return {"role": "user"} | {
            key: rng.choice(ODD + PLAIN["string"]) for key in rng.sample(keys, rng.randint(0, 2))
        }
    return rng.choice(PLAIN.get(schema.get("type"), ODD))


def test_every_route_with_a_body_is_fuzzed(quick_server):
    paths = quick_server.json("/openapi.json")["paths"]
    del paths["/invocations"]  # it hands its body to one of the others
    assert {path for path, methods in paths.items() if "requestBody" in methods.get("post", ())} == STARTS.keys()


@pytest.mark.parametrize("path", STARTS)
def test_no_request_gets_a_500(quick_server, path):
    spec, rng, statuses = quick_server.json("/openapi.json"), random.Random(path), Counter()
    components = spec["components"]["schemas"]
    reference = spec["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]["$ref"]
    fields = components[reference.rpartition("/")[2]]["properties"]
    for _ in range(NUM_REQUESTS):
        names = rng.sample(sorted(fields), rng.randint(1, min(4, len(fields))))
        body = STARTS[path] | {name: draw(rng, fields[name], components) for name in names}
        if body.get("padding") == "max_length":  # a CPU would take minutes for this model's whole context
            continue
        if "stream" in fields and rng.random() < 0.3:
            body["stream"] = True
        status, _, data = quick_server.request(path, body)
        statuses[status] += 1
        assert status < 500 and b"unexpected error" not in data, (body, quick_server.log.read_text()[-2000:])
        assert status == 200 or json.loads(data)["error"].keys() == {"message", "type", "param", "code"}
    assert statuses[400]
    assert statuses[200] or path == "/classify"  # this model has no classes
    assert "Traceback" not in quick_server.log.read_text()
