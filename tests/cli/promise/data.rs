//! Records of ragged lengths, of which some train in part or not at all.

use serde_json::{Value, json};

use crate::support::Random;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    Labelled,
    Pair,
    Ranked,
    /// An answer that is good or bad.
    Judged,
    Prompt,
}

#[derive(Clone, Copy)]
pub struct Records {
    pub shape: Shape,
    pub vocabulary: usize,
    pub longest: usize,
}

impl Records {
    /// As JSON Lines.
    pub fn draw(self, count: usize, random: &mut Random) -> String {
        let record = |_| match self.shape {
            Shape::Labelled => self.labelled(random),
            Shape::Pair => self.pair(random),
            Shape::Ranked => self.ranked(random),
            Shape::Judged => {
                let pair = self.pair(random);
                json!({"prompt": pair["prompt"], "completion": pair["chosen"], "label": random.one_in(2)})
            }
            Shape::Prompt => json!({"prompt": self.pair(random)["prompt"]}),
        };
        (0..count).map(record).map(|record| format!("{record}\n")).collect()
    }

    fn ids(self, most: usize, random: &mut Random) -> Vec<i64> {
        (0..=random.below(most)).map(|_| random.below(self.vocabulary) as i64).collect()
    }

    fn labelled(self, random: &mut Random) -> Value {
        let mut ids = self.ids(self.longest, random);
        // Half start alike, for a while.
        let alike = ids.len().min(ids[0] as usize % 2 * self.longest / 3);
        ids[..alike].fill(1);
        let (style, cut) = (random.below(8), random.below(ids.len()));
        let mut trains = |at: usize| match style {
            0 => false,
            1 => random.one_in(2),
            2 => at <= cut,
            _ => at >= cut,
        };
        let labels = Vec::from_iter(ids.iter().enumerate().map(|(at, id)| if trains(at) { *id } else { -100 }));
        if style == 7 { json!({"input_ids": ids}) } else { json!({"input_ids": ids, "labels": labels}) }
    }

    /// As text, for a tokenizer of numbered words.
    fn pair(self, random: &mut Random) -> Value {
        let text = |()| self.ids(self.longest / 2, random).iter().map(|id| format!(" w{id}")).collect::<String>();
        let [prompt, chosen, rejected] = [(); 3].map(text);
        json!({"prompt": prompt, "chosen": chosen, "rejected": rejected})
    }

    /// Some scores tie.
    fn ranked(self, random: &mut Random) -> Value {
        let scores = Vec::from_iter((0..2 + random.below(4)).map(|_| random.below(4)));
        let responses = Vec::from_iter(scores.iter().map(|_| self.ids(self.longest / 2, random)));
        json!({"query_ids": self.ids(self.longest / 2, random), "response_ids": responses, "scores": scores})
    }
}
