//! Tells what a run or a merge wrote from the data that may lie around it.

use std::path::Path;

/// Every output folder has it from before the data is read.
const LOCK: &str = ".lock";
const LOGS: [&str; 3] = ["metrics.jsonl", "profile.json", "trace.json"];
/// Folders within an output folder, and how the names begin that a run gives in them.
const FOLDERS: [(&str, &str); 2] = [("checkpoints", "step-"), ("tensorboard", "events.out.tfevents.")];
/// An export or a merge holds one of these.
const MARKS: [&str; 2] = [".ftc-export", ".ftc-merge"];
/// How the ending begins of what is still being written, as in `adapter.ftc-draft`.
const UNFINISHED: &str = "ftc-";

/// Whether ftc wrote the file `name` below `folder`. The folder itself was named as data, so it may be an export.
pub fn is_output(folder: &Path, name: &Path) -> bool {
    let parts = Vec::from_iter(name.iter().map(|part| part.to_string_lossy()));
    let mut folder = folder.to_owned();
    parts.iter().enumerate().any(|(depth, part)| {
        let is_of_run = match parts.get(depth + 1) {
            // A further ending is that of a log which was set aside.
            None => {
                LOGS.iter().filter_map(|log| part.strip_prefix(log)).any(|end| end.is_empty() || end.starts_with('.'))
            }
            Some(inner) => FOLDERS.iter().any(|(name, start)| name == part && inner.starts_with(start)),
        };
        let is_of_run = is_of_run && folder.join(LOCK).exists();
        folder.push(&**part);
        let is_export = depth + 1 < parts.len() && MARKS.iter().any(|mark| folder.join(mark).exists());
        is_of_run || is_export || part.rsplit_once('.').is_some_and(|(_, ending)| ending.starts_with(UNFINISHED))
    })
}
