# shellcheck shell=bash
# The first release's pmd, built from git's history. It never changes, so it is built once.

FIRST_RELEASE=d4197eb

build_first_release() {
  local source=$SOCKETS/first-release
  git -C "$REPO" cat-file -e "$FIRST_RELEASE^{commit}" 2>/dev/null ||
    die "commit $FIRST_RELEASE, the first release, is not in this clone; run git fetch --unshallow"
  note "building the first release's pmd"
  mkdir "$source"
  git -C "$REPO" archive "$FIRST_RELEASE" | tar -x -C "$source"
  # Unoptimized, since it carries only a few packets.
  (cd "$source" && CARGO_PROFILE_DEV_DEBUG=false CARGO_INCREMENTAL=0 \
    cargo build --quiet --locked --target-dir target -p bnxt-tools --bin pmd)
  mv "$source/target/debug/pmd" "$LOGS/pmd-first-release"
  rm -r "$source"
}

stage_first_release() {
  [[ -e $LOGS/pmd-first-release ]] || build_first_release
  ln -sf "$LOGS/pmd-first-release" "$STAGE/bin/"
}
