"""A scripted model behind Anthropic's Messages API and OpenAI's Responses API."""

import json
from itertools import count

from aiohttp import web

INPUT_TOKENS, OUTPUT_TOKENS = 100_000, 1000


class Model:
    """Each request gets the next of `script`: a shell command to call, or a status to fail with. Then it is done."""

    def __init__(self):
        self.script, self.requests, self._numbers = iter([]), [], count()

    def play(self, script):
        self.script, self.requests = iter(script), []

    def add_routes(self, router):
        router.add_post("/v1/messages", self._messages)
        router.add_post("/v1/responses", self._responses)

    async def _next(self, request):
        body = await request.json()
        self.requests.append((dict(request.headers), body))
        offers_tools = body.get("tools") or "input" in body  # A CLI also asks for titles and the like.
        if isinstance(step := next(self.script, None) if offers_tools else None, int):
            error = {"type": "error", "error": {"type": "rate_limit_error", "message": f"scripted {step}"}}
            failure = {429: web.HTTPTooManyRequests, 401: web.HTTPUnauthorized, 400: web.HTTPBadRequest}[step]
            raise failure(text=json.dumps(error), content_type="application/json", headers={"Retry-After": "1"})
        return body, step, next(self._numbers)

    async def _messages(self, request):
        body, command, number = await self._next(request)
        usage = {"input_tokens": INPUT_TOKENS, "output_tokens": 1}
        message = {"id": f"msg_{number}", "type": "message", "role": "assistant", "model": body["model"], "content": []}
        if command:
            block = {"type": "tool_use", "id": f"toolu_{number}", "name": "Bash", "input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps({"command": command})}
        else:
            block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": "All done."}
        ending = {"stop_reason": "tool_use" if command else "end_turn"}
        return _stream(
            {"type": "message_start", "message": message | {"usage": usage}},
            {"type": "content_block_start", "index": 0, "content_block": block},
            {"type": "content_block_delta", "index": 0, "delta": delta},
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": ending, "usage": {"output_tokens": OUTPUT_TOKENS}},
            {"type": "message_stop"},
        )

    async def _responses(self, request):
        _, command, number = await self._next(request)
        if command:
            item = {"type": "custom_tool_call", "call_id": f"call_{number}", "name": "exec"}
            item["input"] = f"text(await tools.exec_command({json.dumps({'cmd': command})}))"
        else:
            item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "All done."}]}
        usage = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS}
        response = {"id": f"resp_{number}", "usage": usage | {"total_tokens": sum(usage.values())}}
        return _stream(
            {"type": "response.created", "response": {"id": response["id"]}},
            {"type": "response.output_item.done", "item": item | {"id": f"item_{number}"}},
            {"type": "response.completed", "response": response},
        )


def _stream(*events):
    text = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
    return web.Response(text=text, content_type="text/event-stream")
