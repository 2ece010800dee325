//! Plans that are right.

use ftc_ir::{Verified, verify};

use crate::edit::repeat_transfers;
use crate::fixtures::{FULL, QLORA, all, plan};

#[test]
fn every_placement_compiles_to_a_verified_plan() {
    let placements = [(1, "Full"), (2, "Replicate"), (2, "GradOp"), (3, "Full"), (4, "Hybrid(group: 2)")];
    for method in [QLORA, &format!("{FULL}, precision: F32")] {
        for (ranks, strategy) in placements {
            for offload in ["Never", "Params"] {
                let plan = plan(2, method, ranks, strategy, offload);
                assert_eq!(Verified::new(plan.clone()).as_deref(), Ok(&plan));
            }
        }
    }
}

#[test]
fn transfers_need_not_overlap_the_computation() {
    for mut plan in all().map(Clone::clone) {
        let programs = &mut plan.programs;
        for program in [&mut programs.prepare, &mut programs.train, &mut programs.reduce, &mut programs.update] {
            repeat_transfers(program, 1, |_| true);
        }
        assert_eq!(verify(&plan), Ok(()));
    }
}
