//! A disk that fails syncs, runs full, or loses power.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use leat_platform::files::{Disk, Entry, Files, WritableFile};
use parking_lot::{Mutex, MutexGuard};

const SECTOR: usize = 512;

#[derive(Debug, Clone, Default)]
pub(super) struct FaultyDisk(Arc<Mutex<Faults>>);

#[derive(Debug, Default)]
pub(super) struct Faults {
    /// The power goes when this many more changes have been made.
    pub changes_left: Option<u32>,
    /// Syncs fail for paths that contain this text.
    pub failing_syncs: Option<String>,
    /// Syncs in a folder of this name do nothing, as if they had been taken out of the code.
    pub skipped_syncs: &'static str,
    pub is_nearly_full: bool,
    pub syncs: u32,
    synced: BTreeMap<PathBuf, Vec<u8>>,
}

#[derive(Debug)]
struct FaultyFile(Box<dyn WritableFile>, PathBuf, FaultyDisk);

impl FaultyDisk {
    pub fn faults(&self) -> MutexGuard<'_, Faults> {
        self.0.lock()
    }

    /// Leaves each file as it was at its last sync, with some of the sectors that were written since.
    /// A removal may not have happened.
    pub fn lose_power(&self, random: &mut fastrand::Rng) {
        for (path, synced) in &self.faults().synced {
            let written = match fs::read(path) {
                Ok(written) => written,
                Err(_) if random.bool() || !path.parent().unwrap().exists() => continue,
                Err(_) => synced.clone(),
            };
            let (mut bytes, lengths) = (synced.clone(), [synced.len(), written.len()]);
            let torn = random.usize(lengths[0].min(lengths[1])..=lengths[0].max(lengths[1]));
            // A file that has grown by a write may end anywhere in that.
            let is_appended =
                path.extension().is_some_and(|suffix| suffix == "log") && lengths[1] > lengths[0];
            bytes.resize(if is_appended { torn } else { lengths[random.usize(..2)] }, 0);
            let share = random.u8(..=4);
            for (old, new) in bytes.chunks_mut(SECTOR).zip(written.chunks(SECTOR)) {
                let len = old.len().min(new.len());
                if random.u8(..4) < share {
                    old[..len].copy_from_slice(&new[..len]);
                }
            }
            fs::write(path, bytes).unwrap();
        }
    }

    /// Makes a change if there is power. The lock keeps changes and syncs from overlapping.
    fn change<T>(&self, change: impl FnOnce(&mut Faults) -> io::Result<T>) -> io::Result<T> {
        let mut faults = self.faults();
        if let Some(left) = &mut faults.changes_left {
            *left = left.checked_sub(1).ok_or(io::Error::other("the power is off"))?;
        }
        change(&mut faults)
    }

    fn watch(
        &self,
        path: &Path,
        open: impl FnOnce() -> io::Result<Box<dyn WritableFile>>,
    ) -> io::Result<Box<dyn WritableFile>> {
        self.change(|faults| {
            let (is_new, file) = (!path.exists(), open()?);
            if is_new || !faults.synced.contains_key(path) {
                faults.synced.insert(path.into(), fs::read(path)?);
            }
            Ok(Box::new(FaultyFile(file, path.into(), self.clone())) as Box<dyn WritableFile>)
        })
    }
}

impl Files for FaultyDisk {
    fn list(&self, folder: &Path) -> io::Result<Vec<Entry>> {
        Disk.list(folder)
    }

    fn open(&self, path: &Path) -> io::Result<Box<dyn WritableFile>> {
        self.watch(path, || Disk.open(path))
    }

    fn reopen(&self, path: &Path) -> io::Result<Box<dyn WritableFile>> {
        self.watch(path, || Disk.reopen(path))
    }

    fn read(&self, path: &Path, position: u64, len: usize) -> io::Result<Vec<u8>> {
        Disk.read(path, position, len)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.change(|_| Disk.remove(path))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.change(|Faults { synced, .. }| {
            Disk.rename(from, to)?;
            let bytes = synced.remove(from).unwrap_or_default();
            synced.insert(to.into(), bytes);
            Ok(())
        })
    }

    fn free_space(&self, _: &Path) -> io::Result<u64> {
        Ok(if self.faults().is_nearly_full { 1 << 20 } else { 1 << 40 })
    }
}

impl WritableFile for FaultyFile {
    fn read(&mut self, position: u64, out: &mut [u8]) -> io::Result<()> {
        self.0.read(position, out)
    }

    fn size(&mut self) -> io::Result<u64> {
        self.0.size()
    }

    fn write(&mut self, position: u64, bytes: &[u8]) -> io::Result<()> {
        self.2.change(|_| self.0.write(position, bytes))
    }

    fn truncate(&mut self, len: u64) -> io::Result<()> {
        self.2.change(|_| self.0.truncate(len))
    }

    fn sync(&mut self) -> io::Result<()> {
        let Self(file, path, disk) = self;
        disk.change(|faults| {
            if faults
                .failing_syncs
                .as_ref()
                .is_some_and(|part| path.to_string_lossy().contains(part))
            {
                return Err(io::Error::other("bad sector"));
            }
            faults.syncs += 1;
            if path.parent().and_then(Path::file_name) != Some(faults.skipped_syncs.as_ref()) {
                let mut bytes = vec![0; file.size()? as usize];
                file.read(0, &mut bytes)?;
                faults.synced.insert(path.clone(), bytes);
            }
            Ok(())
        })
    }
}
