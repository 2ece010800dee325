//! Where the ranks of a communicator meet, be they threads or processes: it compares their calls and combines their data.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::{Arc, mpsc};

use super::wire::{Kind, Member, Reduction, Reply, Request, Signature, receive, send};

struct Rank {
    socket: Arc<UnixStream>,
    member: Member,
    announced: u64,
    left: bool,
}

/// A collective that has not finished.
struct Round {
    signature: Signature,
    earlier: BTreeMap<usize, Vec<u64>>,
    inputs: BTreeMap<usize, Vec<u8>>,
}

#[derive(Default)]
struct Hub {
    ranks: BTreeMap<usize, Rank>,
    rounds: BTreeMap<u64, Round>,
}

/// Starts a hub, which lives until its last rank hangs up. Gives the path of its socket.
pub fn open() -> io::Result<PathBuf> {
    let folder = tempfile::Builder::new().prefix("ftc-sim-").tempdir()?;
    let path = folder.path().join("hub");
    let listener = UnixListener::bind(&path)?;
    std::thread::spawn(move || {
        let mut hub = Hub::default();
        let gathered = hub.gather(&listener);
        drop((listener, folder));
        match gathered {
            Ok(()) => hub.serve(),
            Err(why) => hub.tell_all(&Reply::Misuse(why)),
        }
    });
    Ok(path)
}

impl Hub {
    fn gather(&mut self, listener: &UnixListener) -> Result<(), String> {
        let mut size = None;
        while size != Some(self.ranks.len()) {
            let (socket, _) = listener.accept().map_err(|error| error.to_string())?;
            let Ok((Request::Join { rank, ranks, member }, _)) = receive(&socket) else { continue };
            let mistake = if *size.get_or_insert(ranks) != ranks {
                Some(format!("rank {rank} disagrees on the number of ranks"))
            } else if self.ranks.contains_key(&rank) {
                Some(format!("two callers claim to be rank {rank}"))
            } else {
                let twin = self.ranks.iter().find(|(_, other)| other.member == member);
                twin.map(|(twin, _)| format!("ranks {twin} and {rank} use the same device"))
            };
            if let Some(why) = mistake {
                send(&socket, &Reply::Misuse(why.clone()), &[]).ok();
                return Err(why);
            }
            self.ranks.insert(rank, Rank { socket: Arc::new(socket), member, announced: 0, left: false });
        }
        Ok(())
    }

    /// Ranks of other processes come first, since this one may exit as soon as its own have heard.
    fn tell<'a>(&self, reply: &Reply, payload: impl Fn(usize) -> &'a [u8]) {
        for local in [false, true] {
            for (&index, rank) in self.ranks.iter().filter(|(_, rank)| (rank.member.0 == std::process::id()) == local) {
                // A rank that has gone is noticed by the thread that reads from it.
                send(&rank.socket, reply, payload(index)).ok();
            }
        }
    }

    fn tell_all(&self, reply: &Reply) {
        self.tell(reply, |_| &[]);
    }

    fn serve(mut self) {
        let (sender, requests) = mpsc::channel();
        for (&index, rank) in &self.ranks {
            let (socket, sender) = (Arc::clone(&rank.socket), sender.clone());
            std::thread::spawn(move || {
                while let Ok(request) = receive(&socket) {
                    sender.send((index, Some(request))).ok();
                }
                sender.send((index, None)).ok();
            });
        }
        drop(sender);
        self.tell_all(&Reply::Ready(self.ranks.values().map(|rank| rank.member).collect()));
        let mut sound = true;
        for (index, request) in requests {
            match request {
                Some((request, payload)) if sound => {
                    if let Err(why) = self.handle(index, request, payload) {
                        sound = false;
                        self.tell_all(&Reply::Misuse(why));
                    }
                }
                None if !self.ranks[&index].left => self.tell_all(&Reply::Lost),
                _ => {}
            }
        }
    }

    fn handle(&mut self, index: usize, request: Request, payload: Vec<u8>) -> Result<(), String> {
        let rank = self.ranks.get_mut(&index).expect("requests come from ranks");
        match request {
            Request::Join { .. } => unreachable!("a rank joins once"),
            Request::Leave => rank.left = true,
            Request::Announce { signature, earlier } => {
                let number = rank.announced;
                rank.announced += 1;
                let fresh = Round { signature, earlier: BTreeMap::new(), inputs: BTreeMap::new() };
                let round = self.rounds.entry(number).or_insert(fresh);
                for (other, theirs) in &round.earlier {
                    if signature != round.signature {
                        let known = round.signature;
                        return Err(format!(
                            "collective {number} is {signature} on rank {index}, but {known} on rank {other}"
                        ));
                    }
                    if theirs[index] != earlier[*other] {
                        return Err(format!("ranks {index} and {other} use their communicators in different orders"));
                    }
                }
                round.earlier.insert(index, earlier);
            }
            Request::Contribute(number) => self.contribute(index, number, payload),
        }
        let most = self.ranks.values().map(|rank| rank.announced).max().unwrap_or(0);
        match self.ranks.iter().find(|(_, rank)| rank.left && rank.announced < most) {
            Some((index, rank)) => {
                Err(format!("rank {index} left without taking part in collective {}", rank.announced))
            }
            None => Ok(()),
        }
    }

    fn contribute(&mut self, index: usize, number: u64, input: Vec<u8>) {
        let round = self.rounds.get_mut(&number).expect("a rank announces before it contributes");
        round.inputs.insert(index, input);
        if round.inputs.len() == self.ranks.len() {
            let (whole, kind) = (round.combine(), round.signature.kind);
            self.rounds.remove(&number);
            let piece = whole.len() / self.ranks.len();
            self.tell(&Reply::Finished(number), |rank| match kind {
                Kind::ReduceScatter(_) => &whole[rank * piece..][..piece],
                _ => &whole,
            });
        } else if round.inputs.len() == 1 {
            self.tell_all(&Reply::Wanted(number));
        }
    }
}

impl Round {
    fn combine(&self) -> Vec<u8> {
        let (Kind::AllReduce(reduction) | Kind::ReduceScatter(reduction)) = self.signature.kind else {
            return self.inputs.values().flatten().copied().collect();
        };
        let float = self.signature.float().expect("only floats are reduced");
        let apply = match reduction {
            Reduction::Sum => |a, b| a + b,
            Reduction::Max => f32::max,
            Reduction::Min => f32::min,
        };
        // Partial results travel from rank to rank in the data's own type.
        let step = |sum: Vec<u8>, input: Vec<u8>| {
            let pairs = float.decode(&sum).into_iter().zip(float.decode(&input));
            float.encode(&pairs.map(|(a, b)| apply(a, b)).collect::<Vec<_>>())
        };
        self.inputs.values().cloned().reduce(step).unwrap_or_default()
    }
}
