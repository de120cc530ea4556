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
from_conda() {
  have "$1" && return
  have micromamba || die "$1 is missing: put it on PATH, or install micromamba to get conda-forge's $2"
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

need_franz() {
  have go || die "go is missing: install Go 1.26 or later"
  go -C "$root/tests/clients/franz" build -o "$cache/bin/franz" .
}
