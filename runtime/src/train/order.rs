//! Which sequences a step takes, and which rank and pass each one goes to.

use std::ops::Range;

use ftc_ir::job::Training;

use crate::random::Random;

/// The order of an epoch's sequences. It takes no memory, however many there are.
#[derive(Clone, Copy, Debug)]
struct Order {
    sequences: usize,
    shuffle: Option<Random>,
}

impl Order {
    /// Small sets need this many rounds to be shuffled evenly.
    const ROUNDS: u64 = 12;

    fn sequence(self, place: usize) -> usize {
        self.permute(place, |[left, right], round| [right, left.wrapping_add(round.bits(right))], 0..Self::ROUNDS)
    }

    fn place(self, sequence: usize) -> usize {
        self.permute(
            sequence,
            |[left, right], round| [right.wrapping_sub(round.bits(left)), left],
            (0..Self::ROUNDS).rev(),
        )
    }

    /// A Feistel network permutes a range of 4ⁿ numbers; applying it until the result is a sequence permutes those.
    fn permute(
        self,
        from: usize,
        mix: impl Fn([u64; 2], Random) -> [u64; 2],
        rounds: impl Iterator<Item = u64> + Clone,
    ) -> usize {
        let Some(random) = self.shuffle else { return from };
        let half = self.sequences.next_power_of_two().ilog2().div_ceil(2).max(2);
        let mask = (1 << half) - 1;
        let mut number = from as u64;
        loop {
            let round = |halves, round| mix(halves, random.fork(round)).map(|half| half & mask);
            let [left, right] = rounds.clone().fold([number >> half, number & mask], round);
            number = left << half | right;
            if number < self.sequences as u64 {
                return number as usize;
            }
        }
    }
}

/// A run of sequences, which go to the ranks in turn. A rank's share is cut into micro-batches.
#[derive(Clone, Debug)]
pub struct MicroBatches {
    order: Order,
    places: Range<usize>,
    ranks: usize,
    micro_batch: usize,
}

impl MicroBatches {
    /// The sequences of `step`, which counts from 1. They depend on the step's size, but not on how it is split.
    pub fn step(training: &Training, ranks: usize, sequences: usize, step: usize) -> Self {
        let (size, per_epoch) = (training.sequences_per_step(ranks), training.steps_per_epoch(ranks, sequences));
        let (epoch, start) = ((step - 1) / per_epoch, (step - 1) % per_epoch * size);
        let shuffle = training.shuffle.then(|| Random::new(training.seed, "order").fork(epoch as u64));
        let places = start..start.saturating_add(size).min(sequences);
        Self { order: Order { sequences, shuffle }, places, ranks, micro_batch: training.micro_batch }
    }

    /// The sequence that the first epoch takes before this one. The first comes after the last.
    pub fn predecessor(training: &Training, sequences: usize, sequence: usize) -> usize {
        let order = Self::step(training, 1, sequences, 1).order;
        order.sequence((order.place(sequence) + sequences - 1) % sequences)
    }

    /// Every sequence, in file order.
    pub const fn whole(training: &Training, ranks: usize, sequences: usize) -> Self {
        Self {
            order: Order { sequences, shuffle: None },
            places: 0..sequences,
            ranks,
            micro_batch: training.micro_batch,
        }
    }

    /// On all ranks.
    pub fn sequences(&self) -> impl Iterator<Item = usize> {
        self.places.clone().map(|place| self.order.sequence(place))
    }

    /// The passes in which some rank has a sequence.
    pub fn passes(&self) -> usize {
        self.places.len().div_ceil(self.ranks).div_ceil(self.micro_batch)
    }

    pub fn micro_batch(&self, rank: usize, pass: usize) -> impl Iterator<Item = usize> {
        let places = self.places.clone().skip(rank).step_by(self.ranks);
        places.skip(pass * self.micro_batch).take(self.micro_batch).map(|place| self.order.sequence(place))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_place_is_found_from_its_sequence() {
        let order = Order { sequences: 37, shuffle: Some(Random::new(1, "order")) };
        assert!((0..37).all(|place| order.place(order.sequence(place)) == place));
    }
    use crate::train::tests::training;

    fn taken(training: &Training, ranks: usize, sequences: usize, step: usize) -> Vec<usize> {
        MicroBatches::step(training, ranks, sequences, step).sequences().collect()
    }

    #[test]
    fn without_shuffling_steps_take_file_order_and_the_last_takes_the_rest() {
        let training = Training { micro_batch: 2, ..training() };
        let steps: Vec<_> = (1..=4).map(|step| taken(&training, 2, 9, step)).collect();
        assert_eq!(steps, [vec![0, 1, 2, 3], vec![4, 5, 6, 7], vec![8], vec![0, 1, 2, 3]]);
    }

    #[test]
    fn each_epoch_is_a_permutation_of_its_own() {
        let training = Training { shuffle: true, accumulate: 2000, ..training() };
        for sequences in [1, 2, 3, 16, 17, 100, 1025] {
            let mut epoch = taken(&training, 1, sequences, 1);
            if sequences >= 16 {
                assert_ne!(epoch, taken(&training, 1, sequences, 2));
                assert_ne!(epoch, taken(&Training { seed: 7, ..training.clone() }, 1, sequences, 1));
            }
            epoch.sort_unstable();
            assert_eq!(epoch, Vec::from_iter(0..sequences));
        }
    }

    #[test]
    fn every_sequence_is_as_likely_in_every_place() {
        let training = Training { shuffle: true, accumulate: 5, ..training() };
        let mut counts = [[0; 5]; 5];
        for epoch in 1..=5000 {
            taken(&training, 1, 5, epoch).into_iter().enumerate().for_each(|(place, seen)| counts[place][seen] += 1);
        }
        assert!(counts.as_flattened().iter().all(|count| (880..1120).contains(count)), "{counts:?}");
    }

    #[test]
    fn any_split_of_a_step_deals_the_same_sequences_once() {
        let whole = Training { shuffle: true, accumulate: 12, ..training() };
        for (ranks, micro_batch, accumulate) in [(1, 12, 1), (2, 3, 2), (3, 1, 4), (4, 3, 1), (12, 1, 1)] {
            for step in 1..=6 {
                let batches =
                    MicroBatches::step(&Training { micro_batch, accumulate, ..whole.clone() }, ranks, 29, step);
                assert!((1..=accumulate).contains(&batches.passes()));
                assert!(batches.micro_batch(0, batches.passes() - 1).count() > 0);
                let shares = (0..ranks).flat_map(|rank| (0..batches.passes()).map(move |pass| (rank, pass)));
                let shares: Vec<Vec<_>> =
                    shares.map(|(rank, pass)| batches.micro_batch(rank, pass).collect()).collect();
                assert!(shares.iter().all(|share| share.len() <= micro_batch));
                let (mut dealt, mut expected) = (shares.concat(), taken(&whole, 1, 29, step));
                dealt.sort_unstable();
                expected.sort_unstable();
                assert_eq!(dealt, expected);
            }
        }
    }
}
