# A real PostgreSQL on loopback that asks for passwords, and a second OS user, for tests/learner.

if ! compgen -G '/usr/lib/postgresql/*/bin/initdb' > /dev/null; then
    apt_install postgresql
fi
postgres_programs=$(printf '%s\n' /usr/lib/postgresql/*/bin | sort -V | tail -n 1)
postgres_folder=$CI_SCRATCH/postgres
postgres_port=$(python -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])')
postgres_password=$(python -c 'import secrets; print(secrets.token_hex(16))')
as_postgres() { (cd "$postgres_folder" && runuser -u postgres -- "$postgres_programs/$1" "${@:2}"); }

install -d -m 700 -o postgres "$postgres_folder"
echo "$postgres_password" > "$postgres_folder/password"
chown postgres "$postgres_folder/password"
as_postgres initdb -D data -A scram-sha-256 --pwfile=password -E UTF8 --no-locale --no-sync > /dev/null
as_postgres pg_ctl start -D data -l log -w -s \
    -o "-p $postgres_port -c listen_addresses=127.0.0.1 -c unix_socket_directories= -c fsync=off"
on_exit 'as_postgres pg_ctl stop -D data -m immediate -s'
export SEALRUN_TEST_POSTGRES="postgresql://postgres:$postgres_password@127.0.0.1:$postgres_port/postgres"

# An account that every Debian has, so that CI leaves none behind.
export SEALRUN_TEST_OTHER_USER=nobody
