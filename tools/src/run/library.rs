//! Finds the shared library, and has the loader put it in place of rdma-core's.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

const FILE: &str = "libibverbs.so";
/// Its folder, from the prefix under which the commands are installed.
const INSTALLED: &str = "lib/bnxt-pmd";

/// The values of `LD_PRELOAD` and `LD_LIBRARY_PATH`.
///
/// The first lets the library answer libc's calls about the device. The second makes it what
/// `dlopen` and the loader find under each of rdma-core's names.
pub(super) fn loader_variables() -> Result<[(&'static str, OsString); 2]> {
    let folder = folder()?;
    let text = folder.to_string_lossy();
    ensure!(
        !text.contains([':', ';', '$']),
        "the loader cannot search {text}, whose name has `:`, `;` or `$`; move or rename it"
    );
    // The loader splits LD_PRELOAD at spaces too, but it can search for a bare name.
    let preload = if text.contains(' ') {
        FILE.into()
    } else {
        folder.join(FILE)
    };
    let joined = |name, ours: PathBuf, ours_first: bool| {
        let mut parts = vec![ours.into_os_string()];
        parts.extend(env::var_os(name).filter(|theirs| !theirs.is_empty()));
        parts.rotate_left(usize::from(!ours_first));
        (name, parts.join(":".as_ref()))
    };
    // A sanitizer's runtime must stay the first to be loaded.
    Ok([
        joined("LD_PRELOAD", preload, false),
        joined("LD_LIBRARY_PATH", folder, true),
    ])
}

/// Beside this command, as cargo builds it; or where a package or the remedy below puts it.
fn folder() -> Result<PathBuf> {
    let command = env::current_exe().context("finding pmd-run's own path; is /proc mounted?")?;
    let beside = command.parent().unwrap_or(&command);
    let installed = beside.with_file_name(INSTALLED);
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("");
    // `cargo install --git` names its copy of the source after the commit.
    let target = installed.join(source.file_name().unwrap_or_default());
    let places = [beside.to_owned(), installed.clone(), target.join("release")];
    if let Some(found) = places.into_iter().find(|place| place.join(FILE).is_file()) {
        return Ok(found);
    }
    let manifest = source.join("pmd/ibverbs/Cargo.toml");
    let (manifest, target) = (manifest.to_string_lossy(), target.to_string_lossy());
    let mut build = vec!["cargo", "build", "--locked", "--manifest-path", &manifest];
    match (beside.join("deps").is_dir(), beside.ends_with("debug")) {
        (true, true) => {}
        (true, false) => build.push("--release"),
        (false, _) => build.extend(["--release", "--target-dir", &target]),
    }
    bail!(
        "{FILE} is in neither {} nor {}; cargo neither installs libraries nor builds them for \
         `--bin`. Build it once with:\n  {}",
        beside.display(),
        installed.display(),
        shell_words::join(build)
    )
}
