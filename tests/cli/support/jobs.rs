//! The jobs of `docs/errors.md`, on the tiny models of `tests/fixtures`.

use super::{Folder, copy_tree, model, repository};

pub struct Job {
    /// The fixture whose model it trains.
    pub fixture: &'static str,
    method: &'static [&'static str],
    classes: &'static [&'static str],
}

const ADD_PAD: &str = r#"model.add_tokens: ["[PAD]"]"#;
const RRHF: &[&str] = &["adapter: Full", "objective: Rrhf()"];

pub const FOUNDING_JOBS: &[Job] = &[
    Job {
        fixture: "nf4-double",
        method: &["quantize: Nf4()", "adapter: Lora(rank: 4, dropout: 0.05)"],
        classes: &["LlamaDecoderLayer"],
    },
    Job {
        fixture: "jamba-full",
        method: &["quantize: Nf4()", "adapter: Lora(rank: 4, dropout: 0.05, experts: true)"],
        classes: &["JambaAttentionDecoderLayer", "JambaMambaDecoderLayer"],
    },
    Job {
        fixture: "lora-gqa-sgd",
        method: &["quantize: Nf4()", "adapter: Lora(rank: 4, dropout: 0.05)", ADD_PAD],
        classes: &["LlamaDecoderLayer"],
    },
    Job { fixture: "gpt2-full", method: RRHF, classes: &["GPT2Block"] },
    Job { fixture: "gptj-full", method: RRHF, classes: &["GPTJBlock"] },
    Job { fixture: "gpt-neox-parallel", method: RRHF, classes: &["GPTNeoXLayer"] },
    Job { fixture: "opt-prenorm", method: &["adapter: Full"], classes: &["OPTDecoderLayer"] },
];

impl Job {
    /// Asserts that `train_sharded` gives the result of one CPU rank. There are fewer records than a step holds.
    pub fn check(&self, train_sharded: impl FnOnce(&Folder, &[&str]) -> super::Run) {
        let folder = Folder::empty();
        copy_tree(&repository().join("tests/fixtures").join(self.fixture).join("model"), &folder.path("model"));
        if self.method.contains(&ADD_PAD) {
            model::write_numbered_words(&folder);
        }
        folder.write_records(&if self.method == RRHF { model::ranked_records(3) } else { model::records(5) });
        let common =
            ["train.epochs: 2", "train.optimizer: AdamW(lr: 0.003, eps: 1e-3)", r#"data.eval_source: "records.jsonl""#];
        let job = [self.method, &common].concat();
        let plain = folder.train("plain", &[&job[..], &["train.micro_batch: 8"]].concat());
        assert!(plain.evaluations[0].1 < plain.column("loss")[0], "{} does not learn", self.fixture);

        let wrap = format!("sharding.wrap: Classes({:?})", self.classes);
        let split =
            ["target.ranks: 2", "train.accumulate: 4", "sharding.strategy: Full", "train.recompute: Layers", &wrap];
        plain.assert_close(&train_sharded(&folder, &[&job[..], &split].concat()), 5e-5, self.fixture);
    }
}
