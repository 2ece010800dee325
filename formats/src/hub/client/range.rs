//! A range of a file's bytes, over as many requests as it takes.

use std::io::{self, Read};
use std::ops::Range;

use ftc_ir::{Diagnostic, Result};
use ureq::http::{Method, StatusCode};

use super::{Client, Failure, Remote, header};

const BUFFER_BYTES: usize = 1 << 18;

/// Takes bytes, with their position in the file.
type Sink<'a> = &'a mut dyn FnMut(u64, &[u8]) -> Result<()>;

#[derive(PartialEq, Eq)]
pub enum Received {
    Range,
    /// The server knows no ranges, and this one was not the whole file.
    Nothing,
}

impl Client {
    /// Resumes after a break. If the file's size is unknown, `range` is all of it and has no end.
    pub fn download(&self, name: &str, remote: &Remote, range: Range<u64>, sink: Sink) -> Result<Received> {
        let is_whole = range.start == 0 && remote.size.is_none_or(|size| size == range.end);
        let (mut rest, mut furthest, mut failures) = (range.clone(), range.start, 0);
        loop {
            let failure = match self.download_once(name, remote, &mut rest, is_whole, sink) {
                Ok(received) => return Ok(received),
                Err(failure) => failure,
            };
            if rest.start > furthest {
                (failures, furthest) = (0, rest.start);
            }
            failures += 1;
            if self.pause(&failure, failures) {
                continue;
            }
            let reason = match failure {
                Failure::Refused(diagnostic) | Failure::Denied(diagnostic) => return Err(diagnostic),
                Failure::Absent { .. } => "the hub lists it but does not serve it".to_owned(),
                Failure::Unreachable(reason) | Failure::Busy { reason, .. } => reason,
            };
            return Err(Diagnostic::new(
                format!("the download of {name} of `{}` broke off: {reason}", self.id),
                "check the network and run the command again; a large file resumes where it stopped",
            ));
        }
    }

    /// Moves the start of `rest` past what has come.
    fn download_once(
        &self,
        name: &str,
        remote: &Remote,
        rest: &mut Range<u64>,
        is_whole: bool,
        sink: Sink,
    ) -> Result<Received, Failure> {
        // Each range goes by way of the hub, so that the address which it signs is always fresh.
        let asked = remote.size.map(|_| &*rest);
        let (response, _) = self.send(Method::GET, &self.url(&remote.commit, name), asked, &remote.commit)?;
        let start = header(&response, "content-range").and_then(|range| range.strip_prefix("bytes ")?.split_once('-'));
        match response.status() {
            StatusCode::PARTIAL_CONTENT if start.is_some_and(|(start, _)| start.parse() == Ok(rest.start)) => {}
            StatusCode::OK if is_whole => rest.start = 0,
            StatusCode::OK => return Ok(Received::Nothing),
            _ => return Err(self.no_hub()),
        }
        let (mut body, mut buffer) = (response.into_body().into_reader(), vec![0; BUFFER_BYTES]);
        loop {
            let count = match body.read(&mut buffer) {
                Ok(0) if rest.is_empty() || remote.size.is_none() => return Ok(Received::Range),
                Ok(0) => return Err(Failure::Unreachable("the answer ended early".to_owned())),
                Ok(count) => count,
                Err(_) if rest.is_empty() => return Ok(Received::Range),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => return Err(Failure::Unreachable(error.to_string())),
            };
            if count as u64 > rest.end - rest.start {
                // Such as a proxy's page in the file's place, so the bytes before these are no better.
                let cause = format!("{name} of `{}` came with more bytes than the hub says that it has", self.id);
                return Err(Failure::Refused(Diagnostic::new(
                    cause,
                    "check HF_ENDPOINT and any proxy, then try again",
                )));
            }
            sink(rest.start, &buffer[..count]).map_err(Failure::Refused)?;
            rest.start += count as u64;
        }
    }
}
