#!/usr/bin/env bash
# Installs what the tests and benchmarks run against, at pinned versions, under .cache/.
# Source this file, name the programs that you need to `require`, and then call the need_* functions.
# Each does nothing once its tool is there.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${FROSTLINE_TOOLS:-$root/.cache}
mkdir -p "$cache/bin" "$cache/toolchains"
# A toolchain is installed only where the system's is missing or too old, so it comes first.
export FROSTLINE_TOOLS=$cache PATH=$cache/toolchains:$PATH:$cache/bin

die() {
  echo "error: $*" >&2
  exit 1
}

have() { command -v "$1" >/dev/null; }

# at_least MINIMUM COMMAND...: whether the first version number that COMMAND prints is high enough
at_least() {
  local found
  found=$("${@:2}" 2>&1 | grep -Eo '[0-9]+(\.[0-9]+)*' | head -n 1) && have "$2" &&
    printf '%s\n' "$1" "$found" | sort --check=quiet --version-sort
}

has_jdk() { at_least 17 javac -version; }
has_go() { at_least 1.26 go version; }
has_node() { at_least 20.15 node --version && have npm; }
# kafka-python 2.0.2 does not load on Python 3.12 or later.
has_python() { python3 -c 'import pip, sys; sys.exit(sys.version_info >= (3, 12))' 2>/dev/null; }
has_docker() { docker info >/dev/null 2>&1; }
can_use_apt() { have apt-get && [ "$(id -u)" = 0 ]; }

# Prints what the user must install, if NAME is not here and this script cannot get it.
missing() {
  case $1 in
    rust) at_least 1.95 cargo --version || echo "Rust 1.95 or later, for example from rustup" ;;
    cc) have cc || echo "a C compiler, as cc" ;;
    jdk) has_jdk || have micromamba || echo "a JDK, version 17 or later (or micromamba)" ;;
    maven) have mvn || have micromamba || echo "Maven (or micromamba)" ;;
    go) has_go || have micromamba || echo "Go 1.26 or later (or micromamba)" ;;
    node) has_node || have micromamba || echo "Node.js 20.15 or later, with npm (or micromamba)" ;;
    python) has_python || have micromamba || echo "Python 3.11 with pip, as python3 (or micromamba)" ;;
    minio) have minio || have micromamba || has_docker || echo "minio (or micromamba, or a Docker engine)" ;;
    shellcheck | ruff | mc) have "$1" || have micromamba || echo "$1 (or micromamba)" ;;
    docker-compose | kubectl | helm)
      [ -x "$cache/bin/$1" ] || have micromamba || echo "$1, linked into $cache/bin (or micromamba)"
      ;;
    kcat | zstd | haproxy | chromium | systemd-analyze) have "$1" || can_use_apt || echo "$1, from your system's packages" ;;
    promtool) have promtool || have apt-get || echo "promtool, which comes with Prometheus" ;;
    *) have "$1" || echo "$1" ;;
  esac
}

# require NAME...: fails at once, in one message, with all that cannot be installed.
require() {
  local name lacking
  lacking=$(for name; do missing "$name"; done)
  [ -z "$lacking" ] || die "install these first, and run this again:"$'\n'"  ${lacking//$'\n'/$'\n'  }"
}

# toolchain PACKAGE=VERSION PROGRAM...
toolchain() {
  local program prefix=$cache/conda/${1%%=*}
  echo "Installing $1"
  micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge "$1" >/dev/null
  for program in "${@:2}"; do ln -sf "$prefix/bin/$program" "$cache/toolchains/$program"; done
  hash -r
}

need_jdk() { has_jdk || toolchain openjdk=17 java javac jar; }
need_maven() {
  need_jdk
  have mvn || toolchain maven=3.9 mvn
}
need_go() { has_go || toolchain go-nocgo=1.26 go gofmt; }
need_node() { has_node || toolchain nodejs=20 node npm; }
need_python() { has_python || toolchain python=3.11 python3; }

# from_conda PROGRAM PACKAGE=VERSION
from_conda() { have "$1" || pinned_from_conda "$@"; }

