//! A file's bytes, over as many requests as it takes.

use std::fs::File;
use std::io::{self, Read, Write};

use ftc_ir::{Diagnostic, Result};

use super::{Client, Failure, may_retry};
use crate::Progress;

impl Client {
    /// Appends to `file` whatever it lacks, resuming after a break. The outer error is the disk's.
    pub fn download(
        &self,
        commit: &str,
        name: &str,
        size: Option<u64>,
        file: &mut File,
        progress: &dyn Fn(Progress),
    ) -> io::Result<Result<()>> {
        let (mut failures, mut furthest) = (0, 0);
        loop {
            let reason = match self.download_once(commit, name, size, file, progress)? {
                Ok(()) => return Ok(Ok(())),
                Err(Failure::Refused(diagnostic)) => return Ok(Err(diagnostic)),
                Err(Failure::Absent) => "the hub lists it but does not serve it".to_owned(),
                Err(Failure::Unreachable(reason)) => reason,
            };
            let length = file.metadata()?.len();
            if length > furthest {
                (failures, furthest) = (0, length);
            }
            if !may_retry(&mut failures) {
                return Ok(Err(Diagnostic::new(
                    format!("the download of {name} of `{}` broke off: {reason}", self.id),
                    "check the network and run the command again; the download resumes where it stopped",
                )));
            }
        }
    }

    fn download_once(
        &self,
        commit: &str,
        name: &str,
        size: Option<u64>,
        file: &mut File,
        progress: &dyn Fn(Progress),
    ) -> io::Result<Result<(), Failure>> {
        let mut done = file.metadata()?.len();
        let mut request = self.agent.get(self.url(commit, name));
        if done > 0 && size.is_some_and(|size| done < size) {
            request = request.header("range", format!("bytes={done}-"));
        }
        let response = match self.send(request, commit) {
            Ok(response) => response,
            Err(failure) => return Ok(Err(failure)),
        };
        if response.status() != 206 {
            file.set_len(0)?;
            done = 0;
        }
        let mut body = response.into_body().into_reader();
        let (mut buffer, what) = (vec![0; 1 << 16], &format!("downloading {name}"));
        loop {
            progress(Progress { what, done, total: size.unwrap_or(done) });
            match (body.read(&mut buffer), size) {
                (Ok(0), Some(size)) if size != done => {
                    return Ok(Err(Failure::Unreachable(format!("{done} bytes came instead of {size}"))));
                }
                (Ok(0), _) => return Ok(Ok(())),
                (Ok(count), _) => {
                    file.write_all(&buffer[..count])?;
                    done += count as u64;
                }
                (Err(error), _) => return Ok(Err(Failure::Unreachable(error.to_string()))),
            }
        }
    }
}
