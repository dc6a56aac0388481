#!/bin/sh
# The steps that fill an image. Both recipes run them, and so does the route without root.
#   install.sh locked FILE   make the environment from a hashed lock
#   install.sh extra FILE    add the user's packages, keeping every locked version
#   install.sh infiniband    a part of `locked`, for a lock with NCCL
set -eu
venv=/opt/trainmark/venv

# The host's proxy, index and certificates: mounted during the build, and never stored.
[ ! -f /mnt/pip.env ] || . /mnt/pip.env
[ ! -s /mnt/ca.pem ] || export PIP_CERT=/mnt/ca.pem
export PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_PROGRESS_BAR=off

apt_install() {
  apt-get update
  apt-get install --yes --no-install-recommends "$@"
  rm -r /var/lib/apt/lists/*
}

# torch.compile calls a C++ compiler, which needs Python's headers.
add_compiler() {
  if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
    apt_install g++ python3-dev
  else
    echo "warning: this base has no g++, so runs with framework: torch and jit: true will fail"
  fi
}

# NCCL loads libibverbs and the card's provider as it starts. Without them it uses TCP.
# A site may reach pip's index and not apt's. A run that then misses InfiniBand is invalid.
add_infiniband() {
  sh "$0" infiniband ||
    echo "warning: this image has no libibverbs, so runs on several nodes cannot use InfiniBand"
}

# An ordinary user cannot change the base, so the libraries go into the environment's folder.
unpack_infiniband() {
  apt=$(mktemp -d)
  mkdir -p "$apt/lists/partial" "$apt/archives/partial"
  set -- -o Dir::State::Lists="$apt/lists" -o Dir::Cache="$apt" -o Debug::NoLocking=1
  apt-get "$@" update
  apt-get "$@" install --yes --no-install-recommends --download-only libibverbs1 ibverbs-providers
  for package in "$apt"/archives/*.deb; do dpkg-deb --extract "$package" $venv/rdma; done
  folders=$(find $venv/rdma -name 'lib*.so*' -printf '%h\n' | sort -u | paste -sd:)
  drivers=$(sed 's/^driver //' $venv/rdma/etc/libibverbs.d/*.driver | paste -sd:)
  cat >$venv/bin/with-rdma <<END
#!/bin/sh
export LD_LIBRARY_PATH=\${LD_LIBRARY_PATH:+\$LD_LIBRARY_PATH:}$folders RDMAV_DRIVERS=$drivers
exec "\$@"
END
  chmod +x $venv/bin/with-rdma
}

case $1 in
  locked)
    if ! python3 -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))'; then
      echo "ERROR: images.base needs Python 3.11 or later as python3, with its venv module." >&2
      exit 1
    fi
    if grep -q '^torch==' "$2" && ! command -v g++ >/dev/null; then add_compiler; fi
    python3 -m venv $venv
    if grep -q '^nvidia-nccl' "$2" && ! [ -d /etc/libibverbs.d ]; then add_infiniband; fi
    $venv/bin/pip install --require-hashes --no-deps --requirement "$2"
    ;;
  infiniband)
    if [ "$(id -u)" = 0 ]; then apt_install libibverbs1 ibverbs-providers; else unpack_infiniband; fi
    ;;
  extra)
    [ -s "$2" ] || exit 0
    $venv/bin/pip freeze >$venv/locked-versions.txt
    $venv/bin/pip install --constraint $venv/locked-versions.txt --requirement "$2"
    ;;
esac
