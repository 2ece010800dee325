//! Writes a draft out as a spec, with the account of the config's keys in its comments.

use super::draft::Draft;
use super::{Entry, Fate, printable};
use ftc_compiler::spec::TAKE_SETTINGS;

const WIDTH: usize = 120;
/// Comments line up behind settings that are no wider than this.
const SETTING_WIDTH: usize = 56;
/// The last names of the spec's fields, in the order in which they are written.
const ORDER: &str = "model quantize adapter precision objective data train sharding target output \
    source revision add_tokens special_tokens config split eval_source eval_split eval_fraction columns format ignore text_files \
    min_len max_len overlong deduplicate packing shuffle train_on drop_system chat_template template_arguments prompt_format \
    rank alpha dropout router_loss rslora dora targets experts train_also init_from \
    only epochs steps micro_batch accumulate optimizer lr betas eps weight_decay bits schedule min_lr_ratio warmup clip recompute \
    eval_every evals_per_epoch eval_at_start patience seed strategy wrap offload device ranks nodes dir save_every saves_per_epoch keep";

pub(super) fn spec(draft: &Draft, file: &str) -> String {
    let mut text = comment(&format!("Imported from {}, a config for {}.", printable(file), draft.tool), "", "");
    text += &account(&draft.entries, Fate::Refused, "REFUSED. The job below does without these:");
    text += "Spec(\n";
    let mut lines = Vec::new();
    fields(draft, "", &mut lines);
    let widths = lines.iter().map(|(code, _)| code.chars().count());
    let width = widths.filter(|width| *width <= SETTING_WIDTH).max().unwrap_or(0);
    for (code, origin) in lines {
        text += &match origin {
            "" => format!("{code}\n"),
            _ if code.chars().count() <= width && width + origin.len() + 5 <= WIDTH => {
                format!("{code:width$}  // {origin}\n")
            }
            _ => comment(origin, &code[..code.len() - code.trim_start().len()], "") + &code + "\n",
        };
    }
    text += ")\n";
    text += &account(&draft.entries, Fate::Replaced, "Replaced:");
    text + &account(&draft.entries, Fate::NotNeeded, "Not needed:")
}

/// Adds a line of code, with its comment, for each field that starts with `prefix`.
fn fields<'a>(draft: &'a Draft, prefix: &str, lines: &mut Vec<(String, &'a str)>) {
    let mut names =
        Vec::from_iter(draft.settings.keys().filter_map(|field| field.strip_prefix(prefix)?.split('.').next()));
    names.dedup();
    names.sort_by_key(|name| ORDER.split_whitespace().position(|known| known == *name).unwrap_or(usize::MAX));
    let indent = "    ".repeat(1 + prefix.matches('.').count());
    for name in names {
        let (own, within) = (draft.settings.get(format!("{prefix}{name}").as_str()), format!("{prefix}{name}."));
        let (ron, origin) = own.map_or(("", ""), |setting| (&setting.ron, &setting.origin));
        if draft.settings.keys().any(|field| field.starts_with(&within)) {
            lines.push((format!("{indent}{name}: {ron}("), origin));
            fields(draft, &within, lines);
            lines.push((format!("{indent}),"), ""));
        } else {
            let parentheses = if TAKE_SETTINGS.contains(&ron) { "()" } else { "" };
            lines.push((format!("{indent}{name}: {ron}{parentheses},"), origin));
        }
    }
}

/// The keys of one fate, grouped by their note.
pub(super) fn groups(entries: &[Entry], fate: Fate) -> Vec<Vec<&Entry>> {
    let mut groups: Vec<Vec<&Entry>> = Vec::new();
    for entry in entries.iter().filter(|entry| entry.fate == fate) {
        match groups.iter_mut().find(|group| (&group[0].note, &group[0].file) == (&entry.note, &entry.file)) {
            Some(group) => group.push(entry),
            None => groups.push(vec![entry]),
        }
    }
    groups
}

fn account(entries: &[Entry], fate: Fate, title: &str) -> String {
    let line = |group: &Vec<&Entry>| {
        let keys = Vec::from_iter(group.iter().map(|entry| entry.key.as_str())).join(", ");
        let by = if fate == Fate::Replaced { "by " } else { "" };
        comment(&format!("- {keys}: {by}{}.", group[0].note), "", "  ")
    };
    let lines: String = groups(entries, fate).iter().map(line).collect();
    let gap = if fate == Fate::Refused { "//" } else { "" };
    if lines.is_empty() { lines } else { format!("{gap}\n// {title}\n{lines}") }
}

/// Comment lines, of which all but the first start with `hang`. No line end in `text` survives.
fn comment(text: &str, indent: &str, hang: &str) -> String {
    let mut lines = vec![format!("{indent}//")];
    for word in text.split_whitespace() {
        match lines.last_mut() {
            Some(line) if line.len() + word.len() < WIDTH => *line += &format!(" {word}"),
            _ => lines.push(format!("{indent}// {hang}{word}")),
        }
    }
    lines.join("\n") + "\n"
}
