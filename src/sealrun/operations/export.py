"""Exports a run's model. The folder appears only once it has been reloaded and compared."""

from pathlib import Path

from sealrun.errors import InputError, near_miss
from sealrun.models.gguf.programs import LlamaCpp
from sealrun.operations.pushing import push_folder, require_no_local_part, require_pushable
from sealrun.operations.saved_models import pin_saved
from sealrun.operations.steps import model_files, refuse_checkpoint, step_model
from sealrun.plans.codecs import SPEECH_FILE, planned_codec
from sealrun.plans.documents import read_stored
from sealrun.plans.origin import FORMAT, ORIGIN_FILE, Origin
from sealrun.plans.plan import Plan
from sealrun.plans.recipe import ModelSettings
from sealrun.runs.layout import MODEL, enclosing_run, is_visitor
from sealrun.runs.originals import plan_of
from sealrun.runs.results import read_result
from sealrun.runs.verify import require_model
from sealrun.storage import Json, read_json, staged

_ADAPTER = "adapter_config.json"
_DTYPES = {"float32": ("fp32", "f32"), "bfloat16": ("bf16",), "float16": ("fp16", "f16")}


def export(
    run: str | Path,
    out: str | Path | None = None,
    *,
    merge: bool = False,
    dtype: str | None = None,
    gguf: str | None = None,
    push: str | None = None,
    public: bool = False,
) -> Json:
    """Writes the model of a run, or of `RUN@STEP`, to the new folder `out`. `merge` adds a LoRA adapter into its base.

    `dtype` is that of merged or whole weights: by default the base's, unless rounding to it would harm the model.
    `gguf` names a type of GGUF to add, with a Modelfile for Ollama, and implies `merge`.
    `push` names a repository on the Hub, private unless `public`. Without `out`, `run` is an earlier export to push.
    """
    dtype = _dtype(dtype)
    if public and push is None:
        raise InputError("--public says how to push. Add --push REPO, or leave it out.")
    if out is None:
        if push is None or merge or dtype or gguf:
            raise InputError("Name a new folder for the export: sealrun export RUN OUT.")
        return _push_again(Path(run).expanduser().resolve(), push, public=public)
    llama_cpp = None if gguf is None else LlamaCpp.find(gguf)
    out, merge = Path(out).expanduser().resolve(), merge or bool(llama_cpp)
    run, plan, model, files = _source(Path(run).expanduser().resolve())
    _require_free(out)
    pin = pin_saved(ModelSettings(name=str(model), allow_download=plan.recipe.model.allow_download))
    assert pin.origin is not None and pin.weights is not None
    kind = "whole" if pin.adapter is None else "merged" if merge else "adapter"
    narrow, codec = dtype not in (None, "float32"), planned_codec(plan).pin if plan.details.codec else None
    if codec and (narrow or llama_cpp):
        raise InputError(f"{run} is a speech model, which is exported in float32 alone. Leave out --dtype and --gguf.")
    if kind == "adapter" and narrow:
        raise InputError(f"--dtype {dtype} is for a merged model, and an adapter stays float32. Add --merge.")
    if push is not None:
        base = pin.weights.name if kind == "adapter" and not pin.weights.commit else None
        require_no_local_part(base, codec.name if codec and not codec.commit else None)
        require_pushable(push, public=public)

    from sealrun.models.export import write_export

    with staged(out, join=True) as partial:
        found = write_export(pin, plan, files, partial, merge=merge, destination=out, dtype=dtype, llama_cpp=llama_cpp)
        _require_free(out)
    result = {"folder": str(out), "kind": kind, **_made_by(pin.origin), **found, "pushed": None}
    if push is not None:
        result |= push_folder(out, push, public=public, private_paths=[run], notes=found["notes"])
    return result


def _source(named: Path) -> tuple[Path, Plan, Path, list[str]]:
    """The run, its plan, what to pin as its model, and that model's files."""
    if found := step_model(named):
        if found.plan is None:
            raise InputError(f"{found.run} was trained by a Trainer, which saved its own files. Copy {found.folder}.")
        return found.run, found.plan, found.folder, found.files
    refuse_checkpoint(named)
    run = named.parent if named.name == MODEL and enclosing_run(named) == named.parent else named
    files = model_files(require_model(run))
    plan = plan_of(run)
    if not files:
        raise InputError(f"{run} kept no model, as checkpoint.save_model was false. Train it with that key true.")
    step = result.model_step if (result := read_result(run)) else None
    return run, plan.model_copy(update={"total_updates": step or plan.total_updates}), run, files


def _dtype(given: object) -> str | None:
    """It may be torch's own object."""
    if given is None or (name := str(given).lower().removeprefix("torch.")) == "auto":
        return None
    if found := next((dtype for dtype, others in _DTYPES.items() if name in (dtype, *others)), None):
        return found
    raise InputError(f'--dtype: "{given}" is not one that Sealrun writes. {near_miss("", _DTYPES)}')


def _made_by(origin: Origin) -> Json:
    return {"plan_id": origin.plan_id, "weights_sha256": origin.weights_sha256, "step": origin.step}


def _push_again(folder: Path, repo: str, *, public: bool) -> Json:
    if enclosing_run(folder) or not (folder / ORIGIN_FILE).is_file():
        raise InputError(f"{folder} is not an export. To push a run, name a new folder: export RUN OUT --push REPO.")
    origin = read_stored(Origin, folder / ORIGIN_FILE, FORMAT)
    adapter, speech = (read_json(file) if file.exists() else {} for file in (folder / _ADAPTER, folder / SPEECH_FILE))
    base, codec = adapter.get("base_model_name_or_path", ""), speech.get("codec", {}).get("pin", {})
    require_no_local_part(
        base if Path(base).is_absolute() else None, None if codec.get("commit") else codec.get("name")
    )
    require_pushable(repo, public=public)
    return {
        "folder": str(folder),
        **_made_by(origin),
        **push_folder(folder, repo, public=public, private_paths=[], notes=[]),
    }


def export_model(
    model: ModelSettings, out: Path, *, uses_tools: bool, template_kwargs: Json, plain_text: bool = False
) -> None:
    """Exports a model that no run made, so that it is served as the models trained from it are."""
    _require_free(out)
    pin = pin_saved(model)

    from sealrun.models.export import write_untrained
    from sealrun.tokens.rendering import load_renderer

    renderer = load_renderer(pin, template_kwargs=template_kwargs, plain_text=plain_text, uses_tools=uses_tools)
    with staged(out, join=True) as partial:
        write_untrained(pin, renderer, partial)
        _require_free(out)


def _require_free(out: Path) -> None:
    if out.exists() and (not out.is_dir() or not all(is_visitor(path.name) for path in out.iterdir())):
        raise InputError(f"{out} exists, and is never overwritten. Name a new folder.")
    if run := enclosing_run(out):
        raise InputError(f"{out} lies inside the run {run}, which is sealed. Name a folder outside it.")
