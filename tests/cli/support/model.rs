//! A tiny Llama with random weights, and random records for it.

use serde_json::{Value, json};

use super::{Folder, Tensors, write_tensors};

pub const VOCABULARY: usize = 48;
const WIDTH: usize = 32;
const INNER: usize = 56;
const LAYERS: usize = 3;

/// A seeded generator, so that a failing case comes again.
pub struct Random(pub u32);

impl Random {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(1);
        ftc_ir::op::Dropout::mix(self.0.wrapping_mul(0x9e37_79b9)) as usize % bound
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    pub fn signed(&mut self) -> f32 {
        self.below(2001) as f32 / 1000.0 - 1.0
    }
}

pub fn write(folder: &Folder, changes: &Value) {
    write_sized(folder, [WIDTH, INNER, LAYERS], changes);
}

pub fn write_sized(folder: &Folder, [width, inner, layers]: [usize; 3], changes: &Value) {
    let mut config = json!({
        "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": width,
        "intermediate_size": inner, "num_hidden_layers": layers, "num_attention_heads": 4, "num_key_value_heads": 2,
        "max_position_embeddings": 64, "eos_token_id": 0,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    folder.write("model/config.json", config.to_string());

    let mut shapes =
        vec![("model.embed_tokens".to_owned(), vec![VOCABULARY, width]), ("model.norm".to_owned(), vec![width])];
    if config["tie_word_embeddings"] != true {
        shapes.push(("lm_head".to_owned(), vec![VOCABULARY, width]));
    }
    let layer: [(&str, &[usize]); 9] = [
        ("input_layernorm", &[width]),
        ("self_attn.q_proj", &[width, width]),
        ("self_attn.k_proj", &[width / 2, width]),
        ("self_attn.v_proj", &[width / 2, width]),
        ("self_attn.o_proj", &[width, width]),
        ("post_attention_layernorm", &[width]),
        ("mlp.gate_proj", &[inner, width]),
        ("mlp.up_proj", &[inner, width]),
        ("mlp.down_proj", &[width, inner]),
    ];
    shapes.extend(
        (0..layers).flat_map(|n| layer.map(|(name, shape)| (format!("model.layers.{n}.{name}"), shape.to_vec()))),
    );

    let mut random = Random(1);
    let tensor = |(module, shape): (String, Vec<usize>)| {
        let mean = if shape.len() == 1 { 1.0 } else { 0.0 };
        let values = (0..shape.iter().product()).map(|_| mean + 0.3 * random.signed()).collect();
        (format!("{module}.weight"), (shape, values))
    };
    write_tensors(&folder.path("model/model.safetensors"), &shapes.into_iter().map(tensor).collect::<Tensors>());
}

/// Gives the model a tokenizer whose words are `w0`, `w1` and so on, one for each of its tokens.
pub fn write_numbered_words(folder: &Folder) {
    let config = folder.read_json("model/config.json");
    let config = config.get("text_config").unwrap_or(&config);
    let words = Value::from_iter((0..config["vocab_size"].as_u64().unwrap()).map(|id| (format!("w{id}"), id)));
    let model = json!({"type": "WordLevel", "vocab": words, "unk_token": "w0"});
    let tokenizer = json!({"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": model});
    folder.write("model/tokenizer.json", tokenizer.to_string());
}

/// Records of 3 to 16 tokens, each with an untrained start.
pub fn records(count: usize) -> Vec<Value> {
    let mut random = Random(2);
    let record = |_| {
        let ids: Vec<i64> = (0..3 + random.below(14)).map(|_| random.below(VOCABULARY) as i64).collect();
        let prompt = random.below(ids.len() / 2 + 1);
        let labels: Vec<i64> = ids.iter().enumerate().map(|(at, id)| if at < prompt { -100 } else { *id }).collect();
        json!({"input_ids": ids, "labels": labels})
    };
    (0..count).map(record).collect()
}

/// Those records, of which most now start with one of two prefixes. Some train on theirs, and two are alike.
pub fn prefixed_records(count: usize, prefix: usize) -> Vec<Value> {
    let prefixed = |(number, mut record): (usize, Value)| {
        let start = (0..[prefix, prefix, prefix, prefix / 2, prefix / 2, 0, prefix][number % 7]).map(|at| at % 5 + 1);
        let ids = Vec::from_iter(start.map(|id| json!(id + usize::from(matches!(number % 7, 3 | 4)))));
        let labels = if number % 3 == 1 { vec![json!(-100); ids.len()] } else { ids.clone() };
        for (key, start) in [("input_ids", ids), ("labels", labels)] {
            record[key].as_array_mut().unwrap().splice(..0, start);
        }
        record
    };
    let mut all = records(count);
    all[2] = all[0].clone();
    all.into_iter().enumerate().map(prefixed).collect()
}

/// Ranked records of 2 to 5 responses.
pub fn ranked_records(count: usize) -> Vec<Value> {
    let mut random = Random(3);
    let mut tokens = |most: usize| Vec::from_iter((0..=random.below(most)).map(|_| random.below(VOCABULARY)));
    let record = |number: usize| {
        let responses = Vec::from_iter((0..2 + number % 4).map(|_| tokens(6)));
        let scores = Vec::from_iter((0..responses.len()).map(|response| (response + number) % 3));
        json!({"query_ids": tokens(8), "response_ids": responses, "scores": scores})
    };
    (0..count).map(record).collect()
}
