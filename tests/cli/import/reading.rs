//! YAML as people save it, and as it should never be.

use super::keys::{AXOLOTL, import, settings};
use crate::support::{Folder, snapshot};

#[test]
fn the_way_that_a_config_is_saved_changes_nothing() {
    let folder = Folder::empty();
    let clean = format!("{AXOLOTL}sample_packing: true\nsequence_len: 4096\n");
    let merged = "<<: [{sequence_len: 4_096, learning_rate: 1}, {sequence_len: 1, sample_packing: Yes}]";
    let json = r#"{"base_model": "org/model", "learning_rate": "1e-4", "datasets": [{"path": "org/data"}],
                   "sample_packing": true, "sequence_len": 4096.0}"#;
    let forms = [
        format!("\u{feff}---\n{clean}---\n").replace('\n', "\r\n").into_bytes(),
        format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        format!("{AXOLOTL}{merged}").into_bytes(),
        format!("max_memory: &length 4096\n{}", clean.replace("4096", "*length")).into_bytes(),
        json.into(),
    ];
    let wanted = settings(&import(&folder, &clean));
    for form in forms {
        assert_eq!(settings(&import(&folder, &form)), wanted, "{}", String::from_utf8_lossy(&form));
    }
}

#[test]
fn users_text_stays_text() {
    let text = "{{ \"a\" }}\\ '), adapter: Full /* \n\r\t\0\u{1b}[2J\u{2028}\u{202e}é\u{301}";
    let yaml = serde_json::to_string(text).unwrap();
    let spec = import(&Folder::empty(), format!("{AXOLOTL}chat_template_jinja: {yaml}\n{yaml}: 1\noptimizer: {yaml}"));
    assert_eq!(settings(&spec).data.chat_template.as_deref(), Some(text));
    assert!(spec.chars().all(|c| c == '\n' || !(c.is_control() || "\u{2028}\u{202e}".contains(c))), "{spec:?}");
}

#[test]
fn a_bad_config_is_refused_with_its_line() {
    let level = |n: usize| format!("k{n}: &k{n} [{}]\n", vec![format!("*k{}", n - 1); 9].join(", "));
    let configs = [
        String::new(),
        "- a list".to_owned(),
        "learning_rate: 1".to_owned(),
        "base_model: org/model\nlearning_rate: 1".to_owned(),
        "base_model: org/model\ndatasets: [{path: org/data}]".to_owned(),
        format!("{AXOLOTL}sequence_len: long"),
        format!("{AXOLOTL}weight_decay: 0,01"),
        format!("{AXOLOTL}sample_packing: maybe"),
        format!("{AXOLOTL}datasets: [org/data]"),
        format!("{AXOLOTL}fsdp_config:\n\toffload_params: true"),
        format!("```yaml\n{AXOLOTL}```"),
        format!("{AXOLOTL}seed:\u{a0}1\nbf16: true"),
        format!("{AXOLOTL}seed: !include seed.yml"),
        format!("{AXOLOTL}---\n{AXOLOTL}"),
        format!("{AXOLOTL}a: &a [*a]"),
        format!("{AXOLOTL}a: {}{}", "[".repeat(100), "]".repeat(100)),
        format!("k0: &k0 x\n{}", (1..12).map(level).collect::<String>()),
        "#".repeat(2 << 20),
    ];
    let folder = Folder::empty();
    let refusal = |config: String| {
        folder.write("job.yml", config);
        folder.ftc(&["import", "job.yml"]).refusal()
    };
    snapshot("errors-import", &configs.map(refusal).concat());
    assert!(!folder.path("job.ron").exists());
}
