//! `unfrozen_parameters`, as `train.only`.

use std::collections::BTreeSet;

use ftc_compiler::spec::{MAX_PATTERNS, pattern};
use ftc_ir::Result;
use ftc_ir::plan::Parameter;

use crate::draft::{Draft, list};
use crate::node::Node;

pub(super) fn translate(draft: &mut Draft, config: &Node) -> Result<()> {
    let Some(node) = config.enabled("unfrozen_parameters") else { return Ok(()) };
    if draft.value("adapter") == Some("Lora") {
        node.replaced("training the whole adapter and nothing else; `adapter.train_also` trains modules beside it");
        return Ok(());
    }
    let Some(parameters) = draft.model.parameters() else {
        node.refuse(
            "its patterns take the config.json of a model that ftc knows; `ftc compile` on this file fetches it",
        );
        return Ok(());
    };
    if node.items().len() > MAX_PATTERNS {
        return Err(node.fault(&format!("has more than {MAX_PATTERNS} patterns"), "join some with `|`"));
    }
    let mut unfrozen = BTreeSet::new();
    for item in node.items() {
        let Some(found) = matching(item.text()?, parameters) else {
            item.refuse("ftc takes a regular expression with no look-around, and no range of a weight's rows");
            continue;
        };
        if found.is_empty() {
            item.replaced("nothing: the model has no such parameter, and Axolotl skips it too");
        }
        unfrozen.extend(found);
    }
    let frozen = parameters.iter().map(String::as_str).filter(|name| !unfrozen.contains(name));
    let partly_frozen = BTreeSet::from_iter(frozen.flat_map(holders));
    let outermost = |name| holders(name).find(|module| !partly_frozen.contains(module));
    let modules = unfrozen.iter().map(|name| outermost(name).filter(|it| !it.contains(Parameter::EVERY_EXPERT)));
    match modules.collect::<Option<BTreeSet<_>>>() {
        Some(modules) if modules.is_empty() => node.refuse("it leaves nothing to train"),
        Some(modules) => draft.set("train.only", list(&Vec::from_iter(modules)), node),
        None => node.refuse("ftc trains whole modules: a weight with its bias, and all layers of the experts together"),
    }
    Ok(())
}

/// The modules around a parameter, the outermost first.
fn holders(parameter: &str) -> impl Iterator<Item = &str> {
    parameter.match_indices('.').map(|(dot, _)| &parameter[..dot])
}

/// Axolotl matches the start of a name, and its dots are plain ones except in `.+`.
fn matching<'a>(text: &str, parameters: &'a [String]) -> Option<Vec<&'a str>> {
    let rows = text.strip_suffix(']').and_then(|rest| rest.rsplit_once('['));
    if rows.is_some_and(|(_, rows)| rows.chars().all(|letter| letter.is_ascii_digit() || letter == ':')) {
        return None;
    }
    let escaped = text.replace(r"\.", ".").replace('.', r"\.").replace(r"\.+", ".+");
    let regex = pattern(&format!("(?:{escaped}).*"))?.ok()?;
    Some(parameters.iter().map(String::as_str).filter(|name| regex.is_match(name)).collect())
}
