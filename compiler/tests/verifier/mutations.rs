//! Damage at random, to plans and to their files.

use ftc_ir::{Plan, verify};
use serde_json::Value;

use crate::fixtures::{SINGLE, all};

/// SplitMix64.
struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let x = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (x ^ x >> 31) as usize % bound
    }
}

/// Changes one thing somewhere below `value`: a number, a flag, a name of a variant, or the items of a list.
fn mutate(value: &mut Value, random: &mut Random) {
    const VARIANTS: [&[&str]; 6] = [
        &["F32", "Bf16", "Index", "U8"],
        &["Read", "Write", "Update"],
        &["Tokens", "Scored"],
        &["World", "Shards", "Replicas"],
        &["Device", "Host"],
        &["Frozen", "Working", "Masters", "Gradients", "Moments", "Port", "Activations", "Frame", "Transit", "Cache"],
    ];
    match value {
        Value::Null => *value = random.below(8).into(),
        Value::Bool(flag) => *flag = !*flag,
        Value::Number(number) => {
            let old = number.as_u64().unwrap_or(1);
            let near = [old.wrapping_add(1), old.wrapping_sub(1), old + 64, old.wrapping_sub(64), old * 2, old / 2];
            let choices = [near, [0, random.below(64) as u64, 1 << 32, 1 << 59, 1 << 63, u64::MAX]].concat();
            *value = choices[random.below(choices.len())].into();
        }
        Value::String(name) => {
            if let Some(variants) = VARIANTS.iter().find(|variants| variants.contains(&name.as_str())) {
                *name = variants[random.below(variants.len())].to_owned();
            }
        }
        Value::Array(items) if !items.is_empty() => {
            let (first, second) = (random.below(items.len()), random.below(items.len()));
            match random.below(16) {
                0 => drop(items.remove(first)),
                1 => items.insert(first, items[second].clone()),
                2 => items.swap(first, second),
                _ => mutate(&mut items[first], random),
            }
        }
        Value::Object(fields) if !fields.is_empty() => {
            let field = random.below(fields.len());
            mutate(fields.values_mut().nth(field).expect("a field"), random);
        }
        Value::Array(_) | Value::Object(_) => {}
    }
}

/// Mutates one item or field through its JSON, which costs far less than the whole plan's.
fn mutate_part<T: serde::Serialize + serde::de::DeserializeOwned + PartialEq>(part: &mut T, random: &mut Random) {
    let json = serde_json::to_value(&*part).expect("plans serialize");
    loop {
        let mut json = json.clone();
        mutate(&mut json, random);
        if let Some(mutant) = serde_json::from_value(json).ok().filter(|mutant| mutant != part) {
            return *part = mutant;
        }
    }
}

fn pick<'a, T>(items: &'a mut [T], random: &mut Random) -> &'a mut T {
    &mut items[random.below(items.len())]
}

fn mutant(plan: &Plan, random: &mut Random) -> Plan {
    let mut plan = plan.clone();
    let programs = &mut plan.programs;
    let mut programs = [
        &mut programs.prepare,
        &mut programs.train,
        &mut programs.reduce,
        &mut programs.update,
        &mut programs.score,
        &mut programs.decode,
    ];
    match random.below(16) {
        0 => mutate_part(&mut plan.target, random),
        1 => mutate_part(&mut plan.memory, random),
        2 => mutate_part(&mut plan.ports, random),
        3 => mutate_part(&mut plan.training, random),
        4 | 5 => mutate_part(pick(&mut plan.parameters, random), random),
        6 => mutate_part(pick(&mut plan.groups, random), random),
        7 | 8 => mutate_part(pick(&mut plan.buffers, random), random),
        9..12 => mutate_part(pick(&mut plan.bodies, random), random),
        12 => mutate_part(&mut pick(&mut programs, random).commands, random),
        13 => mutate_part(*pick(&mut programs, random), random),
        _ => mutate_part(pick(&mut pick(&mut programs, random).commands, random), random),
    }
    plan
}

#[test]
fn no_mutation_makes_the_verifier_or_the_printer_panic() {
    const ROUNDS: usize = 1000;
    let mut random = Random(1);
    for plan in all() {
        let mut rejected = 0;
        for round in 0..ROUNDS {
            let mutant = mutant(plan, &mut random);
            rejected += usize::from(verify(&mutant).is_err());
            if round % 20 == 0 {
                assert!(format!("{mutant:#}").len() > mutant.to_string().len());
            }
        }
        // The others are harmless, such as a larger budget, or change only the arithmetic, such as another epsilon.
        assert!(rejected > ROUNDS / 2, "only {rejected} mutants were rejected");
    }
}

#[test]
fn a_damaged_or_cut_plan_file_is_refused() {
    let mut bytes = SINGLE.to_bytes();
    assert_eq!(Plan::from_bytes(&bytes).as_ref(), Ok(&*SINGLE));
    let header = bytes.iter().position(|byte| *byte == b'\n').unwrap() + 1;
    let sample = (header..bytes.len()).step_by(bytes.len() / 100).chain([bytes.len() - 1]);
    for at in (0..header).chain(sample) {
        assert!(Plan::from_bytes(&bytes[..at]).is_err_and(|error| error.cause.contains("cut short")), "cut at {at}");
        for flip in [0x01, 0x20, 0xff] {
            bytes[at] ^= flip;
            assert!(Plan::from_bytes(&bytes).is_err(), "flipped {flip:#x} at {at}");
            bytes[at] ^= flip;
        }
    }
}
