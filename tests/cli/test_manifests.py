from support.in_process import command
from support.manifests import write_shards
from support.speech import coded_rows, write_speech_recipe


def test_a_manifest_is_made_planned_from_and_checked(tmp_path):
    files, folder = write_shards(tmp_path, coded_rows(12)), tmp_path / "rows"
    recipe = write_speech_recipe(tmp_path, dataset="rows")
    assert "does not exist" in command("plan", recipe, status=2).stderr
    assert "--recipe and --output" in command("manifest", *files, status=2).stderr
    made = command("manifest", *files, "--recipe", recipe, "-o", folder, "--workers", 1, "--json").json
    stage = command("plan", recipe, "--json").json["stages"][0]
    assert (made["shards"], made["rows"], made["sha256"]) == (3, 12, stage["sha256"])
    assert round(made["hours"] * 3600 * 12.5) == 30
    assert "Every shard is as it was" in command("manifest", "--check", folder).stdout
    files[2].write_text("")
    assert "2.jsonl has changed" in command("manifest", "--check", folder, status=1).stdout
