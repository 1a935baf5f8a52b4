//! Has a C compiler compare the declared layouts and constants with rdma-core's headers.

use std::fmt::Write;
use std::fs;
use std::path::Path;
use std::process::Command;

/// A type as Rust lays it out.
pub(crate) struct Layout {
    pub c_type: &'static str,
    pub size: usize,
    /// Whether later headers have more fields at its end.
    pub grows: bool,
    /// The name, offset and size of each field.
    pub fields: &'static [(&'static str, usize, usize)],
}

/// Fails unless `/usr/include/HEADER` agrees. Without that file it skips; `.ci/run` installs it.
pub(crate) fn assert_matches(header: &str, layouts: &[&[Layout]], constants: &[(&str, i128)]) {
    if !Path::new("/usr/include").join(header).exists() {
        let lack = format!("<{header}> is missing; install libibverbs-dev and librdmacm-dev");
        return eprintln!("skipped: {lack}");
    }
    let mut source = format!("#include <stddef.h>\n#include <{header}>\n");
    let mut claim =
        |claim: String| writeln!(source, "_Static_assert({claim}, {claim:?});").unwrap();
    for layout in layouts.iter().copied().flatten() {
        let (c_type, relation) = (layout.c_type, if layout.grows { ">=" } else { "==" });
        claim(format!("sizeof({c_type}) {relation} {}", layout.size));
        for (field, offset, size) in layout.fields {
            claim(format!("offsetof({c_type}, {field}) == {offset}"));
            claim(format!("sizeof((({c_type} *)0)->{field}) == {size}"));
        }
    }
    for (name, value) in constants {
        claim(format!("{name} == {value}"));
    }
    let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    fs::write(&file, source).unwrap();
    let compiled = Command::new("cc")
        .arg("-fsyntax-only")
        .arg(file.path())
        .output()
        .unwrap();
    assert!(
        compiled.status.success(),
        "{}",
        String::from_utf8_lossy(&compiled.stderr)
    );
}

#[test]
fn verbs_layouts_and_constants_are_those_of_the_header() {
    let layouts = [super::objects::LAYOUTS, super::values::LAYOUTS];
    assert_matches("infiniband/verbs.h", &layouts, super::constants::CONSTANTS);
}
