mod fixture;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Once;

use ftc_ir::job::{Cadence, DataFacts};
use ftc_ir::plan::Scope;
use ftc_ir::{Diagnostic, Plan, Result};
use tempfile::TempDir;

use super::manifest::Manifest;
use super::{FolderLock, Identity, Restored, Saving, Store};
use crate::collectives::tests::PATIENT;
use crate::collectives::{Cluster, Collectives};
use fixture::{Buffers, SMALL, Split, plan};

const PAIR: Split = Split { ranks: 2, shards: 2, parameters_per_group: 2 };

fn identity(plan: &Plan) -> Identity {
    Identity::of(plan, &DataFacts::default(), "weights")
}

fn saving(identity: &Identity, step: usize) -> Saving<'_> {
    Saving {
        identity,
        step,
        loss_scale: 1.0,
        evaluations: Default::default(),
        description: None,
        variants: None,
        overwrites: false,
    }
}

struct Run {
    dir: TempDir,
    store: Store,
    plan: Plan,
}

impl Run {
    fn new(keep: usize, steps: &[usize]) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let run = Self { store: Store::new(dir.path(), keep), dir, plan: plan(&SMALL, PAIR) };
        steps.iter().for_each(|step| run.save(*step).unwrap());
        run
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join("checkpoints").join(name)
    }

    fn entries(&self, name: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(name)).unwrap();
        let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// The outcome, which must be the same on every rank.
    fn on_ranks<T: PartialEq + Send>(&self, work: impl Fn(&dyn Collectives) -> Result<T> + Sync) -> Result<T> {
        let mut outcomes = Cluster::join(&self.plan.target, true, PATIENT)?.run(|ranks| Ok(work(ranks))).unwrap();
        assert!(outcomes.iter().all(|outcome| *outcome == outcomes[0]));
        outcomes.remove(0)
    }

    fn save_on(&self, ranks: &dyn Collectives, step: usize) -> Result<()> {
        let buffers = Buffers::at(&self.plan, ranks.rank(), Some(step));
        self.store.save(&self.plan, saving(&identity(&self.plan), step), &buffers, ranks)?;
        self.store.prune(step, None, self.plan.target.ranks, ranks)
    }

    fn save(&self, step: usize) -> Result<()> {
        self.on_ranks(|ranks| self.save_on(ranks, step))
    }

    /// Also checks that the buffers hold exactly the restored step's state, or are untouched.
    fn restore(&self) -> Result<Restored> {
        self.on_ranks(|ranks| {
            let mut buffers = Buffers::at(&self.plan, ranks.rank(), None);
            let restored = self.store.restore(&self.plan, &identity(&self.plan), &mut buffers, ranks);
            let step = restored.as_ref().ok().and_then(|restored| restored.step);
            assert!(buffers == Buffers::at(&self.plan, ranks.rank(), step));
            restored
        })
    }
}

fn clean(step: usize) -> Result<Restored> {
    Ok(Restored { step: Some(step), loss_scale: Some(1.0), steps: Some(20), ..Restored::default() })
}

