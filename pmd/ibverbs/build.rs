//! Gives the library rdma-core's soname, symbol versions and file names.

use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::{env, fs, io};

const SONAME: &str = "libibverbs.so.1";
const BUILT: &str = "libibverbs.so";
const OTHER_NAMES: [&str; 3] = [SONAME, "librdmacm.so.1", "librdmacm.so"];

fn main() -> io::Result<()> {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let verbs = [0, 1].into_iter().chain(5..=18);
    let versions = (verbs.map(|minor| format!("IBVERBS_1.{minor}")))
        .chain([34, 57, 59, 64, 65].map(|abi| format!("IBVERBS_PRIVATE_{abi}")))
        .chain((0..=5).map(|minor| format!("RDMACM_1.{minor}")));
    // The script only declares the versions; `export!` puts each name under its own.
    let script = out.join("versions.map");
    let nodes: Vec<_> = versions.map(|version| version + " {};\n").collect();
    fs::write(&script, nodes.concat())?;
    println!(
        "cargo::rustc-link-arg=-Wl,--version-script={}",
        script.display()
    );
    // The library's threads and exit handler must outlive a `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,{SONAME},-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");

    // Cargo writes a library under one name, and the loader asks for the others.
    let profile_folder = out
        .ancestors()
        .nth(3)
        .expect("OUT_DIR is PROFILE/build/PACKAGE/out");
    for name in OTHER_NAMES {
        match symlink(BUILT, profile_folder.join(name)) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
    }
    Ok(())
}
