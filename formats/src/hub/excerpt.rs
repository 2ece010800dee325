//! Reads parts of a file on the hub without downloading the rest.

use std::ops::Range;

use ftc_ir::Result;

use super::Snapshot;
use super::client::{Received, Remote};

pub(crate) struct RemoteFile<'a> {
    snapshot: &'a Snapshot,
    name: &'a str,
    remote: Remote,
}

impl Snapshot {
    /// `None` if the commit has no such file, the cache has it already, or the cache is all there is.
    pub fn remote_file<'a>(&'a self, name: &'a str) -> Result<Option<RemoteFile<'a>>> {
        Ok(self.look_up(name)?.map(|remote| RemoteFile { snapshot: self, name, remote }))
    }
}

impl RemoteFile<'_> {
    /// `None` if the server knows no ranges, or the file has no such bytes.
    pub fn read(&self, range: Range<u64>) -> Result<Option<Vec<u8>>> {
        if range.is_empty() || self.remote.size.is_none_or(|size| range.end > size) {
            return Ok(None);
        }
        let (start, mut bytes) = (range.start, Vec::new());
        let received = self.snapshot.client.download(self.name, &self.remote, range, &mut |at, more| {
            bytes.truncate((at - start) as usize);
            bytes.extend_from_slice(more);
            Ok(())
        })?;
        Ok((received == Received::Range).then_some(bytes))
    }
}
