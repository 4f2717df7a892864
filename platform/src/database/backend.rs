//! Gives redb its file through [`WritableFile`], so that tests of a failing disk cover it too.

use parking_lot::Mutex;

use crate::files::WritableFile;

#[derive(Debug)]
pub(super) struct Backend(Mutex<Box<dyn WritableFile>>);

impl Backend {
    pub fn new(file: Box<dyn WritableFile>) -> Self {
        Self(file.into())
    }
}

impl redb::StorageBackend for Backend {
    fn len(&self) -> Result<u64, redb::BackendError> {
        Ok(self.0.lock().size()?)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), redb::BackendError> {
        Ok(self.0.lock().read(offset, out)?)
    }

    fn set_len(&self, len: u64) -> Result<(), redb::BackendError> {
        Ok(self.0.lock().truncate(len)?)
    }

    fn sync_data(&self) -> Result<(), redb::BackendError> {
        Ok(self.0.lock().sync()?)
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), redb::BackendError> {
        Ok(self.0.lock().write(offset, data)?)
    }
}
