#!/usr/bin/env bash
# Unpacks Debian's Python for 64-bit Arm, with the packages that the kernels' tests import, into
# the folder $2. The Python $1 fetches the wheels. Nothing is installed, so it needs no root.
set -euo pipefail
host_python=$1 root=$2
shift 2

state=$(mktemp -d)
trap 'rm -rf "$state"' EXIT
mkdir -p "$state/lists/partial" "$state/archives/partial" "$root"
touch "$state/status"
apt=(
  apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1
  -o "Dir::State=$state" -o "Dir::State::status=$state/status" -o "Dir::Cache=$state"
)
"${apt[@]}" update
"${apt[@]}" install --download-only --no-install-recommends --yes python3 libstdc++6
for package in "$state"/archives/*.deb; do
  dpkg --extract "$package" "$root"
done

# Newer releases of Debian keep even the loader under /usr.
[ -e "$root/lib" ] || ln -s usr/lib "$root/lib"
version=$(readlink "$root/usr/bin/python3")
"$host_python" -m pip install --quiet --no-compile --only-binary :all: \
  --python-version "${version#python}" \
  --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
  --target "$root/usr/lib/python3/dist-packages" "$@"
