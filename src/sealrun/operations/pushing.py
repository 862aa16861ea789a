"""Pushes an export to the Hugging Face Hub, in one commit."""

import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from sealrun.errors import InputError, SealrunError
from sealrun.plans.codecs import SPEECH_FILE
from sealrun.plans.origin import ORIGIN_FILE
from sealrun.storage import Json, read_json

_OF_AN_EXPORT = (
    *("*.safetensors", "model.safetensors.index.json", "model-*.gguf", "Modelfile", "README.md"),
    *("config.json", "*_config.json", ORIGIN_FILE, SPEECH_FILE),
    *(
        "tokenizer.json",
        "*.model",
        "*.tiktoken",
        "tekken.json",
        "vocab.*",
        "merges.txt",
        "special_tokens_map.json",
        "added_tokens.json",
    ),
    *("chat_template.*", "additional_chat_templates/*.jinja"),
)
"""Nothing else is pushed from a folder, or deleted from a repository."""
_OF_A_NEW_REPOSITORY = (".gitattributes", "LICENSE*", "README.md")
_SEARCHED = ("README.md", "Modelfile", "*config.json", "*.jinja", ORIGIN_FILE, SPEECH_FILE)
_TIMEOUT_SECONDS = 20


def require_pushable(repo: str, *, public: bool) -> None:
    """What can be known before the long work. If the Hub does not answer now, it is asked again for the push."""
    from huggingface_hub import HfApi, errors, get_token
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(repo)
    except errors.HFValidationError as error:
        raise InputError("--push takes a repository's name on the Hub. Write it as owner/name.") from error
    if not get_token():
        raise InputError("--push needs a token that may write. Sign in with `hf auth login`, or set HF_TOKEN.")
    found = None
    with suppress(Exception):  # the client's HTTP library, and so its errors, differ between versions
        found = HfApi().model_info(repo, timeout=_TIMEOUT_SECONDS) if "/" in repo else None
    if found:
        _require_ours(found, public=public)


def require_no_local_part(base: str | None, codec: str | None) -> None:
    """Of the folders that an export refers to, if they are not on the Hub."""
    if base:
        raise InputError(
            f"--push: this adapter needs the folder {base}, which no one else has, and it would publish that path.\n"
            "Export the run with --merge."
        )
    if codec:
        raise InputError(f"--push: this model needs the local codec {codec}. Train it with a codec on the Hub.")


def push_folder(folder: Path, repo: str, *, public: bool, private_paths: list[Path], notes: list[str]) -> Json:
    """`notes` are those of the export. They are returned with the push's own, or told with its failure."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, errors

    names = [path.relative_to(folder).as_posix() for path in sorted(folder.rglob("*")) if path.is_file()]
    others = [name for name in names if not (_is_of_an_export(name) or name.startswith("."))]
    notes = [*notes, f"These files are not pushed: {', '.join(others[:10])}."] if others else list(notes)
    names, api, old = list(filter(_is_of_an_export, names)), HfApi(), None
    with _keeping(folder, repo, notes, public=public):
        _require_clean(folder, names, private_paths)
        name = repo if "/" in repo else f"{api.whoami()['name']}/{repo}"
        try:
            api.create_repo(name, private=not public)
        except errors.HfHubHTTPError as error:
            if error.response.status_code not in (403, 409):  # a token may write to a repository that it cannot make
                raise
            _require_ours(old := api.model_info(name, timeout=_TIMEOUT_SECONDS), public=public)
        stale = [file for file in _files(old) if _is_of_an_export(file) and file not in names]
        commit = api.create_commit(
            name,
            [*(CommitOperationAdd(file, folder / file) for file in names), *map(CommitOperationDelete, stale)],
            commit_message=f"Export of plan {read_json(folder / ORIGIN_FILE)['plan_id'][:12]}",
            parent_commit=old.sha if old else None,
        )
    if old and ORIGIN_FILE in _files(old):
        gone = f" These files of it were removed: {', '.join(stale)}." if stale else ""
        notes.append(f"{name} held an older export, which stays in its history at {old.sha}.{gone}")
    if old and old.private and public:
        notes.append(f"{name} was private, and stays so. Its settings on the Hub can make it public, history and all.")
    pushed = {"repo": name, "commit": commit.oid, "private": bool(old.private) if old else not public}
    return {"pushed": pushed, "notes": notes}


def _is_of_an_export(name: str) -> bool:
    alike = [pattern for pattern in _OF_AN_EXPORT if pattern.count("/") == name.count("/")]
    return not name.startswith(".") and _matches(name, *alike)


def _matches(name: str, *patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _files(found: Any) -> list[str]:
    return [file.rfilename for file in found.siblings or ()] if found else []


def _require_ours(found: Any, *, public: bool) -> None:
    if not found.private and not public:
        raise InputError(f"{found.id} exists and is public. Name another repository, or add --public to publish there.")
    foreign = [name for name in _files(found) if not _matches(name, *_OF_A_NEW_REPOSITORY)]
    if foreign and ORIGIN_FILE not in foreign:
        raise InputError(f"{found.id} holds {foreign[0]}, and is no export of Sealrun's. Name another repository.")


def _require_clean(folder: Path, names: list[str], private_paths: list[Path]) -> None:
    from huggingface_hub import get_token

    secrets = {f"{path}/": f"the path {path}" for path in (*private_paths, folder, Path.home()) if len(path.parts) > 1}
    secrets |= {token: "your token for the Hub"} if (token := get_token()) else {}
    for name in (name for name in names if _matches(name, *_SEARCHED)):
        text = (folder / name).read_text(encoding="utf-8", errors="replace")
        for what in (what for secret, what in secrets.items() if secret in text):
            raise InputError(f"{name} holds {what}, so nothing was pushed. Take it out of that file.")


@contextmanager
def _keeping(folder: Path, repo: str, notes: list[str], *, public: bool) -> Iterator[None]:
    from huggingface_hub import get_token

    command = shlex.join(["sealrun", "export", str(folder), "--push", repo, *["--public"] * public])
    again = "".join(f"note: {note}\n" for note in notes) + f"The export is whole. To push it, run:\n  {command}"
    try:
        yield
    except InputError as error:
        raise SealrunError(f"{error}\n{again}") from error
    except Exception as error:
        inner = error.__cause__ if isinstance(error, RuntimeError) else None  # a large file's error only names it
        said = re.sub(r"\?\S+=\S*", "", f"{error} {inner or ''}").replace(
            get_token() or "\0", "***"
        )  # signed addresses
        cause = " ".join(said.split())[:300] or type(error).__name__
        raise SealrunError(
            f"The push to {repo} failed: {cause}\nCheck the network, and that your token may write there.\n{again}"
        ) from error
