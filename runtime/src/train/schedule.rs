//! What varies from step to step: the rate, clipping, and whether to evaluate or save.

use ftc_ir::job::{Cadence, Schedule, Training};

/// The rate of `step`, from 1, out of `steps`. As in `transformers`, a warm-up starts at 0.
pub fn learning_rate(training: &Training, step: usize, steps: usize) -> f64 {
    let (done, warmup, steps) = ((step - 1) as f64, training.warmup.steps(steps) as f64, steps as f64);
    let progress = (done - warmup) / (steps - warmup).max(1.0);
    let factor = match training.schedule {
        _ if done < warmup => return training.learning_rate * (done / warmup),
        Schedule::Constant => 1.0,
        Schedule::Linear => 1.0 - progress,
        Schedule::Cosine => (1.0 + libm::cos(std::f64::consts::PI * progress)) / 2.0,
    };
    training.learning_rate * (training.min_lr_ratio + (1.0 - training.min_lr_ratio) * factor)
}

/// The factor on every gradient, as in PyTorch's `clip_grad_norm_`.
pub fn gradient_scale(clip: f64, norm: f64) -> f64 {
    if clip > 0.0 { (clip / (norm + 1e-6)).min(1.0) } else { 1.0 }
}

/// On how many of the first `steps` a cadence falls. Those within an epoch are spread evenly, with the last at its end.
pub fn times_due(cadence: Cadence, steps: usize, steps_per_epoch: usize) -> usize {
    match cadence {
        Cadence::AtEnd => 0,
        Cadence::EverySteps(period) => steps / period,
        Cadence::PerEpoch(times) => {
            (steps as u128 * times.min(steps_per_epoch) as u128 / steps_per_epoch.max(1) as u128) as usize
        }
    }
}

pub fn is_due(cadence: Cadence, step: usize, steps_per_epoch: usize) -> bool {
    times_due(cadence, step, steps_per_epoch) > times_due(cadence, step.saturating_sub(1), steps_per_epoch)
}

/// What becomes of the rate when a run of `before` steps, `done` of them made, is resumed with `steps`.
pub fn lengthened(training: &Training, done: usize, before: usize, steps: usize) -> String {
    let (last, next) = (learning_rate(training, done.max(1), before), learning_rate(training, done + 1, steps));
    let course = match training.schedule {
        Schedule::Constant => "is constant",
        Schedule::Linear => "falls in a line",
        Schedule::Cosine => "falls along the cosine",
    };
    let peak = training.warmup.steps(steps) + 1;
    let course = if done + 1 < peak { format!("warms up until step {peak}, then {course}") } else { course.to_owned() };
    format!(
        "the run grows from {before} to {steps} steps, and the schedule now spans them all: the rate was {last:.2e} at \
         step {done}, is {next:.2e} at step {}, and {course}",
        done + 1
    )
}

#[cfg(test)]
mod tests {
    use ftc_ir::job::Warmup;

    use super::*;
    use crate::train::tests::training;

    fn rates(schedule: Schedule, warmup: Warmup, steps: usize) -> Vec<f64> {
        let training = Training { schedule, warmup, learning_rate: 1.0, ..training() };
        (1..=steps).map(|step| (learning_rate(&training, step, steps) * 1e9).round() / 1e9).collect()
    }

    #[test]
    fn rates_are_those_of_transformers() {
        assert_eq!(rates(Schedule::Cosine, Warmup::Steps(2), 5), [0.0, 0.5, 1.0, 0.75, 0.25]);
        assert_eq!(rates(Schedule::Linear, Warmup::Steps(0), 4), [1.0, 0.75, 0.5, 0.25]);
        assert_eq!(rates(Schedule::Constant, Warmup::Steps(2), 4), [0.0, 0.5, 1.0, 1.0]);
        assert_eq!(rates(Schedule::Cosine, Warmup::Steps(4), 2), [0.0, 0.25]);
        // 100 × 0.07 is a little over 7.
        assert_eq!(rates(Schedule::Constant, Warmup::Ratio(0.07), 100)[7..9], [0.875, 1.0]);
    }

    #[test]
    fn a_floor_lifts_the_decay_but_not_the_warm_up() {
        let (schedule, warmup) = (Schedule::Linear, Warmup::Steps(2));
        let training = Training { schedule, warmup, learning_rate: 1.0, min_lr_ratio: 0.5, ..training() };
        assert_eq!([1, 2, 3, 4, 5].map(|step| learning_rate(&training, step, 4)), [0.0, 0.5, 1.0, 0.75, 0.5]);
    }

    #[test]
    fn clipping_only_shrinks() {
        assert_eq!([gradient_scale(1.0, 0.5), gradient_scale(1.0, 0.0), gradient_scale(0.0, 9.0)], [1.0; 3]);
        assert_eq!(gradient_scale(1.0, 4.0), 1.0 / (4.0 + 1e-6));
    }

    #[test]
    fn a_longer_run_says_that_its_warm_up_has_grown_too() {
        let training = Training { schedule: Schedule::Linear, warmup: Warmup::Ratio(0.5), ..training() };
        assert!(lengthened(&training, 11, 11, 33).contains("warms up until step 18, then falls"));
        assert!(!lengthened(&training, 11, 11, 12).contains("warms up"));
    }

    #[test]
    fn cadences_fall_where_they_say() {
        let due = |cadence, per_epoch| (1..=14).filter(|step| is_due(cadence, *step, per_epoch)).collect::<Vec<_>>();
        assert_eq!(due(Cadence::EverySteps(5), 7), [5, 10]);
        assert_eq!(due(Cadence::PerEpoch(2), 7), [4, 7, 11, 14]);
        assert_eq!(due(Cadence::PerEpoch(9), 2).len(), 14);
        assert!(due(Cadence::AtEnd, 7).is_empty());
    }
}
