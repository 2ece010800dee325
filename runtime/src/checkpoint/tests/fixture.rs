//! A plan with only trainable state, and buffers for it.

use std::collections::BTreeMap;

use ftc_ir::DType;
use ftc_ir::job::{
    Cadence, Data, DataFacts, DataRecipe, Duration, EvalRecords, Model, ModelSource, Output, Training, Warmup,
};
use ftc_ir::plan::{BufferId, Group, GroupId, Member, Origin, Parameter, Plan, Role, State, Storage};

use crate::collectives::tests::target;
use crate::device::BufferAccess;

/// Masters and two moments.
const STATES: usize = 3;
pub const SMALL: [usize; 4] = [100, 7, 1, 333];

/// How a job is spread out.
#[derive(Clone, Copy)]
pub struct Split {
    pub ranks: usize,
    pub shards: usize,
    pub parameters_per_group: usize,
}

/// Every split takes 12 sequences a step.
pub fn plan(sizes: &[usize], split: Split) -> Plan {
    let (mut parameters, mut groups) = (Vec::new(), Vec::new());
    for (index, sizes) in sizes.chunks(split.parameters_per_group).enumerate() {
        let mut len = 0usize;
        for size in sizes {
            parameters.push(Parameter {
                name: format!("w{}", parameters.len()),
                aliases: Vec::new(),
                stored_as: Default::default(),
                shape: vec![*size],
                origin: Origin::Checkpoint,
                trainable: true,
                storage: Storage::Dense(Member { group: GroupId(index), start: len }),
            });
            len += size.next_multiple_of(16);
        }
        let [masters, first, second] = [0, 1, 2].map(|state| BufferId(index * STATES + state));
        groups.push(Group {
            name: format!("g{index}"),
            unit: index,
            role: Role::Trainable,
            dtype: DType::F32,
            len: len.next_multiple_of(16 * split.shards),
            weights: masters,
            sharded: true,
            state: Some(State {
                masters,
                gradients: BufferId(usize::MAX),
                moments: vec![first, second],
                moment_format: Default::default(),
            }),
            rules: Vec::new(),
        });
    }
    let recipe = DataRecipe {
        sources: Vec::new(),
        config: None,
        split: "train".into(),
        eval: EvalRecords::None,
        eval_split: None,
        columns: BTreeMap::new(),
        format: BTreeMap::new(),
        ignore: Vec::new(),
        min_len: 0,
        deduplicate: false,
        encoding: None,
        text_files: ftc_ir::job::TextFiles::Whole,
        drop_system: false,
        max_len: 64,
        whole_up_to: None,
        overlong: ftc_ir::job::Overlong::Split,
        packing: false,
        train_on: Default::default(),
        chat_template: None,
        template_arguments: BTreeMap::new(),
        prompt_format: ftc_ir::job::PromptFormat::Auto,
        responses: Default::default(),
    };
    Plan {
        root: String::new(),
        spec: String::new(),
        spec_file: None,
        migrated: false,
        model: Model {
            source: ModelSource::Folder("model".into()),
            fingerprint: "config".into(),
            family: "llama".into(),
            dialect: Default::default(),
            added: Default::default(),
            vocabulary: 8,
            precision: DType::F32,
        },
        adapter: None,
        data: Data { recipe, facts: Some(DataFacts::default()) },
        training: Training {
            objective: Default::default(),
            duration: Duration::Steps(20),
            micro_batch: 1,
            accumulate: 12 / split.ranks,
            shuffle: true,
            seed: 42,
            learning_rate: 2e-4,
            schedule: Default::default(),
            warmup: Warmup::Steps(0),
            clip: 1.0,
            evaluate: Cadence::AtEnd,
            evaluate_at_start: false,
            min_lr_ratio: 0.0,
            patience: None,
            arithmetic: BTreeMap::new(),
        },
        output: Output { dir: "out".into(), save: Cadence::AtEnd, keep: 2, samples: Vec::new() },
        target: target(split.ranks, 1, split.shards),
        parameters,
        units: Vec::new(),
        groups,
        memory: Default::default(),
        buffers: Vec::new(),
        ports: Vec::new(),
        bodies: Vec::new(),
        programs: Default::default(),
        explanation: Default::default(),
    }
}

#[derive(PartialEq)]
pub struct Buffers(pub Vec<Vec<f32>>);

impl Buffers {
    /// The state of `rank` after `step`, in which no two values are equal, or zeros for `None`.
    pub fn at(plan: &Plan, rank: usize, step: Option<usize>) -> Self {
        let mut wholes: Vec<_> = plan.groups.iter().flat_map(|group| vec![vec![0.0; group.len]; STATES]).collect();
        if let Some(step) = step {
            let mut values = (step..).map(|count| count as f32 + 0.5);
            for parameter in &plan.parameters {
                let Storage::Dense(Member { group, start }) = parameter.storage else { unreachable!() };
                for whole in &mut wholes[group.0 * STATES..][..STATES] {
                    whole[start..][..parameter.elements()].fill_with(|| values.next().unwrap());
                }
            }
        }
        let shards = plan.target.shards();
        Self(wholes.iter().map(|whole| whole.chunks(whole.len() / shards).nth(rank % shards).unwrap().into()).collect())
    }
}

impl BufferAccess for Buffers {
    fn read(&self, buffer: BufferId, offset: usize, bytes: &mut [u8]) -> ftc_ir::Result<()> {
        bytes.copy_from_slice(&bytemuck::cast_slice(&self.0[buffer.0])[offset..][..bytes.len()]);
        Ok(())
    }

    fn write(&mut self, buffer: BufferId, offset: usize, bytes: &[u8]) -> ftc_ir::Result<()> {
        bytemuck::cast_slice_mut(&mut self.0[buffer.0])[offset..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }
}
