//! `unfrozen_parameters`, as `train.only`.

use ftc_compiler::spec::MAX_PATTERNS;
use ftc_ir::Result;

use crate::draft::{Draft, list};
use crate::node::Node;

pub(super) fn translate(draft: &mut Draft, config: &Node) -> Result<()> {
    let Some(node) = config.enabled("unfrozen_parameters") else { return Ok(()) };
    if draft.value("adapter") == Some("Lora") {
        node.replaced("training the whole adapter and nothing else; `adapter.train_also` trains modules beside it");
        return Ok(());
    }
    if node.items().len() > MAX_PATTERNS {
        return Err(node.fault(&format!("has more than {MAX_PATTERNS} patterns"), "join some with `|`"));
    }
    let is_absent = |module: &String| draft.model.lacks_module(module);
    // With none of them there nothing would train, which is for the compiler to refuse.
    let skips = !node.texts()?.into_iter().filter_map(as_module).all(|module| is_absent(&module));
    let mut modules = Vec::new();
    for item in node.items() {
        match as_module(item.text()?) {
            Some(module) if skips && is_absent(&module) => {
                item.replaced("nothing: the model has no such parameter, and Axolotl skips it too");
            }
            Some(module) => modules.push(module),
            None => item.refuse("ftc trains whole modules, not some of a weight's rows or only a bias"),
        }
    }
    if !modules.is_empty() {
        draft.set("train.only", list(&modules), node);
    }
    Ok(())
}

/// Axolotl matches the start of a parameter's name, and its dots are plain ones except in `.+`.
fn as_module(pattern: &str) -> Option<String> {
    let rows = pattern.strip_suffix(']').and_then(|rest| rest.rsplit_once('['));
    if rows.is_some_and(|(_, rows)| rows.chars().all(|letter| letter.is_ascii_digit() || letter == ':')) {
        return None;
    }
    let pattern = pattern.trim_start_matches('^');
    let escaped = |text: &str| text.replace(r"\.", ".").replace('.', r"\.").replace(r"\.+", ".+");
    match pattern.trim_end_matches('$').strip_suffix(".weight") {
        Some(module) => Some(format!("^{}", escaped(module.trim_end_matches('\\')))),
        None if pattern.trim_end_matches('$').ends_with(".bias") => None,
        None => Some(format!("^{}.*", escaped(pattern.trim_end_matches('$').trim_end_matches(".*")))),
    }
}
