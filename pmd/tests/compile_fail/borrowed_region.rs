use pmd::verbs::Region;

fn lend(region: &Region) -> &[u8] {
    region
}

fn main() {}
