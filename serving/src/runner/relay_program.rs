//! Runs `leat relay` in any image.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tokio::process::Command;

use super::scratch::make_folder;
use crate::network::RELAY_FOLDER;

/// The path at which Leat's program is mounted in the relay's container.
const PROGRAM_FOLDER: &str = "/.leat/program";

/// A copy of Leat with its libraries, which runs in any image.
#[derive(Debug, Clone)]
pub(super) struct RelayProgram {
    folder: PathBuf,
    /// The dynamic loader's name, unless Leat is linked statically.
    loader: Option<String>,
}

impl RelayProgram {
    /// Copies the running program and its libraries into `folder`. This blocks.
    pub fn copy_to(folder: &Path) -> io::Result<Self> {
        make_folder(folder, 0o755)?;
        let copy = |from: &str, name: &str| {
            fs::copy(from, folder.join(name))?;
            fs::set_permissions(folder.join(name), Permissions::from_mode(0o755))
        };
        // This is the running program even after an upgrade has replaced its file.
        copy("/proc/self/exe", "leat")?;
        let listed = std::process::Command::new("ldd").arg(folder.join("leat")).output();
        let (listed, mut loader) = (listed.map(|output| output.stdout).unwrap_or_default(), None);
        for line in String::from_utf8_lossy(&listed).lines() {
            let Some((line, _)) = line.trim().rsplit_once(" (0x") else { continue };
            let (name, path) = line.split_once(" => ").unwrap_or((line, line));
            let file = name.rsplit('/').next().unwrap_or(name);
            if path.starts_with('/') {
                copy(path, file)?;
            }
            if name.starts_with('/') {
                loader = Some(file.to_owned());
            }
        }
        Ok(Self { folder: folder.canonicalize()?, loader })
    }

    /// Appends the last arguments to an engine's `run` command, so that it runs the relay in `image`,
    /// with `folder` to work in.
    pub fn run_in(&self, command: &mut Command, image: &str, folder: &Path) {
        for (folder, inside, mode) in
            [(&*self.folder, PROGRAM_FOLDER, "ro"), (folder, RELAY_FOLDER, "rw")]
        {
            let mut volume = folder.as_os_str().to_owned();
            volume.push(format!(":{inside}:{mode}"));
            command.arg("--volume").arg(volume);
        }
        command.args([
            "--read-only",
            "--user=0",
            "--cap-drop=ALL",
            "--security-opt=no-new-privileges",
        ]);
        // SELinux lets no labelled container connect to a socket of the host's.
        command.args([
            "--security-opt=label=disable",
            "--no-healthcheck",
            "--workdir=/",
            "--env=LD_PRELOAD=",
        ]);
        let first = self.loader.as_deref().unwrap_or("leat");
        command.arg(format!("--entrypoint={PROGRAM_FOLDER}/{first}")).arg(image);
        if self.loader.is_some() {
            command.args(["--library-path", PROGRAM_FOLDER, &format!("{PROGRAM_FOLDER}/leat")]);
        }
        command.arg("relay");
    }
}
