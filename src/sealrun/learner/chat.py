"""One request to an OpenAI-compatible server."""

import http.client
import json
import os
import urllib.error
import urllib.request
from urllib.parse import urlsplit

from sealrun.errors import InputError, SealrunError
from sealrun.storage import Json


def opener_for(url: str) -> urllib.request.OpenerDirector:
    """What is meant for this machine never goes through a proxy."""
    local = urlsplit(url).hostname in ("127.0.0.1", "::1", "localhost")
    return urllib.request.build_opener(urllib.request.ProxyHandler({} if local else None))


def complete(url: str, body: Json, api_key_env: str | None = None) -> tuple[Json, int]:
    """The first choice's message, and the tokens that the server counted. Nothing is retried."""
    address = f"{url}/chat/completions"
    request = urllib.request.Request(address, json.dumps(body).encode(), {"Content-Type": "application/json"})
    key = os.environ.get(api_key_env, "").strip() if api_key_env else ""
    if api_key_env and not key:
        raise InputError(f"The variable {api_key_env} is not set, and {url} needs its key. Set it for the worker.")
    if key:
        request.add_unredirected_header("Authorization", f"Bearer {key}")
    try:
        with opener_for(url).open(request, timeout=600) as response:
            answer = json.load(response)
        return dict(answer["choices"][0]["message"]), int((answer.get("usage") or {}).get("total_tokens") or 0)
    except urllib.error.HTTPError as error:
        said = error.read().decode(errors="replace")
        said = (said.replace(key, "…") if key else said)[:300]  # servers quote a wrong key, and receipts are kept
        raise SealrunError(f"{address} answered {error.code}: {said}\nCheck the model's name and the key.") from None
    except (OSError, http.client.HTTPException) as error:
        cause = getattr(error, "reason", error)
        raise SealrunError(f"{address} did not answer: {cause}. Check that the server runs there.") from error
    except (ValueError, LookupError, TypeError) as error:
        raise SealrunError(f"{address} did not answer with a chat completion. Check the URL.") from error
