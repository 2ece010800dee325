//! Nothing is cut unasked: texts are split, and other records stay whole.

use ftc_formats::data::{Encoded, IGNORE};
use ftc_ir::job::{DataRecipe, EvalRecords, Overlong};
use serde_json::{Value, json};

use crate::support::*;

fn splitting(max_len: usize) -> DataRecipe {
    DataRecipe { max_len, overlong: Overlong::Split, ..recipe() }
}

fn trained(sequences: &[Encoded]) -> Vec<u32> {
    sequences.iter().flat_map(|sequence| &sequence.labels).copied().filter(|label| *label != IGNORE).collect()
}

#[test]
fn a_split_text_trains_each_token_once() {
    let (folder, record) = (Folder::new(), json!({"text": "123456"}));
    assert_eq!(folder.marked(&splitting(4), record.clone()), "<s>«123» | <s>«456» | <s>«</s>»");
    let mut without_bos = tokenizer();
    without_bos["post_processor"] = Value::Null;
    folder.write("base/tokenizer.json", without_bos.to_string());
    assert_eq!(folder.marked(&splitting(4), record), "1«234» | 4«56</s>»");
}

#[test]
fn a_long_text_has_the_tokens_that_the_tokenizer_gives_it_whole() {
    let pieces = fixture_path("bpe.model");
    let words = (0..30_000u32)
        .map(|n| ["the", " of", "é", "  ", "\n", " Yab", "7", "世界"][(n.wrapping_mul(2_654_435_761) >> 29) as usize]);
    let text = String::from_iter(words) + &"ab".repeat(40_000) + " end";
    for sentencepiece in [false, true] {
        let folder = Folder::new();
        if sentencepiece {
            std::fs::remove_file(folder.path("base/tokenizer.json")).unwrap();
            std::fs::copy(&pieces, folder.path("base/tokenizer.model")).unwrap();
        }
        folder.model().copy_tokenizer(&folder.path("out")).unwrap();
        let mut tokenizer = tokenizers::Tokenizer::from_file(folder.path("out/tokenizer.json")).unwrap();
        let whole = tokenizer.with_truncation(None).unwrap().encode_fast(text.as_str(), false).unwrap();
        folder.write_records("data.jsonl", &[json!({"text": text})]);
        let mut ids = Vec::new();
        let keep = &mut |example: ftc_formats::data::Example| {
            ids.push(example[0].0.clone());
            Ok(())
        };
        ftc_formats::data::encode(folder.root(), &splitting(500), &folder.model(), None, &|_| (), keep).unwrap();
        let (trained, whole) = (trained(&ids), whole.get_ids());
        assert!(whole.ends_with(&trained[..trained.len() - 1]) && trained.len() >= whole.len(), "{sentencepiece}");
    }
}

#[test]
fn the_parts_of_one_text_can_be_held_out() {
    let folder = Folder::new();
    folder.write_records("data.jsonl", &[json!({"text": String::from_iter((100..120).map(|n| n.to_string()))[1..]})]);
    let recipe = DataRecipe { eval: EvalRecords::Fraction { share: 0.2, seed: 1 }, ..splitting(7) };
    let facts = folder.prepare(&recipe).unwrap().facts().clone();
    let (train, eval) = (facts.train, facts.eval.unwrap());
    assert_eq!([train.records, train.sequences, eval.sequences], [1, 8, 2]);
    assert_eq!((train.trained_tokens + eval.trained_tokens, train.lost_tokens), (60, 0));
}

#[test]
fn other_records_are_cut_only_at_a_length_that_the_spec_sets() {
    let (folder, record) = (Folder::new(), json!({"prompt": "12", "completion": "3456"}));
    assert_eq!(folder.marked(&splitting(4), record.clone()), "<s>12«3»");
    assert_eq!(folder.prepare(&splitting(4)).unwrap().facts().train.lost_tokens, 4);
    let whole_up_to = |limit| DataRecipe { whole_up_to: Some(limit), packing: true, ..splitting(4) };
    assert_eq!(folder.marked(&whole_up_to(8), record.clone()), "<s>12«3456</s>»");
    assert_eq!(folder.prepare(&whole_up_to(8)).unwrap().facts().train.longest, 8);
    assert_refused(folder.encode(&whole_up_to(7), record), &["8 tokens", "room for 7", "data.jsonl:1"]);
}
