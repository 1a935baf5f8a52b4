# shellcheck shell=bash
# The stage: a copy of the lab's scripts and of our binaries, which a guest sees as /lab.

begin_stage() {
  STAGE=$LOGS/stage
  rm -rf "$STAGE"
  mkdir -p "$STAGE/bin"
  cp -r "$LAB"/{guest,lib,suites} "$STAGE/"
  cp "$REPO/hugepage-setup.sh" "$STAGE/bin/"
}

# exclusively COMMAND...: suites run side by side, but only one at a time builds or installs.
exclusively() {
  (
    flock 7
    "$@" 7>&-
  ) 7>"$LOGS/stage.lock"
}

# use_host_packages NAME...: installs those Debian packages on the host.
use_host_packages() { exclusively install_packages "$@"; }

# use_tools NAME...: builds those commands in release, and puts them on the checks' PATH.
use_tools() { exclusively stage_built --bin "$TARGET/release" "$@"; }

# use_examples NAME...: the same for the workspace's examples.
use_examples() { exclusively stage_built --example "$TARGET/release/examples" "$@"; }

# use_library: builds the C library, and puts it where pmd-run finds it.
use_library() { exclusively stage_library; }

stage_library() {
  [[ ! -e $STAGE/bin/libibverbs.so ]] || return 0
  if $BUILD; then
    note "building libibverbs.so"
    (cd "$REPO" && cargo build --quiet --release --locked --workspace --example=manuals --lib)
  fi
  cp -P "$TARGET"/release/lib{ibverbs,rdmacm}.so{,.1} "$STAGE/bin/"
}

# use_tests PACKAGE: the same for that package's unit tests, as the command PACKAGE-tests.
use_tests() { exclusively stage_tests "$1"; }

stage_tests() {
  local kept=$LOGS/$1-tests built
  if $BUILD; then
    note "building the tests of $1"
    built=$(cd "$REPO" && cargo test --quiet --locked --no-run --lib -p "$1" --message-format json |
      sed -n 's/.*"executable":"\([^"]*\)".*/\1/p')
    cp "$built" "$kept"
  fi
  cp "$kept" "$STAGE/bin/"
}

use_all_tools() {
  local commands=("$REPO"/tools/src/bin/*)
  use_tools "${commands[@]##*/}"
  use_library
}

# use_package: builds the Debian package, which a guest finds as /lab/bnxt-pmd.deb.
use_package() {
  exclusively stage_package
  BUILD=false use_all_tools
}

stage_package() {
  [[ ! -e $STAGE/bnxt-pmd.deb ]] || return 0
  if $BUILD; then
    note "building the Debian package"
    CARGO_TERM_QUIET=true CARGO_TARGET_DIR=$TARGET "$REPO/packaging/build-deb" >/dev/null
  fi
  cp "$TARGET"/debian/*.deb "$STAGE/bnxt-pmd.deb"
}

# stage_built CARGO_FLAG FOLDER NAME...
stage_built() {
  local flag=$1 folder=$2 name missing=()
  shift 2
  for name; do [[ -e $STAGE/bin/$name ]] || missing+=("$name"); done
  ((${#missing[@]})) || return 0
  if $BUILD; then
    note "building ${missing[*]}"
    # With an example, features are those of the package's build, so no command is linked twice.
    (cd "$REPO" && cargo build --quiet --release --locked --workspace --example=manuals \
      "${missing[@]/#/$flag=}")
  fi
  cp "${missing[@]/#/$folder/}" "$STAGE/bin/"
}
