#!/bin/bash
# As root: slurm-start.sh /abs/DIR [bare]
# Starts two nodes on loopback, with accounting and two stand-in GPUs each. A bare cluster has neither.
# SLURM's commands then need SLURM_CONF=DIR/slurm.conf. `.ci/install-cluster` installs the programs.
set -euo pipefail
D=$1; KIND=${2:-full}; R=$(dirname "$(readlink -f "$0")"); H=$(hostname -s)
export SLURM_CONF=$D/slurm.conf MYSQL_UNIX_PORT=$D/mariadb/socket

await() {
  for _ in $(seq 480); do "$@" >/dev/null 2>&1 && return; sleep 0.25; done
  echo "'$*' never succeeded" >&2; tail -n 20 "$D"/*.log >&2; exit 1
}
nodes_are_idle() { [ "$(sinfo -h -p main -t idle -o %D)" = 2 ]; }

start_accounting() {
  local server=(--no-defaults --user=root --datadir="$D/mariadb" --innodb-log-file-size=16M
                --innodb-flush-log-at-trx-commit=0)
  [ -d "$D/mariadb" ] || mariadb-install-db "${server[@]}" --skip-test-db \
    --auth-root-authentication-method=socket >"$D/mariadb-install.log" 2>&1
  setsid mariadbd "${server[@]}" --skip-networking --socket="$MYSQL_UNIX_PORT" \
    --pid-file="$D/mariadbd.pid" </dev/null >"$D/mariadbd.log" 2>&1 &
  await mariadb --no-defaults --socket="$MYSQL_UNIX_PORT" --execute 'select 1'
  chmod 600 "$D/slurmdbd.conf"
  slurmdbd
  await sacctmgr list cluster  # slurmctld adds its cluster, and root's account with it
}

getent ahostsv4 "$H" | head -1 | grep -q '^127\.' || { echo "$H must resolve to loopback" >&2; exit 1; }
mkdir -p "$D"/{munge,state,spool/n1,spool/n2,dev}
for f in slurm slurmdbd gres; do sed "s#@DIR@#$D#g;s#@HOST@#$H#g" "$R/$f.conf.in" >"$D/$f.conf"; done
for g in n{1,2}gpu{0,1}; do [ -e "$D/dev/$g" ] || mknod -m 666 "$D/dev/$g" c 1 3; done  # clones of /dev/null
[ -f "$D/munge/key" ] || mungekey -c -k "$D/munge/key"
munged --socket "$D/munge/socket" --key-file "$D/munge/key" --pid-file "$D/munged.pid" \
       --log-file "$D/munge/log" --seed-file "$D/munge/seed"
if [ "$KIND" = bare ]; then
  sed -i '/^Accounting/d;/^GresTypes/d;s/ Gres=.*//' "$SLURM_CONF"; rm "$D/gres.conf"
else
  start_accounting
fi
slurmctld -c; slurmd -N n1; slurmd -N n2
await nodes_are_idle
