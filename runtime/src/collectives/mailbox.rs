//! The link between GPU nodes before NCCL is up, and after it has broken: a file from each, in a folder that all share.
//!
//! A node draws a random number when it starts, and each node's file repeats the numbers that it has read. A file that
//! repeats mine was written since I started, so nothing that an earlier job left is ever believed.

use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use ftc_ir::{Diagnostic, Result};
use serde::{Deserialize, Serialize};

use super::failure::{Failure, stall};
use super::mpi::is_in_slurm_shell;

const FOLDER: &str = ".nodes";
/// How often files are read while a node waits for them, and while it trains.
const WAITING: Duration = Duration::from_millis(50);
const TRAINING: Duration = Duration::from_secs(1);

/// Launchers' variables for a process's number and the count. Slurm's come last, as the others may run inside its job.
const LAUNCHERS: [(&str, &str); 4] = [
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("RANK", "WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
];

/// This process's number and the count, if a launcher started it.
pub fn launch() -> Option<(usize, usize)> {
    let number = |variable: &str| env::var(variable).ok()?.parse::<usize>().ok();
    LAUNCHERS.iter().find_map(|(node, all)| number(node).zip(number(all)))
}

/// Which of `nodes` this process is.
pub fn launched_as(nodes: usize) -> Result<usize> {
    let (node, processes) = launch().unwrap_or((0, 1));
    // Slurm never sets WORLD_SIZE, so that comes from a launcher within its shell.
    let is_alone = nodes == 1 && node == 0 && env::var_os("WORLD_SIZE").is_none() && is_in_slurm_shell();
    if (processes == nodes && node < nodes) || is_alone {
        return Ok(node);
    }
    let cause =
        format!("the plan is for {}, but this is process {node} of {processes}", ftc_ir::units::plural(nodes, "node"));
    let remedy = format!(
        "start one process a node, which drives all its GPUs: `mpiexec -n {nodes}`, `srun -N {nodes} --ntasks-per-node 1`, \
         or RANK and WORLD_SIZE={nodes}"
    );
    Err(Diagnostic::new(cause, remedy).in_field("target.nodes"))
}

#[derive(Clone, Serialize, Deserialize)]
struct Letter {
    plan: String,
    /// By node: the writer's own number, and those that it has read.
    numbers: Vec<Option<u64>>,
    /// Counts up while the node downloads and reads its files, and is `None` once it is ready to run.
    heartbeat: Option<u64>,
    /// Of the node's ranks, in the one exchange.
    messages: Option<Vec<Vec<u8>>>,
    failure: Option<Failure>,
}

impl Letter {
    /// Those of `letters` whose writers have the numbers that this one's has read, and so are of the same job.
    fn of_same_job(&self, letters: Vec<Option<Self>>) -> Vec<Option<Self>> {
        let same = |(node, letter): (usize, Option<Self>)| letter.filter(|it| it.numbers[node] == self.numbers[node]);
        letters.into_iter().enumerate().map(same).collect()
    }
}

struct State {
    mine: Letter,
    last_read: Instant,
    /// Whether another node's failure has been read.
    bereaved: bool,
}

pub struct Mailbox {
    folder: PathBuf,
    node: usize,
    timeout: Duration,
    state: Mutex<State>,
}

impl Mailbox {
    /// Waits until every node has shown that it is alive, and has the plan of this fingerprint.
    pub fn join(output: &Path, node: usize, nodes: usize, plan: String, timeout: Duration) -> Result<Self> {
        let mut numbers = vec![None; nodes];
        numbers[node] = Some(RandomState::new().hash_one(std::process::id()));
        let mine = Letter { plan, numbers, heartbeat: Some(0), messages: None, failure: None };
        let state = Mutex::new(State { mine, last_read: Instant::now(), bereaved: false });
        let mailbox = Self { folder: output.join(FOLDER), node, timeout, state };
        mailbox.post(&mailbox.lock().mine)?;
        let letters = mailbox.await_all("the start of the job", |letters| {
            let mine = &mut mailbox.lock().mine;
            let known =
                |other: usize| if other == node { mine.numbers[node] } else { letters[other].as_ref()?.numbers[other] };
            let numbers: Vec<_> = (0..nodes).map(known).collect();
            if numbers != mine.numbers {
                mine.numbers = numbers;
                mailbox.post(mine)?;
            }
            Ok(letters
                .into_iter()
                .map(|letter| letter.filter(|letter| letter.numbers[node] == mine.numbers[node]))
                .collect())
        })?;
        let Some(other) = letters.iter().position(|letter| letter.plan != letters[0].plan) else { return Ok(mailbox) };
        // The others may have yet to read this node's file, which a failure keeps in place.
        let cause = format!("node {other} has a different plan from node 0");
        let error = Diagnostic::new(cause, "give every node the same plan, files and command line");
        mailbox.report(error.clone().into());
        Err(error)
    }

    /// Shows the others that this node is alive, until it is ready.
    pub fn beating(self) -> Arc<Self> {
        let (pause, mailbox) = (TRAINING.min(self.timeout / 4), Arc::new(self));
        let weak = Arc::downgrade(&mailbox);
        let beat = move || {
            thread::sleep(pause);
            let mailbox = weak.upgrade()?;
            let mine = &mut mailbox.lock().mine;
            *mine.heartbeat.as_mut()? += 1;
            // The next beat may get through.
            _ = mailbox.post(mine);
            Some(())
        };
        // Without the thread, the node merely has to be ready within the time-out.
        _ = thread::Builder::new().name("heartbeat".to_owned()).spawn(move || while beat().is_some() {});
        mailbox
    }

    /// Waits until every node is ready to run, for as long as the others' heartbeats go on.
    pub fn await_ready(&self) -> Result<()> {
        let mine = {
            let mine = &mut self.lock().mine;
            mine.heartbeat = None;
            self.post(mine).map(|()| mine.clone())?
        };
        let mut last = vec![Some(u64::MAX); mine.numbers.len()];
        while last.iter().any(Option::is_some) {
            last = self.await_all("the start of the job", |letters| {
                let news = |(letter, last): (Option<Letter>, &Option<u64>)| match last {
                    None => Some(None),
                    Some(_) => Some(letter?.heartbeat).filter(|heartbeat| heartbeat != last),
                };
                Ok(mine.of_same_job(letters).into_iter().zip(&last).map(news).collect())
            })?;
        }
        Ok(())
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn path(&self, node: usize) -> PathBuf {
        self.folder.join(node.to_string())
    }

    fn post(&self, letter: &Letter) -> Result<()> {
        let (path, text) = (self.path(self.node), serde_json::to_vec(letter).map_err(Diagnostic::bug)?);
        let draft = path.with_extension("draft");
        let written = fs::create_dir_all(&self.folder).and_then(|()| fs::write(&draft, text));
        written.and_then(|()| fs::rename(&draft, &path)).map_err(|error| Diagnostic::io("write", &path, &error))
    }

    /// Each node's file, of whatever age.
    fn read(&self, nodes: usize) -> Vec<Option<Letter>> {
        // A network file system remembers that a name was missing until its folder is listed.
        _ = fs::read_dir(&self.folder).map(Iterator::count);
        let read = |node| serde_json::from_str::<Letter>(&ftc_formats::read_text(&self.path(node)).ok()?).ok();
        (0..nodes).map(|node| read(node).filter(|letter| letter.numbers.len() == nodes)).collect()
    }

    /// Reads the files until `pick` finds something for every node.
    fn await_all<T>(
        &self,
        what: &str,
        mut pick: impl FnMut(Vec<Option<Letter>>) -> Result<Vec<Option<T>>>,
    ) -> Result<Vec<T>> {
        let (began, nodes) = (Instant::now(), self.lock().mine.numbers.len());
        loop {
            let picked = pick(self.read(nodes))?;
            let Some(absent) = picked.iter().position(Option::is_none) else {
                return Ok(picked.into_iter().flatten().collect());
            };
            if began.elapsed() > self.timeout {
                let remedy =
                    "check that it has started, and that `output.dir` is on a file system that all nodes share";
                return Err(stall(&format!("node {absent}"), self.timeout, what).with_remedy(remedy));
            }
            thread::sleep(WAITING);
        }
    }

    /// The messages of all nodes' ranks, given this node's. A job has one such exchange.
    #[expect(clippy::result_large_err, reason = "it is called once in a job")]
    pub fn exchange(&self, messages: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>, Failure> {
        let mine = {
            let mine = &mut self.lock().mine;
            mine.messages = Some(messages);
            self.post(mine).map(|()| mine.clone())?
        };
        let mut failure = None;
        let all = self.await_all("the start of NCCL", |letters| {
            let letters = mine.of_same_job(letters);
            failure = letters.iter().flatten().find_map(|letter| letter.failure.clone());
            match &failure {
                Some(failure) => Err(failure.diagnostic.clone()),
                None => Ok(letters.into_iter().map(|letter| letter?.messages).collect()),
            }
        });
        all.map(|all| all.concat()).map_err(|error| self.report(failure.unwrap_or_else(|| error.into())))
    }

    fn failure_elsewhere(&self, state: &mut State) -> Option<Failure> {
        state.last_read = Instant::now();
        let letters = state.mine.of_same_job(self.read(state.mine.numbers.len()));
        let failure = letters.into_iter().flatten().find_map(|letter| letter.failure);
        state.bereaved |= failure.is_some();
        failure
    }

    /// Another node's failure. It may be asked often, and looks seldom.
    pub fn news(&self) -> Option<Failure> {
        let state = &mut *self.lock();
        (state.last_read.elapsed() >= TRAINING).then(|| self.failure_elsewhere(state)).flatten()
    }

    /// The job's failure: one that is already posted, of which `mine` is taken for an echo, or else `mine`.
    pub fn report(&self, mine: Failure) -> Failure {
        let state = &mut *self.lock();
        self.failure_elsewhere(state).unwrap_or_else(|| {
            state.mine.failure = Some(mine.clone());
            // Failing that, the others still see their connections close, or time out.
            _ = self.post(&state.mine);
            mine
        })
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        let state = self.lock();
        // After a failure, a slower node may still need the file.
        if state.mine.failure.is_none() && !state.bereaved {
            _ = fs::remove_file(self.path(self.node));
            _ = fs::remove_dir(&self.folder);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATIENT: Duration = Duration::from_secs(60);

    fn on_two_nodes<T: Send>(
        folder: &Path,
        plans: [&str; 2],
        work: impl Fn(Result<Mailbox>, usize) -> T + Sync,
    ) -> [T; 2] {
        thread::scope(|scope| {
            let work = &work;
            let start = |node: usize| {
                scope.spawn(move || work(Mailbox::join(folder, node, 2, plans[node].into(), PATIENT), node))
            };
            [0, 1].map(start).map(|thread| thread.join().unwrap())
        })
    }

    #[test]
    fn a_failure_reaches_the_other_node_and_not_the_next_job() {
        let folder = tempfile::tempdir().unwrap();
        let causes = on_two_nodes(folder.path(), ["a", "a"], |mailbox, node| match node {
            0 => mailbox.unwrap().exchange(vec![vec![9]]).unwrap_err().diagnostic.cause,
            _ => mailbox.unwrap().report(Diagnostic::new("no GPU", "buy one").into()).diagnostic.cause,
        });
        assert_eq!(causes, ["no GPU", "no GPU"]);

        let alone = Mailbox::join(folder.path(), 0, 2, "a".into(), Duration::from_millis(200));
        assert!(alone.err().unwrap().cause.starts_with("node 1 stalled"));

        let outcomes = on_two_nodes(folder.path(), ["a", "a"], |mailbox, node| {
            let mailbox = mailbox.unwrap();
            (mailbox.exchange(vec![vec![node as u8]]).unwrap(), mailbox)
        });
        assert!(outcomes.iter().all(|(messages, _)| *messages == [[0], [1]]));
        drop(outcomes);
        assert!(!folder.path().join(FOLDER).exists());
    }

    #[test]
    fn a_node_that_is_not_ready_is_waited_for_while_it_lives() {
        let (folder, timeout) = (tempfile::tempdir().unwrap(), Duration::from_secs(2));
        for lives in [true, false] {
            let [first, _] = on_two_nodes(folder.path(), ["a", "a"], |mailbox, node| {
                let mut mailbox = mailbox.unwrap();
                mailbox.timeout = timeout;
                let mailbox = if lives { mailbox.beating() } else { Arc::new(mailbox) };
                thread::sleep(timeout * 2 * node as u32);
                (if lives || node == 0 { mailbox.await_ready() } else { Ok(()) }, mailbox)
            });
            assert_eq!(first.0.err().map(|error| error.cause.starts_with("node 1 stalled")), (!lives).then_some(true));
        }
    }

    #[test]
    fn a_file_past_its_limit_is_no_letter() {
        let folder = tempfile::tempdir().unwrap();
        let mailbox = Mailbox::join(folder.path(), 0, 1, "a".into(), PATIENT).unwrap();
        let letter = fs::read_to_string(mailbox.path(0)).unwrap();
        for (spaces, is_read) in [(1000, true), (128 << 20, false)] {
            fs::write(mailbox.path(0), letter.clone() + &" ".repeat(spaces)).unwrap();
            assert_eq!(mailbox.read(1)[0].is_some(), is_read);
        }
    }

    #[test]
    fn nodes_with_different_plans_are_refused() {
        let folder = tempfile::tempdir().unwrap();
        let causes = on_two_nodes(folder.path(), ["a", "b"], |mailbox, _| mailbox.err().unwrap().cause);
        assert_eq!(causes, ["node 1 has a different plan from node 0"; 2]);
    }
}
