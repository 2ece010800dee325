use std::sync::{Arc, Barrier, Mutex};
use std::time::Duration;

use ftc_ir::plan::{Device, Scope, Strategy, Target};
use ftc_ir::{Diagnostic, Result};

use super::{Cluster, Collectives};

pub const PATIENT: Duration = Duration::from_secs(120);

pub fn target(ranks: usize, nodes: usize, group: usize) -> Target {
    let strategy = Strategy::Hybrid { group };
    Target { device: Device::Cpu, ranks, nodes, strategy, thread_cap: 1, budget: usize::MAX, host_budget: None }
}

fn cluster(ranks: usize, group: usize) -> Cluster {
    Cluster::join(&target(ranks, 1, group), true, PATIENT).unwrap()
}

pub fn trouble() -> Diagnostic {
    Diagnostic::new("the disk is on fire", "put it out")
}

/// Small integers, whose sums are exact in any order.
fn value(rank: usize, index: usize) -> f32 {
    ((index * 7 + rank * 131) % 1009) as f32
}

/// Runs every collective with shards of `len`, and compares each result with its definition.
pub fn check_all(collectives: &dyn Collectives, ranks: usize, shards: usize, len: usize) -> Result<()> {
    let me = collectives.rank();
    let mine = |len| (0..len).map(|index| value(me, index)).collect::<Vec<_>>();
    let members = |scope| -> Vec<usize> {
        let joins = |rank: &usize| match scope {
            Scope::World => true,
            Scope::Shards => rank / shards == me / shards,
            Scope::Replicas => rank % shards == me % shards,
        };
        (0..ranks).filter(joins).collect()
    };
    let total = |group: &[usize], index| group.iter().map(|rank| value(*rank, index)).sum::<f32>();
    let group = members(Scope::Shards);

    let mut whole = vec![-1.0f32; len * shards];
    collectives.all_gather(bytemuck::cast_slice(&mine(len)), bytemuck::cast_slice_mut(&mut whole))?;
    assert!(whole.iter().enumerate().all(|(index, got)| *got == value(group[index / len], index % len)));

    let mut shard = vec![0.5; len];
    collectives.reduce_scatter(&mine(len * shards), &mut shard)?;
    assert!(shard.iter().enumerate().all(|(index, got)| *got == 0.5 + total(&group, me % shards * len + index)));

    for scope in [Scope::World, Scope::Shards, Scope::Replicas] {
        let (mut values, group) = (mine(2 * len), members(scope));
        collectives.all_reduce(&mut values, scope)?;
        assert!(values.iter().enumerate().all(|(index, got)| *got == total(&group, index)), "{scope:?}");
    }

    let message = |rank: usize| vec![rank as u8; rank * len];
    assert!(collectives.exchange(&message(me))? == (0..ranks).map(message).collect::<Vec<_>>());
    Ok(())
}

#[test]
fn collectives_match_their_definitions() {
    for (ranks, group) in [(1, 1), (2, 1), (2, 2), (3, 1), (3, 3), (4, 1), (4, 2), (4, 4)] {
        let results = cluster(ranks, group).run(|collectives| {
            [0, 1, 5, 9001].into_iter().try_for_each(|len| check_all(collectives, ranks, group, len))?;
            Ok(collectives.rank())
        });
        assert_eq!(results.unwrap(), Vec::from_iter(0..ranks));
    }
}

#[test]
fn sums_run_in_rank_order() {
    let terms = [1e8, 1.0, -1e8, 1.0];
    let sums = cluster(4, 4).run(|collectives| {
        let (mut values, mut shard) = ([terms[collectives.rank()]; 4], [0.0]);
        collectives.reduce_scatter(&values, &mut shard)?;
        collectives.all_reduce(&mut values, Scope::World)?;
        Ok((values, shard))
    });
    assert_eq!(sums.unwrap(), [([1.0; 4], [1.0]); 4]);
}

#[test]
fn a_rank_can_use_another_thread() {
    let work = |collectives: &dyn Collectives| {
        std::thread::scope(|scope| scope.spawn(|| check_all(collectives, 2, 2, 3)).join().unwrap())
    };
    assert_eq!(cluster(2, 2).run(work).unwrap().len(), 2);
}

