import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import psycopg
import pytest
from support.learners import Learner, sides

from sealrun.errors import InputError, SealrunError


def privacy(learner):
    learner.tick(max_steps=0)
    return learner.status()["ticks"][-1]["privacy"]


def test_nothing_in_a_home_is_open_to_others(stages):
    home = stages / "promoted" / "home"
    assert [path for path in [home, *home.rglob("*")] if path.stat().st_mode & 0o077] == []
    assert list(home.glob("cache/*/*"))


def test_a_tick_closes_an_opened_home_and_records_it(promoted):
    found = privacy(promoted)
    assert found.pop("method") == "Permissions were only inspected. No read as another user was tried."
    assert found == {"checked": ["files"], "private": True, "closed": [], "warnings": []}
    promoted.home.chmod(0o755)
    found = privacy(promoted)
    assert not found["private"] and "mode 755" in found["closed"][0] and promoted.home.stat().st_mode & 0o777 == 0o700


def test_another_os_user_reads_nothing(stages):
    if not (user := os.environ.get("SEALRUN_TEST_OTHER_USER")):
        pytest.skip("needs root and a second user: set SEALRUN_TEST_OTHER_USER, as .ci/learner.sh does")

    def readable(paths):
        script = (
            'for path; do if [ -d "$path" ]; then ls "$path"; else cat "$path"; fi > /dev/null && echo "$path"; done'
        )
        command = ["sh", "-c", script, "sh", *paths]
        return subprocess.run(
            command, user=user, extra_groups=[], cwd="/", capture_output=True, text=True
        ).stdout.split()

    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        folder = Path(name)
        folder.chmod(0o755)
        home = shutil.copytree(stages / "promoted" / "home", folder / "home", symlinks=True)
        learner = Learner(folder)
        learner.file.chmod(0o644)
        learner.run("no_op")
        assert readable([learner.file, home, *home.rglob("*")]) == [str(learner.file)]

        shutil.chown(home, user)
        with pytest.raises(InputError, match="Run the learner as that user"):
            learner.tick()


def test_another_postgresql_role_reads_nothing(tmp_path, postgres):
    learner = Learner(tmp_path, {"database": postgres.url})
    learner.file.chmod(0o600)
    learner.run("baseline", max_steps=1)
    found = privacy(learner)
    assert found.pop("method").startswith("Permissions were only inspected.")
    assert found == {"checked": ["files", "roles"], "private": True, "closed": [], "warnings": []}
    with pytest.raises(psycopg.OperationalError, match="permission denied for database"):
        psycopg.connect(postgres.strangers_url)

    with psycopg.connect(postgres.url, autocommit=True) as owner:
        tables = owner.execute("SELECT schemaname, tablename FROM pg_tables WHERE schemaname ~ '^sealrun'").fetchall()
        owner.execute(f"GRANT CONNECT ON DATABASE {postgres.name} TO PUBLIC")
        for schema in {schema for schema, _ in tables}:
            owner.execute(f"GRANT USAGE ON SCHEMA {schema} TO {postgres.stranger}")
            owner.execute(f"GRANT SELECT ON ALL TABLES IN SCHEMA {schema} TO PUBLIC")
    found = privacy(learner)
    assert len(found["closed"]) == 2 and "REVOKE CONNECT" in found["warnings"][0]
    assert {"examples", "receipts", "workflow_status"} <= {table for _, table in tables}
    with psycopg.connect(postgres.strangers_url, autocommit=True) as stranger:
        for schema, table in tables:
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                stranger.execute(f"SELECT * FROM {schema}.{table}")
    postgres.admin.execute(f"GRANT pg_read_all_data TO {postgres.stranger}")
    assert postgres.stranger in privacy(learner)["warnings"][0]


def test_the_check_really_reads_as_the_role_that_it_is_given(tmp_path, postgres, monkeypatch):
    other = {"role": postgres.stranger, "password_env": "OTHER_PASSWORD"}
    learner = Learner(tmp_path, {"database": postgres.url, "privacy": other}, rows=sides(2))
    learner.file.chmod(0o600)
    assert "OTHER_PASSWORD is not set" in privacy(learner)["warnings"][0]
    monkeypatch.setenv("OTHER_PASSWORD", "mis@typed")
    found = privacy(learner)
    assert "reading" not in found["checked"] and not found["private"] and "only inspected" in found["method"]
    assert "password authentication failed" in found["warnings"][0] and "typed" not in str(learner.status())

    monkeypatch.setenv("OTHER_PASSWORD", postgres.password)
    found = privacy(learner)
    assert found["private"] and "reading" in found["checked"] and "may not connect" in found["method"]
    postgres.admin.execute(f"GRANT CONNECT ON DATABASE {postgres.name} TO {postgres.stranger}")
    found = privacy(learner)
    assert found["private"] and found["method"].endswith("tried to read 9 tables, and could read none.")
    postgres.admin.execute(f"ALTER ROLE {postgres.stranger} SUPERUSER")  # which the inspection passes over
    found = privacy(learner)
    assert not found["private"] and len(found["warnings"]) == 1 and ".examples" in found["warnings"][0]


def test_another_role_is_refused_where_there_are_no_roles(tmp_path):
    with pytest.raises(InputError, match="this learner uses SQLite"):
        Learner(tmp_path, {"privacy": {"role": "guest"}}).tick()


def test_the_databases_password_is_neither_stored_nor_shown(tmp_path, postgres):
    learner = Learner(tmp_path, {"database": postgres.url}, rows=sides(2))
    learner.file.chmod(0o644)
    assert "holds a password" in privacy(learner)["warnings"][0]
    with learner.store() as store, store.reading() as db:
        records = db.exec_driver_sql(f"SELECT body FROM {store.schema}.records").all()
    assert postgres.password not in f"{records}{learner.status()}{(learner.home / 'learner.json').read_text()}"
    learner.set({"database": postgres.url.replace(postgres.password, "mistyped")})
    with pytest.raises(SealrunError, match="password authentication failed") as error:
        learner.tick()
    assert "mistyped" not in str(error.value)
