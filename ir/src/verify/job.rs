//! The numbers that the trainer divides by, loops over and sizes its passes with.

use super::fault::{Checked, ensure};
use crate::job::{Cadence, Grpo, Objective, Responses};
use crate::plan::Target;
use crate::{Extent, Plan};

pub(super) fn check(plan: &Plan) -> Checked {
    target(&plan.target)?;
    let period = |cadence| match cadence {
        Cadence::AtEnd => 1,
        Cadence::EverySteps(count) | Cadence::PerEpoch(count) => count,
    };
    let counts = [
        ("the vocabulary", plan.model.vocabulary),
        ("max_len", plan.data.recipe.max_len),
        ("micro_batch", plan.training.micro_batch),
        ("accumulate", plan.training.accumulate),
        ("the cadence of evaluation", period(plan.training.evaluate)),
        ("the cadence of saving", period(plan.output.save)),
        ("patience", plan.training.patience.unwrap_or(1)),
        ("keep", plan.output.keep),
    ];
    for (name, count) in counts {
        ensure!(count > 0, Job, "{name} is 0");
    }
    ensure!(plan.model.precision.is_float(), Job, "the precision is {}", plan.model.precision);
    let is_sound = plan.training.objective.ranking().is_none_or(|ranking| ranking.check().is_ok());
    ensure!(is_sound, Job, "the objective's formula is malformed");
    let suits = match (&plan.training.objective, plan.data.recipe.responses) {
        (Objective::Sft, Responses::One)
        | (Objective::Ranked(_), Responses::Pair | Responses::Ranked { .. })
        | (Objective::Kto(_), Responses::Labelled) => true,
        (Objective::Grpo(grpo), Responses::Sampled { group, max_tokens, .. }) => {
            (grpo.group, grpo.max_tokens) == (group, max_tokens)
                && (2..=Grpo::MAX_GROUP).contains(&group)
                && max_tokens > 0
        }
        _ => false,
    };
    ensure!(suits, Job, "the records do not suit the objective");
    capacities(plan)
}

fn target(target: &Target) -> Checked {
    let Target { ranks, nodes, thread_cap, .. } = *target;
    ensure!((1..=Target::MAX_RANKS).contains(&ranks), Job, "there are {ranks} ranks");
    ensure!((1..=Target::MAX_THREADS).contains(&thread_cap), Job, "thread_cap is {thread_cap}");
    ensure!(ranks.is_multiple_of(nodes), Job, "{nodes} nodes cannot share {ranks} ranks equally");
    let (shards, neighbours) = (target.shards(), target.ranks_per_node());
    ensure!(ranks.is_multiple_of(shards), Job, "{ranks} ranks do not form groups of {shards}");
    let nested = shards.is_multiple_of(neighbours) || neighbours.is_multiple_of(shards);
    ensure!(nested, Job, "groups of {shards} ranks straddle nodes of {neighbours}");
    Ok(())
}

fn capacities(plan: &Plan) -> Checked {
    let [train, eval] = match plan.trains() {
        true => plan.data.recipe.sequence_tokens_of(plan.data.facts.as_ref(), plan.shares_prompts()),
        false => [0; 2],
    };
    let sampled = plan.training.objective.grpo().map_or(1, |grpo| grpo.group);
    // A sequence's last token has no successor to score.
    let pass = |longest: usize| Extent {
        tokens: longest.saturating_mul(plan.training.micro_batch),
        scored: longest.saturating_sub(1).saturating_mul(plan.training.micro_batch),
    };
    let needs = [
        ("train", &plan.programs.train, pass(train)),
        ("score", &plan.programs.score, pass(eval)),
        ("decode", &plan.programs.decode, Extent { tokens: sampled, scored: sampled }),
    ];
    for (name, program, need) in needs {
        let (has, needs) = (crate::text::extent(program.capacity), crate::text::extent(need));
        ensure!(program.capacity.holds(need), Capacity, "program {name} holds {has}, and a pass can have {needs}");
    }
    Ok(())
}
