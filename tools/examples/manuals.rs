//! Writes the manual pages and shell completions of every command, laid out as in `/usr/share`.

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};
use bnxt_tools::{bench, ctl, daemon, run, sim};
use clap::CommandFactory;
use clap_complete::Shell;

fn main() -> Result<()> {
    let share = PathBuf::from(env::args_os().nth(1).context("usage: manuals FOLDER")?);
    let commands = [
        daemon::Args::command(),
        ctl::Args::command(),
        bench::Args::command(),
        run::Args::command(),
        sim::Args::command(),
    ];
    for mut command in commands {
        clap_mangen::generate_to(command.clone(), folder(&share, "man/man1")?)?;
        let name = command.get_name().to_owned();
        for (shell, subfolder, file) in [
            (Shell::Bash, "bash-completion/completions", name.clone()),
            (Shell::Zsh, "zsh/vendor-completions", format!("_{name}")),
            (
                Shell::Fish,
                "fish/vendor_completions.d",
                format!("{name}.fish"),
            ),
        ] {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut command, &name, &mut script);
            fs::write(folder(&share, subfolder)?.join(file), script)?;
        }
    }
    Ok(())
}

fn folder(share: &Path, name: &str) -> Result<PathBuf> {
    let path = share.join(name);
    fs::create_dir_all(&path).with_context(|| format!("creating {}", path.display()))?;
    Ok(path)
}
