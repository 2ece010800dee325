//! The text form.

use ftc_ir::plan::Command;

use crate::fixtures::{OFFLOADED, QLORA, plan};

#[test]
fn depth_costs_no_length() {
    let [shallow, deep] = [8, 80].map(|layers| plan(layers, QLORA, 2, "Full", "Params").to_string());
    assert_eq!(shallow.lines().count(), deep.lines().count());
    assert!(deep.contains("model.layers.{0..79} (80 units)"), "{deep}");
}

#[test]
fn only_the_full_form_has_every_call_and_address() {
    let (short, full) = (OFFLOADED.to_string(), format!("{:#}", *OFFLOADED));
    let commands = OFFLOADED.programs.named().into_iter().flat_map(|(_, program)| &program.commands);
    let calls = commands.filter(|command| matches!(command, Command::Call(_))).count();
    assert_eq!(full.matches("\n  call ").count(), calls);
    for buffer in &OFFLOADED.buffers {
        let range = format!(" {}..{}\n", buffer.offset, buffer.offset + buffer.bytes);
        assert!(full.contains(&range) && !short.contains(&range), "{range}");
    }
    for private in ["models/tiny", "records.jsonl", &OFFLOADED.model.fingerprint] {
        assert!(!short.contains(private) && !full.contains(private), "{private}");
    }
}

#[test]
fn a_four_bit_weight_is_one_slot() {
    let short = OFFLOADED.to_string();
    let body = short.split("\n\n").find(|section| section.contains("attention<")).unwrap();
    assert_eq!(body.lines().filter(|line| line.starts_with("  read") && line.contains("nf4/64/double[")).count(), 7);
    assert!(!body.contains("u8["), "{body}");
}

#[test]
fn a_body_that_repeats_another_names_it() {
    let twin = "  the slots and code of embedding.forward\n";
    assert!(OFFLOADED.to_string().contains(twin) && !format!("{:#}", *OFFLOADED).contains(twin));
}