#[test]
fn one_rank_runs_on_the_calling_thread_and_keeps_its_error() {
    assert_eq!(cluster(1, 1).run(|_| Ok(std::thread::current().id())).unwrap(), [std::thread::current().id()]);
    assert_eq!(cluster(1, 1).run(|_| Err::<(), _>(trouble())), Err(trouble()));
}

fn error_of(ranks: usize, work: impl Fn(&dyn Collectives) -> Result<()> + Sync) -> Diagnostic {
    cluster(ranks, ranks).run(work).unwrap_err()
}

fn barrier(collectives: &dyn Collectives) -> Result<()> {
    collectives.exchange(&[]).map(drop)
}

#[test]
fn failures_name_their_ranks() {
    let failing = |culprits: &'static [usize]| {
        error_of(4, |ranks| if culprits.contains(&ranks.rank()) { Err(trouble()) } else { barrier(ranks) })
    };
    assert_eq!(failing(&[2]), Diagnostic::new("rank 2 failed: the disk is on fire", "put it out"));
    assert_eq!(failing(&[1, 3]).cause, "ranks 1 and 3 failed: the disk is on fire");
    assert_eq!(failing(&[0, 1, 2, 3]), trouble());
}

#[test]
fn an_abort_fails_the_job_even_if_errors_are_ignored() {
    let error = error_of(3, |ranks| {
        if ranks.rank() == 1 {
            ranks.abort(&trouble());
        }
        assert!(barrier(ranks).is_err());
        Ok(())
    });
    assert_eq!(error.cause, "rank 1 failed: the disk is on fire");
}

#[test]
fn a_panic_names_its_rank() {
    let error = error_of(3, |ranks| if ranks.rank() == 1 { panic!("out of {}", ranks.rank()) } else { barrier(ranks) });
    assert_eq!(error.cause, "rank 1 failed: internal error: panic: out of 1");
}

#[test]
fn mismatches_are_errors() {
    let sizes = error_of(2, |ranks| ranks.all_reduce(&mut vec![0.0; 3 + ranks.rank()], Scope::World));
    assert!(sizes.cause.contains("of 3 values") && sizes.cause.contains("of 4 values"), "{sizes}");
    let early = error_of(2, |ranks| if ranks.rank() == 0 { Ok(()) } else { barrier(ranks) });
    assert!(early.cause.contains("the end of the work") && early.cause.contains("a barrier"), "{early}");
    let short = error_of(2, |ranks| ranks.all_gather(&[0; 4], &mut [0; 7]));
    assert!(short.cause.contains("a whole of 7"), "{short}");
}

#[test]
fn a_stuck_rank_is_named_while_it_is_still_stuck() {
    let (release, reported) = (Arc::new(Barrier::new(2)), Arc::new(Mutex::new(None)));
    let handler = {
        let (release, reported) = (release.clone(), reported.clone());
        move |error: &Diagnostic| {
            *reported.lock().unwrap() = Some(error.clone());
            release.wait();
        }
    };
    let cluster = Cluster::join(&target(2, 1, 2), true, Duration::from_millis(500)).unwrap().on_stuck(handler);
    let outcome = cluster.run(|ranks| {
        if ranks.rank() == 1 {
            release.wait();
        }
        barrier(ranks)
    });
    let error = outcome.unwrap_err();
    assert_eq!(error.cause, "rank 1 stalled: the others waited 500 ms at a barrier");
    assert_eq!(*reported.lock().unwrap(), Some(error));
}

#[test]
fn local_only_runs_the_ranks_of_all_nodes() {
    let cluster = Cluster::join(&target(4, 2, 4), true, PATIENT).unwrap();
    assert_eq!((cluster.node(), cluster.run(|ranks| check_all(ranks, 4, 4, 3)).unwrap().len()), (0, 4));
}

#[test]
fn groups_that_straddle_nodes_unevenly_are_refused() {
    let error = Cluster::join(&target(6, 2, 2), false, PATIENT).err().unwrap();
    assert_eq!(error.cause, "6 ranks in shard groups of 2 do not lie evenly on 2 nodes");
}
