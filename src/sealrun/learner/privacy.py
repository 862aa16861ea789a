"""Checks that a learner is its owner's alone. What is the learner's own is closed; the rest is reported."""

import os
import stat
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

import sqlalchemy as sa

from sealrun.learner.addresses import holds_password, without_database_secrets
from sealrun.learner.home import MARKER
from sealrun.learner.records import Privacy
from sealrun.learner.settings import OtherRole
from sealrun.learner.store import Db, Store

_GRANTS = sa.text("""
    SELECT DISTINCT quote_ident(nspname), CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
    FROM pg_namespace, aclexplode(nspacl) WHERE nspname IN (:records, :queue) AND grantee <> nspowner
""")
_READERS = sa.text("""
    SELECT rolname FROM pg_roles WHERE rolcanlogin AND NOT rolsuper AND rolname <> current_user
    AND has_schema_privilege(oid, :records, 'USAGE') AND has_database_privilege(oid, current_database(), 'CONNECT')
""")
_OPEN_DATABASE = sa.text("""
    SELECT quote_ident(current_database()) WHERE has_database_privilege('public', current_database(), 'CONNECT')
""")
_TABLES = sa.text("""
    SELECT quote_ident(schemaname) || '.' || quote_ident(tablename) FROM pg_tables
    WHERE schemaname IN (:records, :queue) ORDER BY 1
""")
_NOT_ALLOWED = "42501"
_OWNERS_LOGIN = {"user", "password", "sslcert", "sslkey", "sslpassword"}
_OWN = (MARKER, "records.sqlite*", "queue.sqlite*", "rounds", "cache", "workers")


@dataclass(frozen=True)
class Attempt:
    """What came of reading the learner's tables as another role."""

    was_made: bool
    method: str
    warning: str | None = None


def try_as_other_role(store: Store, other: OtherRole | None) -> Attempt:
    """Logs in to the learner's own database as that role. A failed log-in proves nothing, and is no pass."""
    if not (other and store.home.database):
        remedy = " Name a role in privacy.role to have one tried." if store.home.database else ""
        return Attempt(False, f"Permissions were only inspected. No read as another user was tried.{remedy}")

    def not_made(why: str) -> Attempt:
        warning = f"No read could be tried as the role {other.role}: {why}\nCheck the privacy section, and that role."
        return Attempt(False, f"Permissions were only inspected, since {other.role} could not log in.", warning)

    if other.password_env and not os.environ.get(other.password_env):
        return not_made(f"{other.password_env} is not set.")
    with store.reading() as db:
        tables = db.scalars(_TABLES, {"records": store.schema, "queue": store.queue_schema}).all()
    url = _as_role(store.home.database, other.role, os.environ.get(other.password_env or "", ""))
    engine = Store(replace(store.home, database=url)).engine.execution_options(isolation_level="AUTOCOMMIT")
    try:
        with engine.connect() as db:
            readable = [table for table in tables if _can_read(db, table)]
    except sa.exc.DBAPIError as error:
        # A refused connection has no error code. The server names this privilege, in any language, only after a log-in.
        if "CONNECT" in str(error.orig):
            return Attempt(True, f"The role {other.role} tried to read, and may not connect to the database.")
        return not_made(without_database_secrets(str(error.orig).strip().partition("\n")[0], url))
    finally:
        engine.dispose()
    method = f"The role {other.role} tried to read {len(tables)} tables, and could read {len(readable) or 'none'}."
    warning = f"The role {other.role} could read {', '.join(readable)}. Revoke whatever gives it that right."
    return Attempt(True, method, warning if readable else None)


def _as_role(database: str, role: str, password: str) -> str:
    parts = urlsplit(database)
    login = quote(role, safe="") + (f":{quote(password, safe='')}" if password else "")
    kept = [(name, value) for name, value in parse_qsl(parts.query) if name not in _OWNERS_LOGIN]
    query = urlencode(kept, safe="/", quote_via=quote)
    return parts._replace(netloc=f"{login}@{parts.netloc.rpartition('@')[2]}", query=query).geturl()


def _can_read(db: Db, table: str) -> bool:
    try:
        db.exec_driver_sql(f"SELECT 1 FROM {table} LIMIT 1", execution_options={"no_parameters": True})
    except sa.exc.DBAPIError as error:
        if getattr(error.orig, "sqlstate", None) == _NOT_ALLOWED:
            return False
        raise
    return True


def check_privacy(db: Db, store: Store, learner_file: Path, attempt: Attempt) -> Privacy:
    home, closed, warnings = store.home, [], [attempt.warning] if attempt.warning else []
    # Nothing below the home can be reached once it is closed. Files that others put there are not ours to change.
    for path in [home.folder, *(path for pattern in _OWN for path in home.folder.glob(pattern))]:
        try:
            mode = path.lstat().st_mode
            if mode & 0o077 and not stat.S_ISLNK(mode):
                path.chmod(stat.S_IMODE(mode) & ~0o077)
                closed.append(f"{path} was open to other users (mode {stat.S_IMODE(mode):o}), and is now closed.")
        except FileNotFoundError:  # SQLite's side files come and go
            continue
    if home.folder.stat().st_mode & 0o077:
        warnings.append(f"The file system of {home.folder} keeps no permissions. Move the home to one that does.")
    if home.database:
        schemas = {"records": store.schema, "queue": store.queue_schema}
        for schema, role in db.execute(_GRANTS, schemas).all():
            revoke = f"REVOKE ALL ON SCHEMA {schema} FROM {role} CASCADE"  # PostgreSQL has quoted both names
            db.exec_driver_sql(revoke, execution_options={"no_parameters": True})
            closed.append(f"The schema {schema} was open to {role}, and is now closed.")
        if readers := db.scalars(_READERS, schemas).all():
            warnings.append(f"These roles can read the records through a membership: {', '.join(readers)}. Revoke it.")
        if name := db.scalar(_OPEN_DATABASE):
            warnings.append(
                f"Every role may connect to the database. Run: REVOKE CONNECT ON DATABASE {name} FROM PUBLIC"
            )
        if holds_password(home.database) and learner_file.stat().st_mode & 0o044:
            warnings.append(f"{learner_file} holds a password, and others can read it. Use ~/.pgpass, or chmod 600.")
    checked = ["files", "roles"] if home.database else ["files"]
    checked += ["reading"] if attempt.was_made else []
    private = not (closed or warnings)
    return Privacy(checked=checked, private=private, closed=closed, warnings=warnings, method=attempt.method)