# Like from_conda, but ignores any other copy on PATH. Run the program as "$cache/bin/PROGRAM".
pinned_from_conda() {
  [ -x "$cache/bin/$1" ] && return
  echo "Installing $2"
  micromamba create --quiet --yes --prefix "$cache/conda/$1" --channel conda-forge "$2" >/dev/null
  ln -sf "$cache/conda/$1/bin/$1" "$cache/bin/$1"
}

# from_debian PROGRAM PACKAGE
from_debian() {
  have "$1" && return
  echo "Installing $2"
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "$2" >/dev/null
}

# install_if_changed NAME DIR PINS COMMAND...: unless DIR was made from the same file PINS, empties it
# and runs COMMAND. The copy of PINS comes last, so that an install that failed is repeated.
install_if_changed() {
  local copy=$2/${3##*/}.installed
  cmp -s "$3" "$copy" && return
  echo "Installing $1"
  rm -rf "$2"
  mkdir -p "$2"
  "${@:4}"
  cp "$3" "$copy"
}

# copy_jars POM DIR MAVEN_OPTION...
copy_jars() {
  need_maven
  mvn --batch-mode --quiet --file "$1" dependency:copy-dependencies -DoutputDirectory="$2" "${@:3}"
}

# pip_install DIR PIP_OPTION...
pip_install() { python3 -m pip install --quiet --disable-pip-version-check --target "$@"; }

need_rust_linters() {
  cargo clippy --version >/dev/null 2>&1 && cargo fmt --version >/dev/null 2>&1 && return
  have rustup || die "clippy or rustfmt is missing: install them, for example with conda-forge's rust"
  rustup component add clippy rustfmt
}

need_minio() { from_conda minio minio-server=2025.01.20.14.49.07; }

need_kafka() {
  local source=$root/tests/clients/java
  need_jdk
  install_if_changed "Apache Kafka" "$cache/kafka" "$source/pom.xml" \
    copy_jars "$source/pom.xml" "$cache/kafka/libs"
  javac -Xlint:all,-path,-processing -Werror -cp "$cache/kafka/libs/*" -d "$cache/kafka/classes" "$source"/*.java
  [ -f "$cache/kafka/classes.jsa" ] || archive_kafka_classes
}

# The tests start some two hundred JVMs. With a class data archive, each needs far less CPU time to start.
archive_kafka_classes() {
  local jar
  for jar in "$cache"/kafka/libs/{kafka,scala-library,jackson-{core,databind},argparse}*.jar; do
    jar tf "$jar" | sed -n 's/\.class$//p'
  done >"$cache/kafka/classes.list"
  java -XX:DumpLoadedClassList="$cache/kafka/jdk.list" -cp "$cache/kafka/libs/*" \
    kafka.tools.StorageTool random-uuid >/dev/null 2>&1
  grep -v '^[#@]' "$cache/kafka/jdk.list" | cut -d ' ' -f 1 >>"$cache/kafka/classes.list"
  java -Xshare:dump -XX:+UseSerialGC -XX:SharedClassListFile="$cache/kafka/classes.list" \
    -XX:SharedArchiveFile="$cache/kafka/classes.jsa" -cp "$cache/kafka/libs/*" >/dev/null
}

need_mirror_maker() {
  local pom=$root/tests/clients/mirror/pom.xml
  install_if_changed MirrorMaker "$cache/mirror" "$pom" copy_jars "$pom" "$cache/mirror"
}

# Brokers of the ZooKeeper years, for the tests of an upgrade and of eviction.
need_old_kafka() {
  local version pom=$root/tests/clients/zookeeper/pom.xml
  for version in 2.8.2 3.6.2 3.9.1; do
    install_if_changed "Apache Kafka $version" "$cache/kafka-$version" "$pom" \
      copy_jars "$pom" "$cache/kafka-$version" -Dkafka="$version"
  done
}

# The first breaks conditional writes that overlap, and the second does not.
need_seaweedfs() {
  local version
  for version in 4.09 4.18; do
    [ -x "$cache/conda/weed-$version/bin/weed" ] && continue
    echo "Installing SeaweedFS $version"
    micromamba create --quiet --yes --prefix "$cache/conda/weed-$version" --channel conda-forge \
      "seaweedfs=$version" >/dev/null
  done
}

# franz-go, sarama and kafka-go
need_go_clients() {
  need_go
  go -C "$root/tests/clients/go" build -o "$cache/bin/franz" ./franz
  go -C "$root/tests/clients/go" build -o "$cache/bin/read-with-go" ./read
  go -C "$root/tests/clients/go" build -o "$cache/bin/schema-registry" ./registry
}

need_kafkajs() {
  local manifest=$root/tests/clients/node/package.json
  need_node
  install_if_changed kafkajs "$cache/node" "$manifest" npm_install "$manifest" "$cache/node"
}

# npm_install MANIFEST DIR
npm_install() {
  cp "$1" "$2"
  npm install --silent --no-audit --no-fund --ignore-scripts --no-package-lock --prefix "$2"
}

# Import it with PYTHONPATH=$FROSTLINE_TOOLS/python.
need_kafka_python() {
  need_python
  if [ ! -d "$cache/python/kafka_python-2.0.2.dist-info" ]; then
    echo "Installing kafka-python"
    pip_install "$cache/python" --no-deps --upgrade kafka-python==2.0.2
  fi
}

# DuckDB, pyarrow, and Confluent's serializers, for the tests of `export`.
need_query_engines() {
  local wanted=$root/tests/clients/python/requirements.txt
  need_python
  install_if_changed "DuckDB, pyarrow and confluent-kafka" "$cache/engines" "$wanted" \
    pip_install "$cache/engines" --no-compile --requirement "$wanted"
}

need_spark() {
  local pom=$root/tests/clients/spark/pom.xml
  need_python
  install_if_changed Spark "$cache/spark" "$pom" install_spark "$pom"
}

install_spark() {
  pip_install "$cache/spark" pyspark==4.3.0
  copy_jars "$1" "$cache/spark/pyspark/jars" \
    -DincludeArtifactIds=spark-sql-kafka-0-10_2.13,spark-token-provider-kafka-0-10_2.13,kafka-clients,commons-pool2
}

need_azurite() {
  need_node
  have azurite-blob && return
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
  echo "Installing promtool"
  rm -rf "$cache/prometheus"
  mkdir "$cache/prometheus"
  apt-cache show "$package" 2>/dev/null | grep -q . || apt-get update -qq || die "$remedy"
  (cd "$cache/prometheus" && apt-get download -qq "$package") || die "$remedy"
  dpkg-deb --extract "$cache/prometheus"/*.deb "$cache/prometheus"
  ln -sf "$cache/prometheus/usr/bin/promtool" "$cache/bin/promtool"
}

need_helm() { pinned_from_conda helm kubernetes-helm=4.2.0; }

# It brings the schemas of Kubernetes with it.
need_kubernetes_validate() {
  need_python
  [ -d "$cache/validate/kubernetes_validate-1.37.0.dist-info" ] && return
  echo "Installing kubernetes-validate"
  pip_install "$cache/validate" --no-warn-conflicts --no-compile --upgrade kubernetes-validate==1.37.0
}

need_deploy_checkers() {
  need_helm
  need_kubernetes_validate
  need_promtool
  pinned_from_conda docker-compose docker-compose=5.5.1
  pinned_from_conda kubectl kubernetes-client=1.34.3
  from_debian systemd-analyze systemd
  need_node
}

need_released() {
  export FROSTLINE_RELEASED=$cache/released/bin/frostline
  [ -x "$FROSTLINE_RELEASED" ] && return
  echo "Building release 0.1.0"
  mkdir -p "$cache/released/source"
  git archive 68a1cd8 | tar -x -C "$cache/released/source"
  cargo install --quiet --locked --debug --path "$cache/released/source" --root "$cache/released"
  rm -r "$cache/released/source"
}
