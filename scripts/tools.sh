#!/usr/bin/env bash
# Installs what the tests and benchmarks run against, at pinned versions, under .cache/.
# Source this file and call the need_* functions. Each does nothing once its tool is there.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${FROSTLINE_TOOLS:-$root/.cache}
mkdir -p "$cache/bin"
export FROSTLINE_TOOLS=$cache PATH=$PATH:$cache/bin

die() {
  echo "error: $*" >&2
  exit 1
}

have() { command -v "$1" >/dev/null; }

# from_conda PROGRAM PACKAGE=VERSION
from_conda() { have "$1" || pinned_from_conda "$@"; }

# Like from_conda, but ignores any other copy on PATH. Run the program as "$cache/bin/PROGRAM".
pinned_from_conda() {
  [ -x "$cache/bin/$1" ] && return
  have micromamba || die "$1 is missing: link it into $cache/bin, or install micromamba to get conda-forge's $2"
  echo "Installing $2"
  micromamba create --quiet --yes --prefix "$cache/conda/$1" --channel conda-forge "$2" >/dev/null
  ln -sf "$cache/conda/$1/bin/$1" "$cache/bin/$1"
}

# from_debian PROGRAM PACKAGE
from_debian() {
  have "$1" && return
  if ! have apt-get || [ "$(id -u)" != 0 ]; then
    die "$1 is missing: install your system's $2 package"
  fi
  echo "Installing $2"
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "$2" >/dev/null
}

need_rust_linters() {
  cargo clippy --version >/dev/null 2>&1 && cargo fmt --version >/dev/null 2>&1 && return
  have rustup || die "clippy or rustfmt is missing: install them, for example with conda-forge's rust"
  rustup component add clippy rustfmt
}

need_minio() {
  # With neither MinIO nor micromamba, the tests start a container.
  if ! have minio && ! have micromamba && docker info >/dev/null 2>&1; then return; fi
  from_conda minio minio-server=2025.01.20.14.49.07
}

need_kafka() {
  local source=$root/tests/clients/java
  have javac || die "javac is missing: install a JDK, version 17 or later"
  if ! cmp -s "$source/pom.xml" "$cache/kafka/pom.xml"; then
    have mvn || die "mvn is missing: install Maven"
    echo "Installing Apache Kafka"
    rm -rf "$cache/kafka"
    mvn --batch-mode --quiet --file "$source/pom.xml" dependency:copy-dependencies \
      -DoutputDirectory="$cache/kafka/libs"
    cp "$source/pom.xml" "$cache/kafka/pom.xml"
  fi
  javac -Xlint:all,-path,-processing -Werror -cp "$cache/kafka/libs/*" -d "$cache/kafka/classes" "$source"/*.java
}

need_mirror_maker() {
  local pom=$root/tests/clients/mirror/pom.xml
  cmp -s "$pom" "$cache/mirror/pom.xml" && return
  echo "Installing MirrorMaker"
  rm -rf "$cache/mirror"
  mvn --batch-mode --quiet --file "$pom" dependency:copy-dependencies \
    -DoutputDirectory="$cache/mirror"
  cp "$pom" "$cache/mirror/pom.xml"
}

# Brokers that need ZooKeeper, for the tests of an upgrade.
need_old_kafka() {
  local version pom=$root/tests/clients/zookeeper/pom.xml
  for version in 2.8.2 3.9.1; do
    cmp -s "$pom" "$cache/kafka-$version/pom.xml" && continue
    echo "Installing Apache Kafka $version"
    rm -rf "$cache/kafka-$version"
    mvn --batch-mode --quiet --file "$pom" dependency:copy-dependencies \
      -Dkafka="$version" -DoutputDirectory="$cache/kafka-$version"
    cp "$pom" "$cache/kafka-$version/pom.xml"
  done
}

# The first breaks conditional writes that overlap, and the second does not.
need_seaweedfs() {
  local version
  for version in 4.09 4.18; do
    [ -x "$cache/conda/weed-$version/bin/weed" ] && continue
    have micromamba || die "SeaweedFS is missing: install micromamba to get it from conda-forge"
    echo "Installing SeaweedFS $version"
    micromamba create --quiet --yes --prefix "$cache/conda/weed-$version" --channel conda-forge \
      "seaweedfs=$version" >/dev/null
  done
}

need_go() { have go || die "go is missing: install Go 1.26 or later"; }

need_node() { have node || die "node is missing: install Node.js, version 20.15 or later"; }

# franz-go, sarama and kafka-go
need_go_clients() {
  need_go
  go -C "$root/tests/clients/go" build -o "$cache/bin/franz" ./franz
  go -C "$root/tests/clients/go" build -o "$cache/bin/read-with-go" ./read
}

need_kafkajs() {
  local manifest=$root/tests/clients/node/package.json
  need_node
  cmp -s "$manifest" "$cache/node/installed.json" && return
  have npm || die "npm is missing: install Node.js, version 20.15 or later"
  echo "Installing kafkajs"
  mkdir -p "$cache/node"
  cp "$manifest" "$cache/node/package.json"
  npm install --silent --no-audit --no-fund --ignore-scripts --no-package-lock --prefix "$cache/node"
  cp "$manifest" "$cache/node/installed.json"
}

# Import it with PYTHONPATH=$FROSTLINE_TOOLS/python. This release does not load on Python 3.12 or later.
need_kafka_python() {
  have python3 || die "python3 is missing: install Python 3.11, with pip"
  if [ ! -d "$cache/python/kafka_python-2.0.2.dist-info" ]; then
    echo "Installing kafka-python"
    python3 -m pip install --quiet --disable-pip-version-check --no-deps --upgrade \
      --target "$cache/python" kafka-python==2.0.2
  fi
  PYTHONPATH=$cache/python python3 -c 'import kafka' ||
    die "kafka-python 2.0.2 does not load: put Python 3.11 first on PATH, as python3"
}

need_azurite() {
  have azurite-blob && return
  have npm || die "npm is missing: install Node.js, version 20 or later"
  echo "Installing Azurite"
  # Later releases need Node.js 22.
  npm install --silent --no-audit --no-fund --ignore-scripts --prefix "$cache/azurite" azurite@3.35.0
  ln -sf "$cache/azurite/node_modules/.bin/azurite-blob" "$cache/bin/azurite-blob"
}

# conda-forge's Prometheus has no promtool. Debian's is only unpacked, as installing starts a server.
need_promtool() {
  [ -x "$cache/bin/promtool" ] && return
  if have promtool; then
    ln -s "$(command -v promtool)" "$cache/bin/promtool"
    return
  fi
  local package='prometheus=2.42.0*' remedy="promtool is missing: link it into $cache/bin"
  have apt-get || die "$remedy"
  echo "Installing promtool"
  rm -rf "$cache/prometheus"
  mkdir "$cache/prometheus"
  apt-cache show "$package" 2>/dev/null | grep -q . || apt-get update -qq || die "$remedy"
  (cd "$cache/prometheus" && apt-get download -qq "$package") || die "$remedy"
  dpkg-deb --extract "$cache/prometheus"/*.deb "$cache/prometheus"
  ln -sf "$cache/prometheus/usr/bin/promtool" "$cache/bin/promtool"
}

need_deploy_checkers() {
  need_promtool
  pinned_from_conda docker-compose docker-compose=5.5.1
  pinned_from_conda kubectl kubernetes-client=1.34.3
  from_debian systemd-analyze systemd
  need_node
}