fn edit(path: PathBuf, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(&path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

fn flip(path: PathBuf) {
    edit(path, |bytes| *bytes.iter_mut().nth_back(9).unwrap() ^= 1);
}

/// Changes the manifest of step 2 and gives it a right checksum.
fn rewrite(folder: &Path, change: impl FnOnce(&mut Manifest)) {
    let mut manifest = Manifest::read(folder, Some(2)).unwrap();
    change(&mut manifest);
    manifest.write(folder).unwrap();
}

#[test]
fn any_split_restores_any_other() {
    let splits = [(1, 1, 4), (2, 1, 1), (2, 2, 2), (3, 3, 1), (4, 2, 3), (4, 4, 4)]
        .map(|(ranks, shards, parameters_per_group)| Split { ranks, shards, parameters_per_group });
    for saver in splits {
        let mut run = Run { plan: plan(&SMALL, saver), ..Run::new(2, &[]) };
        run.save(3).unwrap();
        assert_eq!(run.entries("step-3").len(), 1 + saver.shards);
        for restorer in splits {
            run.plan = plan(&SMALL, restorer);
            assert_eq!(run.restore(), clean(3));
        }
    }
}

#[test]
fn parameters_longer_than_the_staging_stream() {
    let sizes = [5, 900_001];
    let mut run = Run { plan: plan(&sizes, PAIR), ..Run::new(2, &[]) };
    run.save(1).unwrap();
    run.plan = plan(&sizes, Split { ranks: 3, shards: 3, parameters_per_group: 1 });
    assert_eq!(run.restore(), clean(1));
}

#[test]
fn no_checkpoint_is_a_fresh_start() {
    let run = Run::new(2, &[]);
    assert_eq!((run.store.latest(), run.restore()), (None, Ok(Restored::default())));
}

#[test]
fn the_newest_are_kept() {
    let run = Run::new(2, &[8, 9, 10, 10]);
    assert_eq!(run.entries(""), ["step-10", "step-9"]);
    assert_eq!((run.store.latest(), run.restore()), (Some(10), clean(10)));
}

#[test]
fn damage_is_passed_over_and_then_saved_over() {
    let damages: [fn(&Path); 12] = [
        |folder| flip(folder.join("shard-0.bin")),
        |folder| flip(folder.join("shard-1.bin")),
        |folder| flip(folder.join("manifest")),
        |folder| edit(folder.join("shard-1.bin"), |bytes| bytes.truncate(10)),
        |folder| edit(folder.join("shard-0.bin"), |bytes| bytes.push(0)),
        |folder| edit(folder.join("manifest"), Vec::clear),
        |folder| fs::remove_file(folder.join("shard-1.bin")).unwrap(),
        |folder| fs::remove_file(folder.join("manifest")).unwrap(),
        |folder| rewrite(folder, |manifest| manifest.step = 1),
        |folder| rewrite(folder, |manifest| manifest.shards[0].clear()),
        |folder| rewrite(folder, |manifest| manifest.states = usize::MAX),
        |folder| rewrite(folder, |manifest| manifest.loss_scale = 0.0),
    ];
    for damage in damages {
        let run = Run::new(2, &[1, 2]);
        damage(&run.path("step-2"));
        let Restored { step, skipped, .. } = run.restore().unwrap();
        assert_eq!((step, skipped.len()), (Some(1), 1));
        assert!(skipped[0].cause.starts_with("the checkpoint of step 2 is damaged"), "{}", skipped[0]);
        run.save(2).unwrap();
        assert_eq!(run.restore(), clean(2));
        assert_eq!(run.entries("")[..2], ["step-1", "step-2"]);
    }
}

#[test]
fn damaged_checkpoints_do_not_count_as_kept() {
    let run = Run::new(2, &[1, 2]);
    flip(run.path("step-2/shard-1.bin"));
    run.save(5).unwrap();
    assert_eq!(run.entries(""), ["step-1", "step-2.kept", "step-5"]);
    flip(run.path("step-5/shard-0.bin"));
    run.save(3).unwrap();
    assert_eq!(run.entries(""), ["step-1", "step-2.kept", "step-3", "step-5.kept"]);
}

#[test]
fn only_damaged_checkpoints_are_an_error() {
    let run = Run::new(2, &[1]);
    flip(run.path("step-1/shard-0.bin"));
    let error = run.restore().unwrap_err();
    assert!(error.cause.starts_with("no checkpoint is whole") && error.remedy.contains("--overwrite"), "{error}");
}

#[test]
fn a_newer_format_is_refused() {
    let run = Run::new(2, &[1, 2]);
    edit(run.path("step-2/manifest"), |bytes| bytes["ftc-checkpoint ".len()] = b'7');
    assert_eq!(run.restore().unwrap_err().cause, "the checkpoint has format version 7, and this ftc reads up to 2");
}

#[test]
fn other_parameters_are_refused() {
    let run = Run::new(2, &[2]);
    let rename = |manifest: &mut Manifest| {
        let pieces = manifest.shards.iter_mut().flatten();
        pieces.filter(|piece| piece.parameter == "w1").for_each(|piece| piece.parameter = "../w1".into());
    };
    rewrite(&run.path("step-2"), rename);
    assert!(run.restore().unwrap_err().cause.ends_with("trained elements of ../w1: 7 in the checkpoint, 0 now"));
}

#[test]
fn a_different_job_is_refused_with_each_difference() {
    let mut run = Run::new(2, &[1]);
    run.plan.training.micro_batch = 2;
    run.plan.training.accumulate = 3;
    run.plan.training.evaluate = Cadence::EverySteps(1);
    run.plan.output.dir = "elsewhere".into();
    run.plan.target.host_budget = Some(1);
    assert_eq!(run.restore(), clean(1));
    run.plan.training.seed = 7;
    run.plan.training.arithmetic.insert("quantize".into(), "Nf4".into());
    assert_eq!(
        run.restore().unwrap_err().cause,
        "the checkpoint belongs to a different job:\n  quantize: not set in the checkpoint, Nf4 now\n  \
         train.seed: 42 in the checkpoint, 7 now"
    );
}

#[test]
fn leftovers_of_killed_saves_are_ignored_and_cleaned() {
    let run = Run::new(3, &[1, 2]);
    for draft in ["step-3.partial", "step-4.partial"] {
        fs::create_dir(run.path(draft)).unwrap();
        fs::write(run.path(draft).join("shard-9.bin"), "half").unwrap();
    }
    fs::rename(run.path("step-2"), run.path("step-2.replaced")).unwrap();
    fs::write(run.path("notes"), "not ours").unwrap();
    assert_eq!((run.store.latest(), run.restore()), (Some(2), clean(2)));
    run.save(3).unwrap();
    assert_eq!(run.entries(""), ["notes", "step-1", "step-2", "step-3"]);
    assert_eq!(run.entries("step-3"), ["manifest", "shard-0.bin", "shard-1.bin"]);
}

#[test]
fn pruning_leaves_what_a_user_has_added_and_what_is_no_checkpoint() {
    let run = Run::new(1, &[1]);
    fs::create_dir(run.path("step-9")).unwrap();
    ["step-1/notes", "step-9/weights.pt", "step-2"].iter().for_each(|name| fs::write(run.path(name), "mine").unwrap());
    run.save(2).unwrap();
    assert_eq!((run.store.latest(), run.restore()), (Some(2), clean(2)));
    assert_eq!(run.entries(""), ["step-1", "step-2", "step-2.kept", "step-9"]);
    assert_eq!([run.entries("step-1"), run.entries("step-9")], [["notes"], ["weights.pt"]]);
}

#[test]
fn once_an_overwriting_run_has_saved_no_older_checkpoint_counts_even_after_a_kill() {
    let run = Run::new(3, &[1, 5, 6]);
    fs::rename(run.path("step-1"), run.path("step-1.first")).unwrap();
    fs::write(run.store.folder.replaced_log(), "the old log").unwrap();
    assert_eq!((run.store.latest(), run.restore()), (Some(1), clean(1)));
    run.save(2).unwrap();
    assert_eq!(run.entries(""), ["step-1", "step-2"]);
}

#[test]
fn state_that_is_not_finite_is_not_saved() {
    let run = Run::new(1, &[1]);
    let outcome = run.on_ranks(|ranks| {
        let mut buffers = Buffers::at(&run.plan, ranks.rank(), Some(2));
        if ranks.rank() == 1 {
            buffers.0[2][0] = f32::INFINITY;
        }
        run.store.save(&run.plan, saving(&identity(&run.plan), 2), &buffers, ranks)
    });
    assert_eq!(outcome.unwrap_err().cause, "step 2 was not saved: w0 or its optimizer state is not finite");
    assert_eq!((run.restore(), run.entries("")), (clean(1), vec!["step-1".into()]));
}

/// Makes a file one of a full disk, once the draft that holds it exists.
struct FullDisk<'a> {
    ranks: &'a dyn Collectives,
    file: PathBuf,
    filled: &'a Once,
}

impl Collectives for FullDisk<'_> {
    fn exchange(&self, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        let messages = self.ranks.exchange(mine);
        self.filled.call_once(|| std::os::unix::fs::symlink("/dev/full", &self.file).unwrap());
        messages
    }

    fn rank(&self) -> usize {
        self.ranks.rank()
    }

    fn all_gather(&self, shard: &[u8], whole: &mut [u8]) -> Result<()> {
        self.ranks.all_gather(shard, whole)
    }

    fn reduce_scatter(&self, whole: &[f32], shard: &mut [f32]) -> Result<()> {
        self.ranks.reduce_scatter(whole, shard)
    }

    fn all_reduce(&self, values: &mut [f32], among: Scope) -> Result<()> {
        self.ranks.all_reduce(values, among)
    }

    fn check(&self) -> Result<()> {
        self.ranks.check()
    }

    fn abort(&self, cause: &Diagnostic) {
        self.ranks.abort(cause);
    }
}

#[test]
fn a_full_disk_loses_nothing() {
    for (step, file) in [(2, "shard-1.bin"), (2, "manifest"), (1, "shard-0.bin")] {
        let (run, filled) = (Run::new(1, &[1]), &Once::new());
        let file = run.path(&format!("step-{step}.partial/{file}"));
        let error = run.on_ranks(|ranks| run.save_on(&FullDisk { ranks, file: file.clone(), filled }, step));
        assert!(error.unwrap_err().remedy.starts_with("free some disk space"));
        assert_eq!((run.restore(), run.entries("")), (clean(1), vec!["step-1".into()]));
    }
}

#[test]
fn a_folder_has_one_writer_at_a_time() {
    let dir = tempfile::tempdir().unwrap();
    let out = dir.path().join("out");
    let lock = FolderLock::acquire(&out).unwrap();
    assert!(FolderLock::acquire(&out).unwrap_err().cause.starts_with("another run is writing to"));
    drop(lock);
    FolderLock::acquire(&out).unwrap();
}
